"""Gives each sector of a block-sparse problem a kernel, its tiles and its split of K."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from einfold.core.array_types import Ints
from einfold.core.sparse.index_arrays import codes, ranks
from einfold.core.sparse.problem import GROUPS_OF, SparseProblem
from einfold.engines.cuda.gpu import LINE_BYTES, SECTOR_BYTES, Gpu
from einfold.engines.cuda.limits import MAX_INDEX, SPARSE_RANKS

from .sparse_costs import Shapes, Split, Work, best_split, looped, tiled
from .sparse_tilings import Tiling, tilings, uses_mma


class Part(NamedTuple):
    """The sectors of one kernel, in the order in which they start. Each array has a row for each."""

    tiling: Tiling | None  # None is the loop kernel
    slots: int  # the units of work that run at once
    sectors: Ints
    tile: Ints  # rows and columns; in the loop kernel, a unit's outputs and an output's lanes
    tiles: Ints  # down and across
    units: Ints  # before the split
    splits: Ints
    split_depth: Ints


class SparseChoice(NamedTuple):
    problem: SparseProblem
    swapped: bool  # whether the kernels' rows are N, and their A is B
    rank: int
    uses_mma: bool
    parts: tuple[Part, ...]


def decide_sparse(
    problem: SparseProblem, gpu: Gpu, kernels: Sequence[Tiling | None] | None = None, may_split: bool = True
) -> SparseChoice:
    """The best one or two of the kernels. With two, each sector goes to the one that takes it in less time."""
    rank, dtype, (l, m, n, k) = _rank_of(problem), problem.dtype, (problem.sizes[group] for group in "lmnk")
    weights = l * m * (n * (k + 1.0))
    swapped = "b" in problem.tables and bool(weights[n > m].sum() > weights[m > n].sum())
    live = np.flatnonzero(weights)
    sizes = np.stack([l, *((n, m) if swapped else (m, n)), k, problem.sectors.terms.count], axis=1)[live]
    shape_of, first = ranks(codes(sizes))  # a million sectors have few shapes
    shapes = Shapes._make([*sizes[first].T, np.bincount(shape_of)])

    operands = [role for role in "ab" if role in problem.tables]
    largest = max(operands, key=lambda role: problem.tables[role].sizes.sum())
    reads_along_k = sides_by_speed(problem, largest)[0] == "k"
    if kernels is None:
        kernels = [None, *tilings(dtype, rank, gpu)] if "b" in operands else [None]
    works = [tiled(each, shapes, dtype) if each else looped(shapes, reads_along_k, gpu) for each in kernels]
    costs = np.array([work.cycles(shapes.k) * work.units * shapes.sectors for work in works])

    def shared_out(chosen: Sequence[int]) -> list[tuple[Work, Split]]:
        best = costs[[*chosen]].argmin(axis=0)
        shares = [(works[kernel], np.flatnonzero(best == i)) for i, kernel in enumerate(chosen)]
        return [(work, best_split(work, shapes, own, dtype, gpu, may_split)) for work, own in shares if len(own)]

    totals = costs.sum(axis=1)
    hopeful: list[Sequence[int]] = [(kernel,) for kernel in np.flatnonzero(totals <= 3 * totals.min()).tolist()]
    pairs = {two: costs[[*two]].min(axis=0).sum() for two in combinations(range(len(works)), 2)}
    if pairs and pairs[pair := min(pairs, key=pairs.__getitem__)] < 0.97 * totals.min():
        hopeful.append(pair)
    best = min(map(shared_out, hopeful), key=lambda shares: sum(split.seconds for _, split in shares))
    parts = tuple(_part(work, split, live, shape_of, gpu) for work, split in best)
    if any((part.units * part.splits).sum() > MAX_INDEX for part in parts):
        raise ValueError(f"On a GPU, a block-sparse contraction may have {MAX_INDEX} tiles.")
    return SparseChoice(problem, swapped, rank, uses_mma(dtype, gpu), parts)


def _part(work: Work, split: Split, sectors: Ints, shape_of: Ints, gpu: Gpu) -> Part:
    turns = np.full(len(work.units), -1)
    turns[split.order] = np.arange(len(split.order))
    turn = turns[shape_of]
    own = np.argsort(turn, kind="stable")[np.count_nonzero(turn < 0) :]
    turn, shape, slots = turn[own], shape_of[own], gpu.multiprocessors * work.at_once
    tiles = work.tile[shape], work.tiles[shape], work.units[shape]
    return Part(work.tiling, slots, sectors[own], *tiles, split.splits[turn], split.depth[turn])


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
