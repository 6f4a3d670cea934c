"""Gives each sector of a block-sparse problem a kernel, its tiles and its split of K.

The cost model works on all the sectors at once. Its times are in cycles of one multiprocessor.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from einfold.core.dtypes import DType
from einfold.core.sparse.index_arrays import Ints
from einfold.core.sparse.problem import GROUPS_OF, SparseProblem
from einfold.engines.cuda.gpu import LINE_BYTES, SECTOR_BYTES, WARP, Gpu
from einfold.engines.cuda.limits import MAX_INDEX, SPARSE_RANKS

Floats: TypeAlias = NDArray[np.float64]

LOOP_WARPS = 4  # in a block of sparse_loop.cuh
_LOOP_WARPS_AT_ONCE = 24
_MOST_TILED_RANK = 15  # a thread keeps two positions in registers
_RESERVED_SHARED_MEMORY = 1024  # for each block, by the driver
_WAVES_OF_SPLITS = 2


class Tiling(NamedTuple):
    """The template arguments of sparse_tiled.cuh."""

    rows: int
    columns: int
    warps_m: int
    warps_n: int
    stages: int
    resident: int  # blocks on a multiprocessor

    @property
    def threads(self) -> int:
        return WARP * self.warps_m * self.warps_n

    def shared_memory(self, dtype: DType, rank: int, depth: int = MAX_INDEX) -> int:
        """A short sum uses fewer stages."""
        lines, stage_depth = self.rows + self.columns, LINE_BYTES // dtype.size
        positions = _round_up(4 * (rank + 1) * (lines + 16 * stage_depth + 1) + 4 * lines, LINE_BYTES)
        ring = min(self.stages, -(-depth // stage_depth)) * lines * LINE_BYTES
        return int(positions + max(ring, self.rows * (self.columns + 1) * dtype.size))


_REAL = (
    Tiling(128, 64, 4, 2, 3, 2),
    Tiling(64, 64, 2, 2, 3, 4),
    Tiling(128, 16, 4, 1, 2, 8),
    Tiling(32, 32, 2, 1, 3, 12),
)
_COMPLEX = Tiling(64, 64, 2, 4, 3, 2), Tiling(128, 16, 4, 1, 2, 4), Tiling(32, 32, 2, 2, 3, 6)


class Part(NamedTuple):
    """The sectors of one kernel, in the order in which they start. Each array has an entry for each."""

    tiling: Tiling | None  # None is the loop kernel
    sectors: Ints
    tile: tuple[Ints, Ints]  # rows and columns; in the loop kernel, a unit's outputs and an output's lanes
    tiles: tuple[Ints, Ints]  # down and across
    units: Ints  # before the split
    splits: Ints
    split_depth: Ints
    seconds: float


class SparseChoice(NamedTuple):
    problem: SparseProblem
    swapped: bool  # whether the kernels' rows are N, and their A is B
    rank: int
    uses_mma: bool
    parts: tuple[Part, ...]


class _Work(NamedTuple):
    """What a kernel would make of every sector, before any split."""

    tiling: Tiling | None
    tile: tuple[Ints, Ints]
    tiles: tuple[Ints, Ints]
    units: Ints
    fixed: Floats  # a unit's share of its multiprocessor's time: this, and `per_term` for each term
    per_term: Floats
    latency: Floats  # the least time for a term, if the unit has the multiprocessor to itself
    depth_step: Ints
    at_once: int  # units on a multiprocessor


def tilings(dtype: DType, rank: int, gpu: Gpu) -> list[Tiling]:
    """Those that fit, with no more resident blocks than there is shared memory for."""
    found = []
    for tiling in (_COMPLEX if dtype.kind == "complex" else _REAL) * (rank <= _MOST_TILED_RANK):
        least = tiling.shared_memory(dtype, rank, 1) + _RESERVED_SHARED_MEMORY
        if tiling.shared_memory(dtype, rank) <= gpu.shared_memory:
            resident = min(tiling.resident, (gpu.shared_memory + _RESERVED_SHARED_MEMORY) // least)
            found.append(tiling._replace(resident=resident))
    return found


def uses_mma(dtype: DType, gpu: Gpu) -> bool:
    return dtype.part_size == 8 or gpu.has_fast_f64


def decide_sparse(
    problem: SparseProblem, gpu: Gpu, kernels: Sequence[Tiling | None] | None = None, may_split: bool = True
) -> SparseChoice:
    """The best one or two of the kernels. Each sector goes to the one that takes it in less time."""
    rank, (l, m, n, k) = _rank_of(problem), (problem.sizes[group] for group in "lmnk")
    weights = l * m * (n * (k + 1.0))
    swapped = "b" in problem.tables and bool(weights[n > m].sum() > weights[m > n].sum())
    m, n = (n, m) if swapped else (m, n)
    if kernels is None:
        kernels = [None, *tilings(problem.dtype, rank, gpu)] if "b" in problem.tables else [None]
    works = [_tiled(each, problem.dtype, l, m, n) if each else _looped(problem, l * m * n, k, gpu) for each in kernels]
    costs = np.array([work.units * (work.fixed + work.per_term * k) for work in works])
    live = np.flatnonzero(weights)

    def parts_of(chosen: Sequence[int]) -> list[Part]:
        best = costs[[*chosen]][:, live].argmin(axis=0)
        shares = [(works[kernel], live[best == i]) for i, kernel in enumerate(chosen)]
        return [_part(work, sectors, k[sectors], gpu, may_split) for work, sectors in shares if len(sectors)]

    pair = min(combinations(range(len(works)), 2), key=lambda two: costs[[*two]].min(axis=0).sum(), default=(0,))
    candidates = map(parts_of, [*((kernel,) for kernel in range(len(works))), pair])
    parts = min(candidates, key=lambda parts: sum(part.seconds for part in parts))
    if any((part.units * part.splits).sum() > MAX_INDEX for part in parts):
        raise ValueError(f"On a GPU, a block-sparse contraction may have {MAX_INDEX} tiles.")
    return SparseChoice(problem, swapped, rank, uses_mma(problem.dtype, gpu), tuple(parts))


def sides_by_speed(problem: SparseProblem, role: str) -> list[str]:
    """The tensor's groups, first the one along which a warp's accesses to its largest block waste the least."""
    table = problem.tables[role]
    if not len(table.sizes):
        return [*GROUPS_OF[role]]
    block = table.sizes.argmax()

    def waste(group: str) -> float:
        stride, typical = abs(int(table.strides[group][block, 0])), problem.extents[group][:, 0].max(initial=1)
        size = problem.dtype.size
        if stride == 1:
            return max(SECTOR_BYTES / size / max(int(typical), 1), 1)
        return min(stride, LINE_BYTES // size) + stride / MAX_INDEX if stride else np.inf

    return sorted(GROUPS_OF[role], key=waste)


def _rank_of(problem: SparseProblem) -> int:
    """It also checks the limits of the kernels' 32-bit offsets."""
    for role, table in problem.tables.items():
        if (span := max(table.span, table.sizes.max(initial=0))) > MAX_INDEX:
            raise ValueError(f"On a GPU a block may span {MAX_INDEX} elements, but one of {role} spans {span}.")
    modes = max(extents.shape[1] for extents in problem.extents.values())
    if modes > SPARSE_RANKS[-1]:
        raise ValueError(f"On a GPU, each of M, N, K and L may have {SPARSE_RANKS[-1]} modes that do not fuse.")
    return next(rank for rank in SPARSE_RANKS if rank >= modes)


