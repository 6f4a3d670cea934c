"""Finds a fast Design: by a rule where little time is at stake, and by a search where more is."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from math import inf, log, prod
from operator import attrgetter, itemgetter

from einfold.core.problem import Modes, Problem, by_stride, size
from einfold.core.rounding import ceil_div, round_up
from einfold.engines.cpu.target import LINE_BYTES, Target

from .cost_model import Estimate, Model
from .design import SCRATCH_BYTES, Arrangement, Box, Design, Mainloop, largest, scratch_bytes
from .thin import thin_arrangement, thin_blocks

SEARCH_CYCLES = 16_000_000  # on all threads together. Less would not repay a search, which takes a few milliseconds.
_HOPELESS = 2.5  # an arrangement whose guess is this many times the best guess is not searched
_LONG_STRIDE = 4  # by which a block grows while it is far too small
_AMPLE_REUSE = 16  # with this many rows and columns, tiles must win
_LEAST_SIDE = 32  # of a block of D, past which it is better to share out K
_cycles = attrgetter("cycles")


def best_design(problem: Problem, target: Target, threads: int, workspace_limit: int) -> Design:
    """Partial sums take at most `workspace_limit` bytes."""
    if thin := thin_arrangement(problem, target):
        model = Model(thin, threads, workspace_limit)
        return model.design(model.estimate(thin_blocks(thin, threads)))
    models = [Model(arrangement, threads, workspace_limit) for arrangement in arrangements(problem, target)]
    estimates = {model: _halved(model) for model in models}
    if (guessed_cycles := min(estimates.values()).cycles) * threads >= SEARCH_CYCLES:
        hopeful = (model for model in models if estimates[model].cycles <= _HOPELESS * guessed_cycles)
        estimates = {model: _grown(model, guessed_cycles) for model in hopeful}
    best = min(estimates, key=lambda model: estimates[model].cycles)
    return best.design(estimates[best])


def arrangements(problem: Problem, target: Target) -> Iterator[Arrangement]:
    """Each mainloop worth trying, with the modes in an order that makes its vectors contiguous in some tensor."""
    reuse = min(size(problem.m), size(problem.n)) if problem.b and size(problem.k) else 0
    for side in (problem, problem.swapped()) if reuse else ():
        if 2 * _AMPLE_REUSE * size(side.m) > size(side.n) or _stores_whole_tiles(side, target):
            n, k = by_stride(side.n, largest(side, "d", "b")), by_stride(side.k, largest(side, "a", "b"))
            for m in dict.fromkeys([by_stride(side.m, "d"), by_stride(side.m, "a")]):
                yield Arrangement(side.with_groups(m, n, k, side.l), target, "tiles", side is not problem)
    if reuse < _AMPLE_REUSE or problem.l:
        larger = largest(problem, "a", "b")
        k, as_in_d = by_stride(problem.k, larger), by_stride(problem.kept, "d")
        nests: list[tuple[Mainloop, Modes]] = [("rows", as_in_d), ("rows", by_stride(problem.kept, larger))]
        for mainloop, m in dict.fromkeys([*nests, ("terms", as_in_d)] if size(k) > 1 else nests):
            yield Arrangement(problem.with_groups(m, (), k, ()), target, mainloop)


def _stores_whole_tiles(problem: Problem, target: Target) -> bool:
    """Then even a short M may be the better side for the vectors, since the other would have to transpose all of D."""
    tile_rows = target.tile(problem.accumulator)[0] * target.lanes(problem.accumulator)
    return any(mode.d == 1 and mode.extent >= tile_rows for mode in problem.m)


def _halved(model: Model) -> Estimate:
    """Halve the longest side of the problem, where it reaches furthest in memory, until it suits caches and threads."""
    arrangement, problem = model.arrangement, model.arrangement.problem
    groups, multiples = (arrangement.m, arrangement.n, arrangement.k, arrangement.l), arrangement.multiples
    nearest = [min(filter(None, map(abs, (mode.a, mode.b, mode.d))), default=inf) for mode in arrangement.modes]
    blocks = [extent or 1 for extent in arrangement.extents]
    for mode in arrangement.l:
        blocks[mode] = min(blocks[mode], multiples[mode]) if nearest[mode] == 1 else 1
    cache_bytes = arrangement.target.cache_bytes // (4 if arrangement.is_nest else 2)
    cache_elements = cache_bytes // problem.accumulator.size
    line = LINE_BYTES // problem.d.dtype.size if largest(problem, "d", "a", "b") == "d" else 0

    def reach(mode: int) -> float:
        """If D is the largest tensor, its cache lines are the last to be cut. Each part would fetch the whole line."""
        if blocks[mode] == 1:
            return 0
        return 1 if blocks[mode] <= line and arrangement.modes[mode].d == 1 else blocks[mode] * nearest[mode]

    def fits(box: Box) -> bool:
        rows, columns, depth, batch = box
        if rows * (depth // arrangement.terms_per_lane + 2 * columns) * batch > cache_elements:  # A, and D twice
            return False
        return scratch_bytes(arrangement.panels(box)) <= cache_bytes

    while (longest := max(box := arrangement.box(blocks))) > 1:
        is_too_deep = box[2] > arrangement.max_depth
        if not is_too_deep and fits(box):
            if prod(arrangement.counts(blocks)) > 4 * (model.threads - 1):
                break
            if arrangement.has_tiles and max(box[:2]) > _LEAST_SIDE:  # a shorter K would make no more tasks
                longest = max(box[:2])
        group = arrangement.k if is_too_deep else groups[box.index(longest)]
        mode = max(group, key=reach)
        half = ceil_div(blocks[mode], 2)
        blocks[mode] = round_up(half, multiples[mode]) if half > 16 else half
    return model.estimate(tuple(blocks))


def _grown(model: Model, guessed_cycles: float) -> Estimate:
    """Enlarge the block along the mode that gains most for the growth, until it is full. Return the best on the way."""
    arrangement = model.arrangement
    extents, groups = arrangement.extents, (arrangement.m, arrangement.n, arrangement.k, arrangement.l)
    # Only a mode that lengthens some tensor's runs may grow, so that few are ever cut short.
    varying = [
        arrangement.varying_modes(role) if role in arrangement.strides else range(len(extents))
        for role in ("a", "b", "d")
    ]
    orders = [[mode for mode in modes if mode in group] for modes in varying for group in groups] + [[*arrangement.k]]

    def grow(last: Estimate, mode: int) -> tuple[float, Estimate]:
        """The slope of the cycles against the block, on logarithmic scales, and the new estimate."""
        before = last.blocks[mode]
        least = before * _LONG_STRIDE if last.cycles > 2 * guessed_cycles else before + 1
        sizes = _block_sizes(extents[mode], arrangement.multiples[mode], model.threads)
        after = sizes[min(bisect_left(sizes, least), len(sizes) - 1)]
        trial = (*last.blocks[:mode], after, *last.blocks[mode + 1 :])
        if mode in arrangement.k and arrangement.box(trial)[2] > arrangement.max_depth:
            return inf, last
        estimate = model.estimate(trial)
        fits = estimate.scratch_bytes <= SCRATCH_BYTES
        return log(estimate.cycles / last.cycles) / log(after / before) if fits else inf, estimate

    best = last = model.estimate((1,) * len(extents))
    while last.cycles < 1.3 * best.cycles:
        for order in orders:
            while order and last.blocks[order[0]] >= extents[order[0]]:
                del order[0]
        orders = [*filter(None, orders)]
        open_modes = dict.fromkeys([order[0] for order in orders])
        slope, last = min([grow(last, mode) for mode in open_modes], key=itemgetter(0), default=(inf, last))
        if slope == inf:
            break
        best = min(best, last, key=_cycles)
    return best


@lru_cache(1024)
def _block_sizes(extent: int, multiple: int, threads: int) -> list[int]:
    """The blocks to try along a mode: small powers of two, then those that cut it into a handy number of parts."""
    odd = threads // (threads & -threads)
    counts = {factor << power for factor in (1, 3, odd) for power in range(extent.bit_length())}
    parts = (round_up(ceil_div(extent, count), multiple) for count in counts)
    blocks = {2, 4, 8, 16, *(part for part in parts if part > 16)}
    return [*sorted(block for block in blocks if block < extent), extent]
