"""Routes through the pointwise kernel, pointwise.cuh, which gives each thread a few results of a short sum."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from operator import attrgetter
from typing import NamedTuple

from einfold.core.config import Config
from einfold.core.forks import cached_property
from einfold.core.problem import EPILOGUE_INPUTS, UNIT_MODE, Mode, Problem, Role, by_stride, size
from einfold.core.rounding import ceil_div, round_up
from einfold.engines.cuda import limits
from einfold.engines.cuda.gpu import KEPT_IN_L1, WARP, Gpu, term_instructions

from .choice import Choice
from .footprint import Footprint, busy_seconds, has_short_offsets

_THREADS = 128, 256  # in a block
_RUNS = 1, 4, 8, 16
_MOST_TERMS = 32
_INPUTS: tuple[Role, ...] = ("a", "b", *EPILOGUE_INPUTS)


class _Loads(NamedTuple):
    """One warp's, of one input."""

    instructions: int
    wavefronts: float
    cycles: float
    wasted_bytes: float  # of the whole input


class PointwiseRoute:
    """A thread has a `run` of results along the kept mode at `place`. An operand that lacks it becomes A."""

    workspace_size = 0

    def __init__(self, problem: Problem, gpu: Gpu, place: int, run: int, threads: int = 0) -> None:
        self.gpu, self.place, self.run = gpu, place, run
        self.swapped = run > 1 and place < len(problem.m) and problem.b is not None
        self.problem = oriented = problem.swapped() if self.swapped else problem
        self.along = along = oriented.kept[place + len(problem.n) * self.swapped] if run > 1 else UNIT_MODE
        in_runs = Mode(along.label, ceil_div(along.extent, run), *[run * stride for stride in along[2:]])
        # The threads count through these.
        self.modes = tuple([in_runs if mode is along else mode for mode in by_stride(oriented.kept, "d")])
        self.run_place = self.modes.index(in_runs) if run > 1 else 0
        self.threads = threads or _THREADS[size(self.modes) > 4 * _THREADS[0] * gpu.multiprocessors]
        self.blocks = ceil_div(size(self.modes), self.threads)

    @property
    def batch(self) -> int:
        """The terms that a thread loads at once, as `Pointwise::run` has them. It is 0 if there is no such run."""
        width, shares_a = max(self.problem.accumulator.size, 4), not self.along.a
        if size(self.problem.k) == 1:
            return int(self.run <= 4 or (shares_a and (self.run == 8 or width == 4)))
        if self.run == 1:
            return 4 if width == 16 else 8
        if self.run == 4:
            return (4 if width == 4 else 2) if shares_a else (1 if width == 16 else 2)
        return (2 if width == 4 else 1) if self.run == 8 and shares_a else 0

    @property
    def choice(self) -> Choice:
        runs = tuple([self.run if place == self.place else 1 for place in range(len(self.modes))])
        return Choice("pointwise", runs, threads=self.threads)

    def fitted_to(self, problem: Problem) -> "PointwiseRoute | None":
        return PointwiseRoute(problem, self.gpu, self.place, self.run) if _suits(problem) else None

    def _loads(self, role: Role) -> _Loads:
        problem, rates, terms = self.problem, self.gpu.rates, size(self.problem.k)
        tensor, count = Footprint(problem, role), self.run if role != "a" or self.along.a else 1
        count *= 1 if role in EPILOGUE_INPUTS else round_up(terms, self.batch)
        wavefronts = count * max(tensor.lines(tensor.box(self.modes, WARP)), tensor.size / 8)
        of_thread = tensor.box([self.along], self.run) + tensor.box(problem.k, terms)
        cycles = tensor.fetch_cycles(tensor.box(self.modes, self.threads) + of_thread, rates)
        if tensor.bytes < KEPT_IN_L1:
            once = tensor.fetch_cycles([(tensor.size, tensor.bytes / tensor.size)], rates)
            cycles = min(cycles, once / ceil_div(self.blocks, self.gpu.multiprocessors))
        in_cache = tensor.box(self.modes, self.threads * self.gpu.multiprocessors) + of_thread
        return _Loads(count, wavefronts, cycles * WARP / self.threads, tensor.wasted_bytes(in_cache, rates))

    @cached_property
    def seconds(self) -> float:
        problem, rates, batches = self.problem, self.gpu.rates, ceil_div(size(self.problem.k), self.batch)
        inputs = [self._loads(role) for role in _INPUTS if problem.element(role)]
        loads, wavefronts, cycles, wasted = map(sum, zip(*inputs, strict=True))
        d, stores = Footprint(problem, "d"), min(self.run, self.along.extent)
        stored = d.box(self.modes, WARP)

        # One warp's waiting.
        per_result = rates.pointwise_store_instructions + batches * self.batch * term_instructions(problem, rates)
        instructions = rates.pointwise_start_instructions + loads * rates.pointwise_load_instructions
        instructions += self.run * per_result
        waiting = batches * rates.per_pointwise_batch + instructions * rates.per_waited_instruction
        waiting += wavefronts * rates.per_waited_wavefront

        # One multiprocessor's work.
        warps = ceil_div(self.blocks, self.gpu.multiprocessors) * self.threads // WARP
        later_waves = max(warps / (24 if problem.accumulator.size == 16 else 32) - 1, 0)
        busy = busy_seconds(
            problem,
            rates,
            wasted,
            warps * instructions * rates.per_issued_instruction,
            warps * (wavefronts + stores * d.lines(stored)) * rates.per_wavefront,
            warps * (cycles + stores * d.store_cycles(stored, rates)),
            later_waves * waiting * rates.pointwise_later_waits,
        )
        return rates.launch_seconds + rates.pointwise_start_seconds + waiting / rates.clock + busy


