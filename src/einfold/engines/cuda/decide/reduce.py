"""The reduce kernel, stream_reduce.cuh: how it lays its threads over a sum, and how long it takes."""

from dataclasses import dataclass
from functools import lru_cache
from math import gcd, inf
from typing import NamedTuple

from einfold.core import dtypes
from einfold.core.dtypes import is_inexact
from einfold.core.forks import cached_property
from einfold.core.problem import UNIT_MODE, Element, Mode, Problem, Role, size
from einfold.core.rounding import ceil_div
from einfold.engines.cuda import limits
from einfold.engines.cuda.gpu import KEPT_IN_L1, LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu, term_instructions

from .split_k import Split

THREADS = 256  # in a block

_RUN_BYTES = 512  # that a block reads in one piece, if the strides allow
_BATCHES = 8  # that a thread should have, to repay its setting up
_BLOCKS_IN_FLIGHT = 2  # on each multiprocessor, to fill the bandwidth
_LONG_SECONDS = 10e-6


def is_long(problem: Problem, gpu: Gpu) -> bool:
    """Whether even the little that whole vectors gain in bandwidth is worth a kernel of their own."""
    return problem.bytes > _LONG_SECONDS * gpu.rates.bandwidth


# The issue slots that it takes to make a float of an element.
_WIDENING = {dtypes.int8: 7, dtypes.uint8: 7, dtypes.float8_e5m2: 7, dtypes.float8_e4m3fn: 13}


def lower_bound(problem: Problem, gpu: Gpu) -> float:
    """Seconds that no split can beat: the bytes are moved once, and every load is of a whole vector."""
    loads = (2 if problem.b else 1) * (3 + 4 * (len(problem.k) or 1))
    narrowest = min(problem.a.dtype.size, (problem.b or problem.a).dtype.size)
    per_term = loads * narrowest / VECTOR_BYTES + 1 + term_instructions(problem, gpu.rates)
    instructions = size(problem.kept + problem.k) * per_term / (WARP * gpu.multiprocessors)
    return gpu.streaming_seconds(problem.bytes, VECTOR_BYTES, gpu.multiprocessors, instructions, 0)


class _Costs(NamedTuple):
    """Those that do not depend on the split. All but the traffic are of one warp."""

    traffic: float
    instructions: int
    instructions_per_batch: float
    wavefronts: int
    wavefronts_per_batch: int


