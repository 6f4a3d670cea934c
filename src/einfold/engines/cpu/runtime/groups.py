"""Runs a grouped problem as a loop of dense ones."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einfold.core.dtypes import int64
from einfold.core.forks import delays_fork
from einfold.core.interop import viewer
from einfold.core.problem import ROLES, Problem, size
from einfold.engines.cpu.bind.groups import bind_group
from einfold.engines.cpu.bind.passes import Pass
from einfold.engines.cpu.decide.groups import Gather, Group, GroupedPass
from einfold.engines.cpu.decide.planner import Choice, is_small
from einfold.engines.protocol import WORKSPACE, Addresses, Launcher, Threads

from .numpy_route import matmul_of_groups

Loader = Callable[[Pass], Launcher]
_KINDS_KEPT, _SIZES_KEPT = 256, 4096
_COPIED_BYTES = 1 << 20  # the most that NumPy's indexing allocates at a time, but for one row


class _Launchers:
    """Those of one kind of group. Problems that differ only in their number of rows and of groups share them."""

    def __init__(self, group: Group, threads: Threads, load: Loader) -> None:
        self.group, self.threads, self.load = group, threads, load


_launchers_of = lru_cache(_KINDS_KEPT)(_Launchers)


@lru_cache(_SIZES_KEPT)
@delays_fork
def _launcher_of(launchers: _Launchers, extent: int) -> tuple[Launcher, bool]:
    """And whether it is one short call of `numpy.matmul`."""
    problem = launchers.group.of_size(extent)
    schedule = bind_group(problem, launchers.threads)
    (only,) = schedule.passes
    return launchers.load(only), schedule.choice == Choice("blas") and is_small(problem)


class GroupedLauncher:
    """Nothing in it changes once it is made, so any number of threads may call it at once."""

    def __init__(self, grouped: GroupedPass, load: Loader) -> None:
        problem, grouping, threads = grouped.problem, grouped.problem.grouping, grouped.threads
        assert grouping
        ragged, by = problem.ragged_mode, problem.group_mode
        self._grouping, self._extent, self._most_rows = grouping, ragged.extent, grouped.most_rows
        self._is_summed = grouped.group.is_summed
        self._products = _launchers_of(grouped.group, threads, load)
        self._no_terms = _launchers_of(grouped.no_terms, threads, load)
        steps = zip(range(len(ROLES)), problem.byte_strides(by), problem.byte_strides(ragged), strict=True)
        self._steps = [each for each in steps if any(each[1:])]
        self._matmul = matmul_of_groups(problem)
        self._ends = viewer([by.extent], [1], int64)
        self._rows = grouping.rows and viewer([ragged.extent], [grouping.rows.stride], grouping.rows.dtype)
        self._gathers = [_Gatherer(problem, gather, grouped.most_rows) for gather in grouped.gathers]

    def __call__(self, addresses: Addresses, alpha: Any, beta: Any, stream: int) -> None:
        *tensors, _, runs_address, rows_address = addresses
        rows = self._checked_rows(rows_address)
        gathers = [(each.position, each.copier(addresses)) for each in self._gathers]
        start, may_batch, batch = 0, self._matmul and alpha == 1, []
        for index, end in enumerate(self._ends(runs_address).tolist()):
            if start == end and self._is_summed:
                self._launch_without_terms(1, self._shifted(tensors, index, 0), beta)
            while start < end:
                count = min(end - start, self._most_rows)
                launch, is_matmul = _launcher_of(self._products, count)
                if is_matmul and may_batch:
                    batch.append((index, start, start + count))
                else:
                    table = self._shifted(tensors, index, start)
                    for position, copy in gathers:
                        table[position] = copy(rows[start : start + count])
                    launch((*table, 0), alpha, beta, stream)
                start += count
        if batch and self._matmul:
            self._matmul(addresses, batch)
        if start < self._extent and not self._is_summed:
            self._launch_without_terms(self._extent - start, self._shifted(tensors, 0, start), beta)

    def _launch_without_terms(self, extent: int, table: list[int], beta: Any) -> None:
        launch, _ = _launcher_of(self._no_terms, extent)
        launch((*table, 0), 1, beta, 0)

    def _shifted(self, tensors: list[int], group: int, row: int) -> list[int]:
        table = tensors.copy()
        for position, group_step, row_step in self._steps:
            table[position] += group * group_step + row * row_step
        return table

    def _checked_rows(self, address: int) -> Any:
        if not self._rows:
            return None
        rows, count = self._rows(address).astype(np.intp), self._grouping.source_rows
        if (is_bad := rows.view(np.uintp) >= count).any():
            position = is_bad.argmax()
            raise ValueError(
                f"The rows of index {self._grouping.label} must be from 0 to {count - 1}, "
                f"but rows[{position}] is {rows[position]}."
            )
        return rows


class _Gatherer:
    def __init__(self, problem: Problem, gather: Gather, most_rows: int) -> None:
        assert problem.grouping
        role, modes, self._offset = gather
        self.position, dtype, shape = ROLES.index(role), problem.dtype(role), [mode.extent for mode in modes]
        strides = [mode.stride(role) for mode in (problem.ragged_mode, *modes)]
        self._source = viewer([problem.grouping.source_rows, *shape], strides, dtype)
        self._buffer, self._shape = viewer([most_rows * size(modes)], [1], dtype), (most_rows, *shape)
        self._rows_at_once = max(_COPIED_BYTES // (size(modes) * dtype.size or 1), 1)

    def copier(self, addresses: Addresses) -> Callable[[NDArray[np.intp]], int]:
        """A function that copies some rows to the workspace, and gives their address."""
        address, step = addresses[WORKSPACE] + self._offset, self._rows_at_once
        if 0 in self._shape:
            return lambda rows: address
        source, buffer = self._source(addresses[self.position]), self._buffer(address).reshape(self._shape)
        is_contiguous = source.flags.c_contiguous and source.flags.aligned  # `take` would copy all of any other

        def copy(rows: NDArray[np.intp]) -> int:
            gathered = buffer[: len(rows)]
            if is_contiguous:
                source.take(rows, 0, gathered, "clip")  # the one mode that needs no buffer of its own
            else:
                for first in range(0, len(rows), step):
                    gathered[first : first + step] = source[rows[first : first + step]]
            return address

        return copy
