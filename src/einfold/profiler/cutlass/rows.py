"""The rows of a sweep: choose each one's kernel, see that it fits in memory, and measure it by CUTLASS's rules.

What goes wrong is kept in the row, and the sweep goes on.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import StrEnum
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from einfold.core.config import Config
from einfold.core.dtypes import widest_float
from einfold.engines import engine_for
from einfold.engines.cuda.decide.choice import TILED, Choice
from einfold.profiler.case import Case
from einfold.profiler.harness import Options, Result, Status, measure
from einfold.profiler.machine import Machine
from einfold.testing import CpuTimer, GpuTimer, Run, Timer
from einfold.testing.timer import Key

from .space import FAMILIES_BY_CLASS, TILE_FLAGS, Space, SweepPoint, case_at, kind_of

FILTERS = ("split_k_mode", "split_k_slices", "op_class", *TILE_FLAGS, "cluster_m", "cluster_n", "stages")
_USUAL_TILES = (128, 256, 64), (128, 256, 64), (64, 32, 128, 16)

_WIDE_COPIES = 3  # of the result, that the check holds at once in double precision

MAX_ITERATIONS = 10**5
GPU_WARMUP, GPU_ITERATIONS = 10, 100


class Kernel(NamedTuple):
    config: Config | None = None
    choice: Choice | None = None  # on a GPU
    workspace_size: int = 0


def _kernel_for(case: Case, flags: Mapping[str, Any], device: str) -> Kernel:
    """The planner's pick among the kernels that pass the filters. cutlass_profiler would run them all.

    `device` is as a Spec names it, so "h100" needs no GPU. Raises ValueError if no kernel passes.
    """
    filters = {name: flags[name] for name in FILTERS if name in flags}
    if device == "cpu" or not filters:
        return _kernel_with(case, None, device)
    errors = []
    for config in _configs(filters):
        try:
            kernel = _kernel_with(case, config, device)
        except ValueError as error:
            errors.append(str(error))
            continue
        found = description(kernel.choice) if kernel.choice else {}
        if all(found.get(name) == filters[name] for name in ("op_class", *TILE_FLAGS) if name in filters):
            return kernel
        errors.append(f"No kernel for this problem has {' '.join(f'--{x}={y}' for x, y in filters.items())}.")
    raise ValueError(errors[0])


def description(choice: Choice) -> dict[str, Any]:
    """In the filters' terms."""
    op_class = next(name for name, families in FAMILIES_BY_CLASS.items() if choice.family in families)
    found = {"op_class": op_class, "split_k_mode": choice.reduction, "split_k_slices": choice.split_k}
    if choice.kernel in TILED:
        names = *TILE_FLAGS, "cluster_m", "cluster_n", "cluster_k", "stages"
        found |= dict(zip(names, (*choice.tile, *choice.cluster, 1, choice.stages), strict=True))
    return found


def _configs(filters: Mapping[str, Any]) -> Iterator[Config]:
    """Those that leave the most to the planner come first."""
    asked = {label: filters[name] for label, name in zip("mnk", TILE_FLAGS, strict=True) if name in filters}
    tiles: list[Any] = [asked or None] * (len(asked) < 3)
    if asked:  # the planner may pad a tile that is given by label, but not a whole one
        tiles += product(*([asked[x]] if x in asked else usual for x, usual in zip("mnk", _USUAL_TILES, strict=True)))
    has_cluster = "cluster_m" in filters or "cluster_n" in filters
    for family, tile in product((None, *FAMILIES_BY_CLASS.get(filters.get("op_class", ""), ())), tiles):
        yield Config(
            tile=tile,
            cluster=(filters.get("cluster_m", 1), filters.get("cluster_n", 1)) if has_cluster else None,
            stages=filters.get("stages"),
            split_k=filters.get("split_k_slices"),
            reduction=filters.get("split_k_mode"),
            family=family,
        )


def _kernel_with(case: Case, config: Config | None, device: str) -> Kernel:
    *sums, main = case.steps
    schedules = [engine_for(device).schedule(step, config if step is main else None) for step in (*sums, main)]
    size = sum(step.bytes_of("d") for step in sums) + max(schedule.workspace_size for schedule in schedules)
    choice = schedules[-1].choice
    return Kernel(config, choice if isinstance(choice, Choice) else None, size)


class Disposition(StrEnum):
    PASSED = "passed"
    NOT_VERIFIED = "not_verified"
    INCORRECT = "incorrect"
    FAILED = "failed"
    NOT_RUN = "not_run"
    NOT_SUPPORTED = "not_supported"
    INVALID_PROBLEM = "invalid_problem"


