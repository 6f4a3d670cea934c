"""The groups of a case: how many rows each has, and which rows are gathered."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from einfold.arrays import Operand, Spec
from einfold.core.dtypes import int32, int64
from einfold.core.problem import Mode, Problem, Role
from einfold.core.rounding import ceil_div
from einfold.frontend.call import Call

MAX_ROWS = 2**31 - 1  # ends and rows are int32
MAX_GROUPS = 10**6


class Routing(NamedTuple):
    """A `Groups` without its arrays."""

    label: str
    by: str
    sizes: tuple[int, ...] | None = None  # near-even ones if absent
    source_rows: int | None = None  # if given, the first operand that has `label` has this many, and they are gathered

    def runs(self, extents: Mapping[str, int]) -> list[range]:
        """The indices of `label` in each group."""
        sizes = self.sizes or near_even_sizes(extents[self.label], extents[self.by])
        return [range(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]

    def added_to(self, call: Call, extents: Mapping[str, int]) -> Call:
        """With int32 ends and rows on its device. The front end describes ends on the host as int64."""
        runs = Operand(Spec(extents[self.by], int64 if call.device == "cpu" else int32, device=call.device))
        rows = Operand(Spec(extents[self.label], int32, device=call.device)) if self.source_rows else None
        return call._replace(request=call.request._replace(groups=(self.label, self.by, False)), runs=runs, rows=rows)

    def resized(self, old: Mapping[str, int], new: Mapping[str, int]) -> "Routing":
        """For smaller extents. The groups that remain keep their proportions, and empty ones stay empty."""
        before, after, sizes = old[self.label], new[self.label], self.sizes
        if sizes:
            covered, sizes = ceil_div(sum(sizes) * after, before), sizes[: new[self.by]]
            sizes = _in_proportion(sizes, covered) if any(sizes) else sizes
        return self._replace(sizes=sizes, source_rows=self.source_rows and ceil_div(self.source_rows * after, before))

    def check(self, terms: Sequence[str], extents: Mapping[str, int]) -> None:
        """`terms` are the labels of the operands and of the result."""
        label, by = self.label, self.by
        if len(terms) != 3:
            raise ValueError("groups needs two operands.")
        for field, name in (("label", label), ("by", by)):
            if name not in extents:
                raise ValueError(f"groups.{field} {name!r:.40} is not one of the labels {', '.join(extents)}.")
        if sorted((term.count(label), term.count(by)) for term in terms) != [(0, 1), (1, 0), (1, 0)]:
            raise ValueError(
                f"groups.label {label} must be in two of the three tensors, and groups.by {by} in the third."
            )
        if extents[label] > MAX_ROWS or extents[by] > MAX_GROUPS:
            raise ValueError(f"groups can cut at most {MAX_ROWS:,} rows into at most {MAX_GROUPS:,} groups.")
        if (rows := self.source_rows) is not None and (type(rows) is not int or not 1 <= rows <= MAX_ROWS):
            raise ValueError(f"groups.source_rows must be an integer from 1 to {MAX_ROWS:,}, not {rows!r:.40}.")
        if self.sizes is None:
            return
        if len(self.sizes) != extents[by]:
            raise ValueError(f"groups.sizes has {len(self.sizes)} numbers, but {by} has extent {extents[by]}.")
        for size in self.sizes:
            if type(size) is not int or not 0 <= size <= MAX_ROWS:
                raise ValueError(f"groups.sizes must be integers from 0 to the extent of {label}, not {size!r:.40}.")
        if sum(self.sizes) > extents[label]:
            raise ValueError(f"groups.sizes add up to {sum(self.sizes)}, but {label} has extent {extents[label]}.")


def near_even_sizes(extent: int, groups: int) -> tuple[int, ...]:
    """As if each row chose its group at random. Equal sizes would flatter the tiles that happen to divide them."""
    return tuple(np.random.default_rng(0).multinomial(extent, np.full(groups, 1 / groups)).tolist())


def random_rows(count: int, source_rows: int) -> NDArray[np.int64]:
    """Indices to gather. Every row of the source is taken about equally often."""
    return np.random.default_rng(0).permutation(count) * source_rows // count


def stored_extent(problem: Problem, role: Role, mode: Mode) -> int:
    """How many elements a tensor has along a mode. It differs from the extent if it is gathered or is for blocks."""
    extent, grouping = mode.extent, problem.grouping
    if grouping and role in grouping.gathered and mode.label == grouping.label:
        extent = grouping.source_rows
    return ceil_div(extent, problem.block_length(role, mode))


def _in_proportion(sizes: Sequence[int], total: int) -> tuple[int, ...]:
    whole = sum(sizes)
    ends = [end * total // whole for end in accumulate(sizes, initial=0)]
    return tuple(end - start for start, end in pairwise(ends))