def lower_bound(problem: Problem, gpu: Gpu) -> float:
    """Seconds that no route can beat: the longest runs, with only B to load."""
    if not _suits(problem):
        return inf
    rates = gpu.rates
    per_term = rates.pointwise_load_instructions + term_instructions(problem, rates)
    per_result = (
        rates.pointwise_start_instructions / _RUNS[-1] + rates.pointwise_store_instructions + size(problem.k) * per_term
    )
    issuing = size(problem.kept) / (WARP * gpu.multiprocessors) * per_result * rates.per_issued_instruction
    first_wait = rates.per_pointwise_batch / rates.clock
    return rates.launch_seconds + rates.pointwise_start_seconds + first_wait + busy_seconds(problem, rates, 0, issuing)


def best_route(problem: Problem, gpu: Gpu, config: Config, limit: float) -> PointwiseRoute | None:
    return min(_routes(problem, gpu), key=attrgetter("seconds")) if _suits(problem) else None


def route_for(problem: Problem, gpu: Gpu, choice: Choice) -> PointwiseRoute | None:
    run = max(choice.tile, default=1)
    if not (_suits(problem) and len(choice.tile) == len(problem.kept) and run in _RUNS and choice.threads in _THREADS):
        return None
    route = PointwiseRoute(problem, gpu, choice.tile.index(run) if run > 1 else 0, run, choice.threads)
    return route if route.batch else None


def neighbours(problem: Problem, gpu: Gpu, choice: Choice) -> Iterator[Choice]:
    yield from (replace(choice, threads=threads) for threads in _THREADS)
    yield from (route.choice for route in _routes(problem, gpu))


def _suits(problem: Problem) -> bool:
    has_few_modes = len(problem.kept) <= limits.POINTWISE_MODES and len(problem.k) <= 1
    is_short = 0 < size(problem.k) <= _MOST_TERMS and 0 < size(problem.kept) <= limits.MAX_GROUP_LENGTH
    return has_few_modes and is_short and has_short_offsets(problem)


def _routes(problem: Problem, gpu: Gpu) -> Iterator[PointwiseRoute]:
    """Runs that are over half full, and leave a block for each multiprocessor. Along D's lines they are short."""
    yield PointwiseRoute(problem, gpu, 0, 1)
    longest = size(problem.kept) // (_THREADS[0] * gpu.multiprocessors)
    for place, mode in enumerate(problem.kept):
        runs = [
            run for run in _RUNS[1 : 2 if abs(mode.d) == 1 else None] if run < 2 * mode.extent and run <= 2 * longest
        ]
        routes = (PointwiseRoute(problem, gpu, place, run) for run in runs)
        yield from [route for route in routes if route.batch][-2:]
