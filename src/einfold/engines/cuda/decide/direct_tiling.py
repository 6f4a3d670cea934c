"""The direct kernel's tiles, and what one warp does for one of them. See direct.cuh and fragments.cuh."""

from math import gcd
from typing import NamedTuple

from einfold.core import dtypes
from einfold.core.dtypes import DType
from einfold.core.forks import cached_property
from einfold.core.problem import Modes, Problem, Role, by_stride, size
from einfold.core.rounding import ceil_div, round_up
from einfold.engines.cuda.gpu import SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu

from .footprint import Box, Footprint, evicted_share
from .reduce import aligned_width

Orders = tuple[tuple[int, ...], ...]  # for each of M, N and K, its modes' places, the fastest first

_ROW_LANES, _TERM_LANES = 8, 4
_K_TILES_IN_CACHE = 4  # that a warp or its team loads before L2 has lost the first


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    blocks: int = 1  # of the largest size, that its registers leave space for on a multiprocessor


# Each is a kernel to compile. A third for each type would gain under 1%.
_HALF_TILES = Tile(32, 8, 32), Tile(32, 32, 32)
_TILES = {
    dtypes.float16: _HALF_TILES,
    dtypes.bfloat16: _HALF_TILES,
    dtypes.float32: (Tile(32, 8, 32), Tile(32, 16, 16)),
    dtypes.float64: (Tile(16, 8, 16, blocks=2), Tile(32, 16, 16)),
    dtypes.complex64: (Tile(32, 8, 16), Tile(16, 16, 16)),
    dtypes.complex128: (Tile(16, 8, 16), Tile(32, 8, 8)),
}


def tiles_for(dtype: DType, gpu: Gpu) -> tuple[Tile, ...]:
    """Single precision is summed on the float64 tensor cores, so those must be fast."""
    return _TILES.get(dtype, ()) if dtype.part_size != 4 or gpu.has_fast_f64 else ()


def accumulator_of(dtype: DType) -> DType:
    return dtypes.float32 if dtype.size == 2 else dtypes.widest_float(dtype)


class Loads(NamedTuple):
    """Of one operand, for one k-tile."""

    instructions: int
    wavefronts: float  # L1 takes an instruction's cache lines in turn
    cycles: float
    is_interleaved: bool  # whether neighbouring problems have parts of the same sectors
    wasted_bytes: float  # of the whole operand


class Stores(NamedTuple):
    """Of one tile."""

    instructions: int
    wavefronts: float
    cycles: float
    wasted_bytes: float  # of all D


