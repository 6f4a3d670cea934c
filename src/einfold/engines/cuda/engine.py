"""The `Engine` for one GPU. The driver is imported only when a real GPU is first needed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any

from einfold.core.config import Config
from einfold.core.dtypes import DType, accumulator_for, complex64, float32
from einfold.core.forks import cached_property
from einfold.core.problem import Element, Problem, Role, size
from einfold.engines.protocol import Engine, Launcher, Schedule, Threads

from .bind.passes import RouteSchedule, schedule_of, untuned_schedule
from .decide.calibration_file import calibrated
from .decide.choice import Choice
from .decide.direct import DirectRoute
from .decide.planner import NO_CONFIG, tuned_route
from .decide.tiled import closing_dot
from .decide.tiled.block_scales import innermost_in_copy
from .decide.tiled.diagonal import beats_a_scaled_copy
from .decide.tiled.mainloops import families
from .decide.tiled.routes import TiledRoute, best_route
from .gpu import KNOWN, Gpu
from .runtime.launch import Pass, Source, launches_of
from .runtime.launcher import KernelLauncher, TableLauncher, load_kernels

if TYPE_CHECKING:
    from einfold.core.sparse.problem import Placements, SparseProblem

    from .runtime.driver import Device


class CudaEngine(Engine[Choice, Pass]):
    kind = "cuda"
    has_tf32 = takes_config = True

    def __init__(self, gpu: Gpu, device: "Device | None" = None) -> None:
        """Without a device, it can only plan."""
        self.gpu, self.device = gpu, device

    @staticmethod
    def named(name: str) -> "CudaEngine":
        """For "cuda:<index>", or for one of the KNOWN models."""
        return CudaEngine(KNOWN[name]) if name in KNOWN else _OpenedOnUse(int(name.removeprefix("cuda:")))

    def schedule(
        self,
        problem: Problem,
        config: Config | None = None,
        workspace_limit: int | None = None,
        threads: Threads | None = None,
    ) -> Schedule[Choice, Pass]:
        """The caller's Config comes first, then the tuning file, then the cost model."""
        config, gpu = config or NO_CONFIG, self.gpu
        problem = problem.fused(dict(config.tile_by_label) if config.tile_by_label else ())
        if config == NO_CONFIG and (tuned := tuned_route(problem, gpu, workspace_limit)):
            return schedule_of(*tuned)
        return untuned_schedule(problem, gpu, config, workspace_limit)

    def load(self, schedules: Sequence[Schedule[Choice, Pass]]) -> list[Launcher]:
        assert self.device
        load_kernels(schedules, self.device, partial(_likely_kernels, schedules, self.gpu))
        # A method is quicker to call than an instance.
        return [KernelLauncher(schedule.passes, self.device).__call__ for schedule in schedules]

    def schedule_sparse(
        self, problem: "SparseProblem", threads: Threads | None = None, has_workspace: bool = True
    ) -> Schedule[Any, Any]:
        from .bind.sparse import sparse_schedule
        from .decide.sparse import decide_sparse

        return sparse_schedule(decide_sparse(problem, self.gpu, may_split=has_workspace))

    def load_sparse(self, schedule: Schedule[Any, Any]) -> "Callable[[Placements], Launcher]":
        device = self.device
        assert device
        load_kernels([schedule], device)

        def place(placements: "Placements") -> Launcher:
            image = schedule.choice.placed(placements)
            table = device.upload(image.ctypes.data, image.nbytes)
            passes = schedule.choice.launches(schedule.passes, placements, table.address)
            return TableLauncher(passes, device, table).__call__

        return place

    def sparse_floor_seconds(self, problem: "SparseProblem") -> float:
        rates = self.gpu.peak_rates
        return max(problem.bytes / rates.bandwidth, problem.flops / rates.peak_for_width(problem.dtype.part_size))

    def scales_terms(self, problem: Problem) -> bool:
        problem = problem.fused()
        found = families(problem, self.gpu) if size(problem.k) else ()
        return bool(found) and (not found[0].diagonal or beats_a_scaled_copy(problem))

    def dot_width(self, problem: Problem, label: str) -> int:
        return closing_dot.width_for(problem, label) if families(problem.fused({label}), self.gpu) else 0

    def innermost_in_copy(self, problem: Problem, role: Role) -> str | None:
        return innermost_in_copy(problem, role, self.gpu.rates)

    def kernels(self, schedule: Schedule[Choice, Pass]) -> list[Source]:
        return [Source.of(launch) for launch in launches_of(schedule)]

    def stock_kernels(self, dtype: DType) -> list[Source]:
        from .bind import tiled_stock, untiled_stock

        element, summed = Element(dtype), accumulator_for(dtype)
        found = untiled_stock.stock_kernels(dtype, summed, self.gpu)
        for tf32 in False, dtype in (float32, complex64):
            types = Problem((), (), (), (), element, element, None, element, summed, summed, tf32=tf32)
            found += tiled_stock.stock_kernels(types, self.gpu)
        return [*dict.fromkeys(found)]

    def compile(self, kernel: Source) -> None:
        from .runtime.compiler import binary

        binary(kernel.text, self.gpu.architecture)

    def fill(self, address: int, value: bytes, count: int, stream: int) -> None:
        assert self.device
        with self.device.current():
            self.device.fill(address, value, count, stream)

    def wait(self, stream: int) -> None:
        assert self.device
        self.device.wait(stream)

    def floor_seconds(self, problem: Problem) -> float:
        return self.gpu.peak_rates.floor_seconds(problem)

    def reasons(self, problem: Problem, choice: Choice, workspace_limit: int | None) -> Iterator[str]:
        from .decide.candidates import reasons  # only `einfold explain` needs it

        return reasons(problem, self.gpu, choice, workspace_limit)


class _OpenedOnUse(CudaEngine):
    """Checking a call, tracing it or making a view needs no driver."""

    def __init__(self, index: int) -> None:
        self._index = index

    @cached_property
    def device(self) -> "Device":  # type: ignore[override]
        from .runtime.driver import open_device

        return open_device(self._index)

    @cached_property
    def gpu(self) -> Gpu:  # type: ignore[override]
        return calibrated(self.device.gpu)


def _likely_kernels(schedules: Sequence[Schedule[Choice, Pass]], gpu: Gpu, is_first: bool) -> Iterator[Source]:
    """After a plain product that was left to the planner. A small one is often the first of a growing series.

    A script with one product would wait for them at exit. So the first compile starts them only if it is long too.
    """
    from .bind import tiled_stock, untiled_stock  # only a process that compiles needs them

    for route in (each.route for each in schedules if isinstance(each, RouteSchedule) and each.route):
        if isinstance(route, DirectRoute) and route.problem.a.dtype.size == 2:
            # That is a long compile, and the program's next products will probably be the tiled kernel's.
            route = best_route(route.problem, gpu, NO_CONFIG, inf, inf) or route
        design, problem = (
            (route.design, route.design.problem) if isinstance(route, TiledRoute) else (None, route.problem)
        )
        is_plain = not (problem.c or problem.scale_a or problem.scale_b or problem.activation)
        if problem.b and problem.m and problem.n and is_plain and (design.is_stock if design else not is_first):
            yield from tiled_stock.likely_kernels(problem, gpu, design)
            if problem.a.dtype == problem.b.dtype == problem.d.dtype:
                others = untiled_stock.direct_kernels if design else untiled_stock.common_kernels
                yield from others(problem.a.dtype, problem.accumulator, gpu)