@dataclass(eq=False)
class Reduce:
    """A block has `columns` results, each summed by `lanes` x `rows` threads.

    A's innermost mode is counted in vectors of `width` elements. A *place* is an index into the problem's kept modes,
    then its summed ones, and then one more of extent 1.
    """

    problem: Problem
    gpu: Gpu
    stock: bool  # whether it keeps to the few widths that short problems share
    inner: int  # the place of A's innermost mode
    along_k: bool  # whether that mode is summed
    width: int
    kept: list[int]  # places, in A's order
    summed: list[int]
    results: int
    terms: int
    lanes: int
    columns: int
    rows: int
    batch: int  # `Reduce::BATCH`: the vectors that a thread loads before it uses any
    batches: int  # that a thread aims for
    blocks_at_once: int

    @classmethod
    def of(cls, problem: Problem, gpu: Gpu, stock: bool = False) -> "Reduce | None":
        """None if its indices cannot count the problem."""
        modes = problem.kept + problem.k or (UNIT_MODE,)
        first_summed = len(modes) - len(problem.k)
        order = sorted(range(len(modes)), key=[abs(mode.a) or inf for mode in modes].__getitem__)
        inner, along_k = order[0], order[0] >= first_summed
        width = _width(problem, modes, inner, along_k, stock)

        # Results that read the same vectors of A go side by side, so that the caches serve all but the first.
        broadcast: list[int] = []
        kept: list[int] = []
        summed: list[int] = []
        results = terms = leading = 1  # the last counts the terms that come before any result in memory
        for place in order:
            extent = modes[place].extent // width if place == inner else modes[place].extent
            if place < first_summed:
                (kept if modes[place].a else broadcast).append(place)
                results *= extent
            else:
                summed.append(place)
                terms *= extent
                leading = leading if kept or broadcast else terms
        kept, summed = broadcast + kept, summed or [len(modes)]
        if max(results, terms) > limits.MAX_INDEX or len(kept) + len(summed) > limits.MAX_REDUCE_MODES:
            return None
        vector = width * problem.a.dtype.size
        b_vector = problem.b.dtype.size * (width if modes[inner].b else 1) if problem.b else 0
        batch = 4 if VECTOR_BYTES in (vector, b_vector) else 8
        at_once = (3 if problem.b else 4) * gpu.multiprocessors  # by `Reduce::BLOCKS_PER_SM`

        # A small sum is all latency, so it is spread over the whole GPU before any thread gets a second batch.
        batches = min(ceil_div(results * terms, at_once * THREADS * batch), _BATCHES)

        # Lanes take the leading terms: a sector at least, then a batch for each.
        lanes = min(leading, max(SECTOR_BYTES // vector, ceil_div(terms, batch)), WARP)
        lanes = 1 << (lanes - 1).bit_length()
        # Columns lengthen the block's run, and take whatever threads the rows have no use for.
        team = THREADS // lanes
        rows = terms // (lanes * batch * batches) or 1
        run_columns = 1 if leading > lanes else ceil_div(min(batches * LINE_BYTES, _RUN_BYTES), lanes * vector)
        columns = max(team // rows, run_columns * size(problem.n))
        columns = min(1 << (columns - 1).bit_length(), team, results)
        rows = min(team // columns, ceil_div(terms, lanes))
        sizes = results, terms, lanes, columns, rows, batch, batches, at_once
        return cls(problem, gpu, stock, inner, along_k, width, kept, summed, *sizes)

    def modes_in(self, problem: Problem) -> tuple[Mode, list[Mode], list[Mode]]:
        """The innermost, the kept and the summed ones, of its own problem or of a split's first pass."""
        modes, width = [*problem.kept, *problem.k, UNIT_MODE, UNIT_MODE], self.width
        inner = modes[self.inner]
        if width > 1:
            modes[self.inner] = Mode(inner.label, inner.extent // width, *[width * stride for stride in inner[2:]])
        return inner, [modes[place] for place in self.kept], [modes[place] for place in self.summed]

    @property
    def whole(self) -> Split:
        """A tile is the results of one block, and a k-tile one vector."""
        accumulators = self.columns * self.results_per_thread
        return Split(self.problem, self.gpu, self.problem.accumulator, self.blocks, self.terms, accumulators)

    def can_run(self, split: Split) -> bool:
        return split.units <= limits.MAX_INDEX

    @property
    def blocks(self) -> int:
        return ceil_div(self.results, self.columns)

    @property
    def results_per_thread(self) -> int:
        return 1 if self.along_k else self.width

    def vector_bytes(self, role: Role) -> int:
        has_vectors = self.width > 1 and (self.problem.kept + self.problem.k)[self.inner].stride(role)
        return self.problem.dtype(role).size * (self.width if has_vectors else 1)

    @property
    def useful_slices(self) -> int:
        """As many as make one wave of blocks, or else two. A ragged wave costs more than few blocks do."""
        blocks = self.blocks
        waves = 1 if 2 * blocks <= self.blocks_at_once else 2
        terms_per_block = self.batches * self.batch * self.lanes * self.rows
        return min(waves * self.blocks_at_once // blocks, self.terms // terms_per_block) or 1

    def seconds(self, slices: int) -> float:
        costs, warps = self._costs, THREADS // WARP
        batches = ceil_div(self.terms, slices * self.lanes * self.rows * self.batch)
        instructions = warps * (costs.instructions + batches * costs.instructions_per_batch)
        wavefronts = warps * (costs.wavefronts + batches * costs.wavefronts_per_batch)
        vector, blocks = self.width * self.problem.a.dtype.size, self.blocks * slices
        waiting = (batches * ceil_div(blocks, self.blocks_at_once) - 1) * self.gpu.rates.reduce_batch_seconds
        work = costs.traffic, vector, blocks, instructions, wavefronts
        return self.gpu.streaming_seconds(*work, in_flight=_BLOCKS_IN_FLIGHT, waiting=waiting)

    @cached_property
    def _costs(self) -> _Costs:
        problem, (_, kept, summed) = self.problem, self.modes_in(self.problem)
        places, results, terms = _first_warp(self.lanes, min(self.columns, WARP))

        def touched(role: Role) -> tuple[int, int]:
            """The cache lines and the sectors of a warp's first access."""
            element = problem.dtype(role).size
            across, along = _first_offsets(kept, role, results), _first_offsets(summed, role, terms)
            sectors = {(across[result] + along[term]) * element // SECTOR_BYTES for result, term in places}
            return len({sector // (LINE_BYTES // SECTOR_BYTES) for sector in sectors}), len(sectors)

        operands: tuple[Role, ...] = ("a", "b") if problem.b else ("a",)
        traffic, loads, load_wavefronts = float(problem.bytes), self.results * self.terms / WARP, 0
        for role in operands:
            lines, sectors = touched(role)
            load_wavefronts += max(lines, self.vector_bytes(role) // 4)
            if (whole := problem.bytes_of(role)) > KEPT_IN_L1:
                traffic += max(sectors * SECTOR_BYTES * loads - whole, 0) * 0.4
        lines, sectors = touched("d")  # results leave one element at a time
        traffic += problem.bytes_of("d") * min(sectors / problem.d.dtype.size, 8)
        per_term = 1 + term_instructions(problem, self.gpu.rates)
        if is_inexact(problem.accumulator):
            per_term += sum([_WIDENING.get(problem.dtype(role), 0) for role in operands])
        per_vector = len(operands) * (3 + 4 * len(summed)) + self.width * per_term
        instructions = 100 + 20 * len(kept) + 8 * self.results_per_thread, 20 + self.batch * per_vector
        wavefronts = self.results_per_thread * lines, min(self.batch, self.terms) * load_wavefronts
        return _Costs(traffic, *instructions, *wavefronts)


@lru_cache(6 * WARP)
def _first_warp(lanes: int, columns: int) -> tuple[list[tuple[int, int]], int, int]:
    """Each thread's first result and term, and how many results and terms that makes."""
    threads = [(*divmod(thread // lanes, columns), thread % lanes) for thread in range(WARP)]
    places = [(column, row * lanes + lane) for row, column, lane in threads]
    return places, min(columns, WARP // lanes), places[-1][1] + 1


def _first_offsets(modes: list[Mode], role: Role, count: int) -> list[int]:
    """Of at least so many positions, counted through the modes. After the last comes the first again."""
    found = [0]
    for mode in modes:
        if len(found) >= count:
            break
        stride = getattr(mode, role)
        found = [
            offset + place * stride for place in range(min(mode.extent, -(-count // len(found)))) for offset in found
        ]
    return found * -(-count // len(found))


def widest_vector(problem: Problem, in_batch: bool) -> int:
    """In elements. The accumulators share the registers with any vectors of B along a batch mode."""
    accumulator_bytes = (2 if in_batch else 4) * VECTOR_BYTES
    return min(VECTOR_BYTES // problem.a.dtype.size, accumulator_bytes // problem.accumulator.size)


def _width(problem: Problem, modes: tuple[Mode, ...], place: int, along_k: bool, stock: bool) -> int:
    """The elements of the widest vector along that mode that is aligned in A, and in B unless B lacks the mode.

    The stock kernels load single elements. Only the one that adds up a split's slices also has whole vectors.
    """
    inner = modes[place]
    if inner.a != 1 or (stock and (problem.b or along_k)):
        return 1
    outer = modes[:place] + modes[place + 1 :]
    widest = widest_vector(problem, in_batch=bool(inner.b) and not along_k)
    width = gcd(widest, inner.extent, aligned_width(problem.a, inner.a, [mode.a for mode in outer]))
    if inner.b and problem.b:
        width = gcd(width, aligned_width(problem.b, inner.b, [mode.b for mode in outer]))
    return 1 if stock and width < widest else width


def aligned_width(element: Element, inner_stride: int, outer_strides: list[int]) -> int:
    if inner_stride != 1:
        return 1
    return gcd(gcd(element.alignment, VECTOR_BYTES) // element.dtype.size or 1, *outer_strides)