class Tiling:
    """A tile, and the order in which each group's modes are counted. The problem has A and B exchanged if `swapped`."""

    def __init__(self, problem: Problem, swapped: bool, gpu: Gpu, tile: Tile, orders: Orders) -> None:
        self.problem, self.swapped, self.gpu, self.tile, self.orders = problem, swapped, gpu, tile, orders
        self.m, self.n, self.k = m, n, k = self.groups_in(problem)
        self.row_tiles, self.column_tiles = ceil_div(size(m), tile.rows), ceil_div(size(n), tile.columns)
        self.tiles, self.k_tiles = self.row_tiles * self.column_tiles * size(problem.l), ceil_div(size(k), tile.depth)
        self.vectors = self._vector_shape("a", m, tile.rows), self._vector_shape("b", n, tile.columns)
        self.columns_are_inner = bool(n) and (not m or abs(n[0].d) < abs(m[0].d))
        self.accumulator = accumulator_of(problem.a.dtype)
        # Problems that are interleaved in a tensor take their tiles in turn, so that L2 serves all but the first.
        most = SECTOR_BYTES // problem.a.dtype.size
        strides = [(min(abs(mode.a), abs(mode.b), abs(mode.d)), place) for place, mode in enumerate(problem.l)]
        self.l_order = [place for _, place in sorted(strides)]
        self.interleaved = size([problem.l[place] for stride, place in strides if stride < most])

    def groups_in(self, problem: Problem) -> list[Modes]:
        """M, N and K, of its own problem or of a split's first pass."""
        groups = problem.m, problem.n, problem.k
        return [tuple([group[place] for place in order]) for group, order in zip(groups, self.orders, strict=True)]

    def batch_in(self, problem: Problem) -> Modes:
        return tuple([problem.l[place] for place in self.l_order])

    def _vector_shape(self, role: Role, rows: Modes, tile_rows: int) -> tuple[int, int]:
        """The rows and the terms that one load brings. `Direct::with_vector_shape` has the few that there are."""
        problem, element = self.problem, getattr(self.problem, role)
        is_half = element.dtype.size == 2
        deepest = min(VECTOR_BYTES // element.dtype.size, self.tile.depth // _TERM_LANES)
        for group, widest in (self.k, deepest), (rows, tile_rows // _ROW_LANES if is_half else 1):
            if widest > 1 and group and getattr(group[0], role) == 1:
                others = [getattr(mode, role) for mode in problem.kept + problem.k if mode is not group[0]]
                width = gcd(widest, group[0].extent, aligned_width(element, 1, others))
                if width < widest:
                    width = min(width, 2) if is_half and role == "a" else 1
                return (1, width) if group is self.k else (width, 1)
        return 1, 1

    @cached_property
    def loads(self) -> tuple[Loads, Loads]:
        a, b = self.vectors
        return self._loads("a", self.m, self.tile.rows, *a), self._loads("b", self.n, self.tile.columns, *b)

    def _loads(self, role: Role, rows: Modes, tile_rows: int, high: int, deep: int) -> Loads:
        problem, rates, depth = self.problem, self.gpu.rates, self.tile.depth
        tensor, instructions = Footprint(problem, role), tile_rows * depth // (WARP * high * deep)
        run = max(self.vectors[0][1], self.vectors[1][1])  # of the terms that a lane takes side by side
        skips_lines = run > deep and tensor.lines(tensor.box(self.k, run)) >= 2
        at_once = tensor.box(rows, _ROW_LANES * high) + tensor.box(self.k, _TERM_LANES * (deep if skips_lines else run))
        used = min(round_up(size(self.k), _TERM_LANES * run) / depth, 1)
        wavefronts = instructions * used * max(tensor.lines(at_once), high * deep * tensor.size / 4)

        all_rows, problems = tensor.box(rows, tile_rows), self._interleaved_box(tensor)
        wasted = tensor.wasted_bytes(all_rows + problems + tensor.box(self.k, _K_TILES_IN_CACHE * depth), rates)
        if self.interleaved > 1:  # a problem's other tiles then come much later
            evicted = evicted_share(problem.bytes * self.interleaved / size(problem.l), rates)
            wasted += evicted * tensor.bytes * ((self.column_tiles if role == "a" else self.row_tiles) - 1)
        cycles = tensor.fetch_cycles(all_rows + tensor.box(self.k, depth), rates)
        is_interleaved = any(stride < SECTOR_BYTES for stride, _ in problems)
        return Loads(instructions, wavefronts, cycles, is_interleaved, wasted)

    @cached_property
    def stores(self) -> Stores:
        d, rates, tile = Footprint(self.problem, "d"), self.gpu.rates, self.tile
        sides = (self.m, tile.rows), (self.n, tile.columns)
        (along, line), (across, lines) = sides[::-1] if self.columns_are_inner else sides
        count, box = ceil_div(min(size(across), lines), WARP // line), d.box(along, line) + d.box(across, WARP // line)
        in_cache = d.box(self.m, tile.rows) + d.box(self.n, size(self.n)) + self._interleaved_box(d)
        return Stores(count, count * d.lines(box), count * d.store_cycles(box, rates), d.wasted_bytes(in_cache, rates))

    def _interleaved_box(self, tensor: Footprint) -> Box:
        return tensor.box(self.batch_in(self.problem), self.interleaved)


def orders_of(modes: Modes, *roles: Role) -> list[tuple[int, ...]]:
    """The places of the modes by their strides in each tensor, without repeats."""
    if len(modes) < 2:
        return [(0,) * len(modes)]
    return [*dict.fromkeys([tuple(map(modes.index, by_stride(modes, role))) for role in roles])]
