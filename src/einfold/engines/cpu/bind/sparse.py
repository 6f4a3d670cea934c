"""The Schedule of a block-sparse problem: one pass, with a table of tasks."""

from functools import partial
from typing import NamedTuple

import numpy as np

from einfold.core.array_types import Ints
from einfold.core.sparse.index_arrays import starts_of
from einfold.core.sparse.problem import SparseProblem
from einfold.engines.cpu.decide.planner import Choice, useful_threads
from einfold.engines.cpu.decide.sparse_route import Route, route_of
from einfold.engines.cpu.decide.sparse_tasks import (
    Boxes,
    N,
    chunk_count,
    direct_rows,
    panels,
    sectors_as_boxes,
    tasks_of,
)
from einfold.engines.cpu.kernels.sparse_records import Task
from einfold.engines.cpu.target import LINE_BYTES, Target
from einfold.engines.protocol import Schedule, Threads

_CYCLES_PER_CLAIM = 20_000
_WORK_PER_THREAD = 10  # times a dense problem's, since cutting tasks for more threads takes time in Python


class SparsePass(NamedTuple):
    problem: SparseProblem
    route: Route
    threads: int
    cycles: float  # an estimate, on those threads
    tasks: Ints  # a row for each field of a `Task`
    claims: Ints  # the first task of each run that a thread takes at once, and then the number of tasks
    counters_bytes: int  # at the start of the workspace. They must be 0 at a launch.
    most_slices: int


def bind_sparse(
    problem: SparseProblem, threads: Threads, target: Target, may_split: bool = True
) -> Schedule[Choice, SparsePass]:
    route = route_of(problem, target)
    sectors = sectors_as_boxes(route)
    cycles = float(route.cycles(sectors.extents).sum())
    count = useful_threads(cycles / _WORK_PER_THREAD, threads)
    tasks = tasks_of(route, sectors, count, may_split)

    fields = panels(route, tasks.chunks, tasks.extents[N])
    for (name, group), start, extent, chunk in zip(route.groups.items(), *tasks[:3], strict=True):
        piece = np.searchsorted(group.starts, start, side="right") - 1
        fields |= {
            f"{name}_start": start,
            f"{name}_end": start + extent,
            f"{name}_piece": piece,
            f"{name}_chunk": chunk,
        }
    in_workspace, counters_bytes, workspace_size = _workspace(tasks, fields["chunk_bytes"])
    fields |= in_workspace | {"direct_rows": direct_rows(route, tasks)}
    table = np.stack([fields[name] for name, *_ in Task._fields_])

    turns = np.cumsum(route.cycles(tasks.extents)) // _CYCLES_PER_CLAIM
    claims = np.append(np.flatnonzero(np.diff(turns, prepend=-1)), len(turns))
    count = max(min(count, len(claims) - 1), 1)
    only = SparsePass(problem, route, count, cycles / count, table, claims, counters_bytes, tasks.slices.max(initial=1))
    return Schedule(Choice("sparse"), (only,), workspace_size, partial(_summary, only))


def _workspace(tasks: Boxes, chunk_bytes: Ints) -> tuple[dict[str, Ints], int, int]:
    """The tasks' fields, the bytes of the counters, and all the bytes. Unpacking may read a vector past a panel."""
    is_slice = tasks.slices > 1
    slice_bytes, sums = is_slice * chunk_count(tasks) * chunk_bytes, np.cumsum(is_slice & (tasks.slice == 0))
    counters_bytes = int(sums.max(initial=0)) * LINE_BYTES
    places = counters_bytes + starts_of(slice_bytes)
    fields = {"slices": tasks.slices, "slice": tasks.slice, "slice_bytes": slice_bytes}
    fields |= {"partials": places[:-1] - tasks.slice * slice_bytes, "counter": (sums - 1) * LINE_BYTES}
    return fields, counters_bytes, int(places[-1]) + LINE_BYTES if counters_bytes else 0


def _summary(only: SparsePass) -> tuple[str, ...]:
    target, dtype = only.route.target, only.route.dtype
    lanes, (height, width) = target.lanes(dtype), target.tile(dtype)
    route = {
        "tiles": f"packed panels, with tiles of {height * lanes}x{width}",
        "rows": f"loop nest, with vectors of {lanes} results",
        "terms": f"loop nest, with vectors of {lanes} terms",
    }[only.route.mainloop]
    return f"route {route}", f"tasks {only.tasks.shape[1]}, threads {only.threads}, split-K {only.most_slices}"