def _ceil_div(count: Ints, size: Ints | int) -> Ints:
    return -(-count // size)


def _round_up(count: Ints | int, size: Ints | int) -> Ints:
    return _ceil_div(np.asarray(count), size) * size


def _evenly(size: Ints, most: int, step: int) -> tuple[Ints, Ints]:
    """A length that is a multiple of `step`, and how many of them cover the size."""
    length = np.maximum(_round_up(_ceil_div(size, np.maximum(_ceil_div(size, most), 1)), step), step)
    return length, _ceil_div(size, length)


def _tiled(tiling: Tiling, dtype: DType, l: Ints, m: Ints, n: Ints) -> _Work:
    rows, down = _evenly(m, tiling.rows, 16 * tiling.warps_m)
    columns, across = _evenly(n, tiling.columns, 8 * tiling.warps_n)
    depth, lines = LINE_BYTES // dtype.size, tiling.rows + tiling.columns
    own_rows, own_columns = m / np.maximum(down, 1), n / np.maximum(across, 1)
    products = (own_rows + 8 * tiling.warps_m) * (own_columns + 4 * tiling.warps_n)
    products = np.minimum(products, rows * columns) * dtype.parts**2 / 115
    loads = (own_rows + own_columns) * dtype.size / 24
    per_term = (products**3 + loads**3 + (lines / 8) ** 3) ** (1 / 3)
    fixed = own_rows * own_columns * dtype.size / 30 + 4000 / tiling.resident
    latency = np.maximum(per_term * 1.3, 600 / depth)
    steps = np.full_like(m, 2 * depth)
    return _Work(
        tiling, (rows, columns), (down, across), l * down * across, fixed, per_term, latency, steps, tiling.resident
    )


def _looped(problem: SparseProblem, outputs: Ints, k: Ints, gpu: Gpu) -> _Work:
    """Lanes share an output if that joins their loads, or if there are too few outputs for all the lanes."""
    warps = gpu.multiprocessors * _LOOP_WARPS_AT_ONCE
    largest = max((role for role in "ab" if role in problem.tables), key=lambda role: problem.tables[role].sizes.sum())
    wanted = WARP if sides_by_speed(problem, largest)[0] == "k" else warps * WARP // max(int(outputs.sum()), 1)
    lanes = np.clip(np.minimum(np.maximum(wanted, WARP // np.maximum(outputs, 1)), k // 4), 1, WARP)
    lanes = 1 << np.log2(lanes).astype(np.int64)
    repeats = int(np.clip((outputs * lanes).sum() // (WARP * warps * 8), 1, 16))
    each = repeats * WARP // lanes
    units, turns = _ceil_div(outputs, each), np.minimum(repeats, _ceil_div(outputs * lanes, WARP))
    terms_in_piece = k / np.maximum(problem.sectors.terms.count, 1)
    per_term = turns * (12 / lanes + 30 / np.maximum(terms_in_piece, lanes))
    return _Work(
        None,
        (each, lanes),
        (units, units),
        units,
        30 + turns * 80.0,
        per_term,
        per_term * 20,
        16 * lanes,
        _LOOP_WARPS_AT_ONCE,
    )


def _part(work: _Work, sectors: Ints, k: Ints, gpu: Gpu, may_split: bool) -> Part:
    """K is split where a unit would otherwise outlast the rest, if that pays for the launch that adds the sums."""
    rates, units, step = gpu.rates, work.units[sectors], work.depth_step[sectors]
    fixed, per_term, latency = work.fixed[sectors], work.per_term[sectors], work.latency[sectors]

    def seconds(splits: Ints, depth: Ints) -> float:
        busy = (units * (fixed * splits + per_term * k)).sum() / gpu.multiprocessors
        longest = (fixed * work.at_once + latency * depth).max()
        adding = rates.extra_launch_seconds * 2 if splits.max() > 1 else 0
        return rates.extra_launch_seconds + rates.overlapped(busy, longest * 1.3) / rates.clock + adding

    def split_into(wanted: Ints) -> tuple[Ints, Ints]:
        depth = np.clip(_round_up(_ceil_div(k, np.maximum(wanted, 1)), step), step, 2**30)
        return np.maximum(_ceil_div(k, depth), 1), depth

    share = (units * (fixed + per_term * k)).sum() / (gpu.multiprocessors * work.at_once * _WAVES_OF_SPLITS)
    wanted = np.minimum(per_term * k / share, per_term * k / fixed).astype(np.int64)
    options = [split_into(np.ones_like(k)), split_into(wanted)][: 1 + may_split]
    time, (splits, depth) = min(((seconds(*option), option) for option in options), key=lambda each: each[0])
    order = np.argsort(-fixed - per_term * np.minimum(depth, k), kind="stable")  # the longest first
    sectors = sectors[order]
    tile, tiles = ((first[sectors], second[sectors]) for first, second in (work.tile, work.tiles))
    return Part(work.tiling, sectors, tile, tiles, units[order], splits[order], depth[order], time)
