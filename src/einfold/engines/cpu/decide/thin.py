"""The rule for thin products. They use each element of A so few times that packing it would take most of the time."""

from collections.abc import Sequence
from functools import partial

from einfold.core.problem import Modes, Problem, by_stride, size
from einfold.core.rounding import ceil_div, round_up
from einfold.engines.cpu.target import Target

from .design import CHAINS, THIN_SIDE, Arrangement, Blocks

# Of A. Up to the first it is in a cache, and may be read in any order and more than once. Up to the second, the
# processor's own prefetching keeps up with tiles, whose runs lie far apart.
_CACHED_BYTES, _MOST_BYTES_IN_TILES = 4 << 20, 32 << 20
_LEAST_ELEMENTS = 1024  # of A, in one product of a batch
_SMALL_RESULT = 4  # where A is this many times as large as D, it does not matter how D lies
_BLOCK_BYTES, _ACCUMULATOR_BYTES = 128 << 10, 32 << 10
_SHORT_RUN_BYTES, _LONG_RUN_BYTES = 512, 16 << 10  # of a column, in a block of axpys. A short one suits only a cache.
_DEPTH = 64  # the runs of A that a tile reads in turn


def thin_arrangement(problem: Problem, target: Target) -> Arrangement | None:
    """If the product is thin, and its larger operand lies in whole vectors of the accumulator's type.

    A sum over one mode is such a product, with a column of ones.
    """
    if not problem.k:
        return _outer_product(problem, target)
    if not problem.b and len(problem.k) > 1:
        return None
    swapped = bool(problem.b) and size(problem.m) < size(problem.n)
    side, lanes = problem.swapped() if swapped else problem, target.lanes(problem.accumulator)
    rows, columns, depth = size(side.m), size(side.n), size(side.k)
    is_cached = side.bytes_of("a") <= _CACHED_BYTES
    is_thin = columns <= (THIN_SIDE if is_cached else target.tile(problem.accumulator)[1])
    if not (is_thin and is_as_summed(side) and rows >= CHAINS and rows * depth >= _LEAST_ELEMENTS):
        return None
    m, k = by_stride(side.m, "a"), by_stride(side.k, "a")
    if not (m[0].d == 1 or depth >= _SMALL_RESULT * columns):
        return None
    ordered = side.with_groups(m, by_stride(side.n, "d"), k, side.l)
    # Each dot ends by adding up its lanes.
    if k[0].a == 1 and 2 * k[0].extent >= lanes * max(columns * side.accumulator.parts, 4):
        return Arrangement(ordered, target, "dots", swapped)
    has_runs = columns == m[0].a == 1 and m[0].extent >= CHAINS * lanes
    if has_runs and size(_inside_sum(ordered)) * min(depth, _DEPTH) >= _LEAST_ELEMENTS:
        return Arrangement(ordered, target, "axpys", swapped)
    if not side.b or m[0].a != 1 or m[0].extent < lanes or side.bytes_of("a") > _MOST_BYTES_IN_TILES:
        return None
    tiles = Arrangement(ordered, target, "thin tiles", swapped)
    # A run's last vector overlaps the one before it, so a second step would add twice to their common lanes.
    is_one_step = depth <= (tiles.max_depth if is_cached else min(tiles.max_depth, _DEPTH))
    return tiles if m[0].extent % lanes == 0 or is_one_step else None


def _outer_product(problem: Problem, target: Target) -> Arrangement | None:
    """Its time goes into writing D, which tiles would do in several short runs at once."""
    for side in (problem, problem.swapped()) if problem.m and problem.n else ():
        m = by_stride(side.m, "d")
        has_runs = m[0].a == m[0].d == 1 and m[0].extent >= CHAINS * target.lanes(side.accumulator)
        if has_runs and is_as_summed(side) and size(side.m + side.n) >= _LEAST_ELEMENTS:
            ordered = side.with_groups(m, by_stride(side.n, "d"), (), side.l)
            return Arrangement(ordered, target, "axpys", side is not problem)
    return None


def is_as_summed(problem: Problem) -> bool:
    """Whether packing would leave A's elements as they are. It turns any bool that is set into 1."""
    return problem.a.dtype == problem.accumulator and not problem.a.conjugate and problem.accumulator.kind != "bool"


def thin_blocks(arrangement: Arrangement, threads: int) -> Blocks:
    """All the columns, and as many rows as keep the block in the core's cache and give each thread a few tasks."""
    if arrangement.mainloop == "axpys":
        return _blocks_of_axpys(arrangement, threads)
    problem, extents, lanes = arrangement.problem, arrangement.extents, arrangement.lanes
    blocks = [extent if mode in arrangement.n else 1 for mode, extent in enumerate(extents)]
    fill, is_dots = partial(_fill, blocks, extents), arrangement.mainloop == "dots"
    if is_dots:
        fill(arrangement.k[:1], int(arrangement.max_depth), lanes)
    else:
        depth = int(arrangement.max_depth)
        fill(arrangement.k, depth if extents[0] % lanes else min(depth, _DEPTH), lanes)
    _, columns, depth, _ = arrangement.box(blocks)
    cached = min(_BLOCK_BYTES // depth, _ACCUMULATOR_BYTES // columns) // problem.accumulator.size
    shared = size(problem.m + problem.l) // (4 * threads - 3)
    least, multiple = (CHAINS, CHAINS) if is_dots else (CHAINS * lanes, lanes)
    fill(arrangement.m, max(min(cached, shared), least), multiple)
    return tuple(blocks)


def _blocks_of_axpys(arrangement: Arrangement, threads: int) -> Blocks:
    """Long runs matter more than many tasks, which a split of K can make up for."""
    problem, element_bytes = arrangement.problem, arrangement.problem.accumulator.size
    blocks, results = [1] * len(arrangement.modes), size(problem.kept)
    fill = partial(_fill, blocks, arrangement.extents)
    if problem.bytes_of("a") <= _CACHED_BYTES:
        least, slices = _SHORT_RUN_BYTES, 1
    else:
        least, slices = _LONG_RUN_BYTES // 2, ceil_div(size(problem.k), _DEPTH)
    run_bytes = min(max(ceil_div(results * slices * element_bytes, threads), least), _LONG_RUN_BYTES)
    fill(arrangement.m[: len(_inside_sum(problem))], run_bytes // element_bytes, arrangement.lanes)
    rows = arrangement.box(blocks)[0]
    fill(arrangement.k, _DEPTH, CHAINS)
    fill(arrangement.n, max(min(_BLOCK_BYTES // element_bytes, results // (4 * threads - 3)) // rows, 1), 1)
    return tuple(blocks)


def _inside_sum(problem: Problem) -> Modes:
    """The modes of M that lie inside all of K's in A. A block that had others would be read out of order."""
    return tuple([mode for mode in problem.m if all(abs(mode.a) < abs(each.a) for each in problem.k if each.a)])


def _fill(blocks: list[int], extents: Sequence[int], modes: range, room: int, multiple: int) -> None:
    """Cut these modes evenly, the first in multiples, into blocks of about `room` elements."""
    for mode in modes:
        even = ceil_div(extents[mode], ceil_div(extents[mode], room))
        blocks[mode] = min(round_up(even, multiple), extents[mode]) if mode == modes[0] else even
        room = max(room // extents[mode], 1)