class Row(NamedTuple):
    """It has what was found out before it stopped. `obstacle` says why it could not run."""

    number: int
    name: str
    point: SweepPoint
    disposition: Disposition
    case: Case | None = None
    kernel: Kernel = Kernel()
    result: Result | None = None
    obstacle: str = ""

    @property
    def is_fault(self) -> bool:
        return self.disposition in (Disposition.INCORRECT, Disposition.FAILED)

    @property
    def notes(self) -> tuple[str, ...]:
        return self.result.notes if self.result else (self.obstacle,) * bool(self.obstacle)


def sweep(
    space: Space, device: str, machine: Machine | None, options: Options, *, announces: bool, saves_wrong: bool
) -> Iterator[Row]:
    """Each row as it is measured. With no machine, rows are only planned for `device`."""
    for number, point in enumerate(space, 1):
        row = _planned(number, space.name_of(number, point), point, device)
        if announces:
            print(f"Running {row.name}: {row.kernel.choice or device}", flush=True)
        dump = Path(f"einfold.{kind_of(space.equation)}.{number}.wrong.csv") if saves_wrong else None
        yield _measured(row, machine, replace(options, dump=dump)) if machine else row


def _planned(number: int, name: str, point: SweepPoint, device: str) -> Row:
    row = Row(number, name, point, Disposition.NOT_RUN)
    try:
        case = case_at(point, name)
    except ValueError as error:
        return row._replace(disposition=Disposition.INVALID_PROBLEM, obstacle=str(error))
    try:
        return row._replace(case=case, kernel=_kernel_for(case, point.flags, device))
    except ValueError as error:
        return row._replace(case=case, disposition=Disposition.NOT_SUPPORTED, obstacle=str(error))


def _measured(row: Row, machine: Machine, options: Options) -> Row:
    if row.obstacle or not row.case:
        return row
    if obstacle := _lack_of_memory(row.case, row.kernel.workspace_size, machine.free_bytes(), options.verify):
        return row._replace(obstacle=obstacle)
    result = measure(machine, row.case, replace(options, config=row.kernel.config))
    if result.failure and result.failure.__name__.endswith("MemoryError"):  # torch's is no MemoryError
        return row._replace(obstacle=result.notes[0])
    passed = Disposition.PASSED if options.verify else Disposition.NOT_VERIFIED
    dispositions = {Status.OK: passed, Status.WRONG: Disposition.INCORRECT, Status.FAILED: Disposition.FAILED}
    return row._replace(result=result, disposition=dispositions[result.status])


def _lack_of_memory(case: Case, workspace_size: int, free: int, is_checked: bool) -> str:
    # The peers' results and the check's own take memory too.
    result = case.operand("d").spec
    wide_size = widest_float(result.dtype).size
    beside = case.footprint + result.nbytes + is_checked * _WIDE_COPIES * wide_size * result.size
    if beside > free:
        return (
            f"The tensors{' and their check' * is_checked} need {beside:,} bytes and the workspace {workspace_size:,}, "
            f"but {free:,} are free."
        )
    if workspace_size > free - beside:
        return f"The workspace needs {workspace_size:,} bytes, but {free - beside:,} are free beside the operands."
    return ""


class CountingTimer(Timer):
    """A count of None is cutlass_profiler's default on a GPU, and fewer on a CPU, where runs are slow.

    0 `iterations` are as many as last `seconds`, and at least `fewest`.
    """

    def __init__(
        self, device: str, warmup: int | None, iterations: int | None, seconds: float, fewest: int, evicts_l2: bool
    ) -> None:
        self._seconds, self._fewest = seconds, fewest
        if device == "cpu":
            self._timer: Timer = CpuTimer()
            self._calls_before, self._iterations = warmup or 0, iterations
        else:
            self._timer = GpuTimer(warmup=GPU_WARMUP if warmup is None else warmup, evict_l2=evicts_l2)
            self._calls_before, self._iterations = 0, GPU_ITERATIONS if iterations is None else iterations

    def _sample(self, runs: Mapping[Key, Run], repeats: int | None) -> dict[Key, list[float]]:
        for run in [*runs.values()] * self._calls_before:
            run()
        repeats = repeats or self._iterations
        if repeats == 0:
            quickest = min(self._timer.time(runs, 1).values())
            repeats = min(max(math.ceil(self._seconds / quickest), self._fewest, 1), MAX_ITERATIONS)
        return self._timer.samples(runs, repeats)
