"""The cost model of the block-sparse kernels, for all the sectors at once.

Times are in cycles of one multiprocessor. The constants were read off the times of forced kernels on a Hopper GPU.
"""

from typing import NamedTuple

import numpy as np

from einfold.core.array_types import Floats, Ints
from einfold.core.dtypes import DType
from einfold.core.rounding import ceil_div, round_up
from einfold.engines.cuda.gpu import WARP, Gpu

from .sparse_tilings import Tiling, stage_depth

LOOP_WARPS = 4  # in a block of sparse_loop.cuh
_LOOP_WARPS_AT_ONCE = 16
_MULTIPLY_ADDS = 128  # in a cycle
_STAGE_LATENCY = 3000  # with two stages
_PARTIAL_BYTES = 8  # in a cycle
_DEEPEST = 2**30  # of a range of K


class Shapes(NamedTuple):
    """The sectors' distinct shapes."""

    l: Ints
    m: Ints
    n: Ints
    k: Ints
    pieces: Ints  # of K
    sectors: Ints


class Work(NamedTuple):
    """What a kernel would make of each shape, before any split. A unit of work is a thread block's or a warp's."""

    tiling: Tiling | None
    at_once: int  # units on a multiprocessor
    tile: Ints
    tiles: Ints
    units: Ints
    step: Ints  # terms
    fixed: Floats  # a unit's share of its multiprocessor's time is this, and `per_step` for each step
    per_step: Floats
    latency: Floats  # of a step, if the unit has the multiprocessor to itself

    def cycles(self, depth: Ints) -> Floats:
        return self.fixed + self.per_step * ceil_div(depth, self.step)


class Split(NamedTuple):
    order: Ints  # the shapes that a kernel takes, the longest units first
    splits: Ints
    depth: Ints
    seconds: float


def tiled(tiling: Tiling, shapes: Shapes, dtype: DType) -> Work:
    """Columns are shared out evenly, since a narrow tile has fewer products. A short one has as many."""
    step, lines = stage_depth(dtype), tiling.rows + tiling.columns
    down = ceil_div(shapes.m, tiling.rows)
    columns = round_up(ceil_div(shapes.n, ceil_div(shapes.n, tiling.columns)), 8)
    across = ceil_div(shapes.n, columns)
    products = tiling.rows * round_up(columns, 16) * step * dtype.parts**2 / _MULTIPLY_ADDS
    result_bytes = shapes.m / down * shapes.n / across * dtype.size
    if tiling.has_producers:
        new_pieces = (shapes.pieces - 1) * step / np.maximum(shapes.k, step)
        per_step = latency = np.maximum(1.1 * products, 7.5 * lines + 4000 * new_pieces)
        fixed = 12000 + result_bytes / 16
    else:
        per_step, fixed = products + 5.3 * lines, 500 + result_bytes / 20
        latency = np.maximum(per_step, _STAGE_LATENCY)
    tile, tiles = np.stack([np.full_like(down, tiling.rows), columns], axis=1), np.stack([down, across], axis=1)
    units, steps = shapes.l * down * across, np.full_like(down, step)
    return Work(tiling, tiling.resident, tile, tiles, units, steps, fixed, per_step, latency)


def looped(shapes: Shapes, reads_along_k: bool, gpu: Gpu) -> Work:
    """Lanes share an output if that joins their loads, or if there are too few outputs for all the lanes."""
    outputs, all_lanes = shapes.l * shapes.m * shapes.n, gpu.multiprocessors * _LOOP_WARPS_AT_ONCE * WARP
    wanted = WARP if reads_along_k else all_lanes // max(int(outputs @ shapes.sectors), 1)
    lanes = np.clip(np.minimum(np.maximum(wanted, WARP // outputs), shapes.k // 4), 1, WARP)
    lanes = 1 << np.log2(lanes).astype(np.int64)
    repeats = int(np.clip(outputs * lanes @ shapes.sectors // (2 * all_lanes), 1, 32))
    each = repeats * WARP // lanes
    units, turns = ceil_div(outputs, each), np.minimum(repeats, ceil_div(outputs * lanes, WARP))
    step, is_map = 4 * lanes, shapes.k == 1
    new_pieces = np.minimum(shapes.pieces * step / np.maximum(shapes.k, 1), 4)
    per_step = turns * np.where(is_map, 30, 60 + 80 * new_pieces)
    fixed = 150 + turns * np.where(is_map, 0, 200.0)
    tile, tiles = np.stack([each, lanes], axis=1), np.stack([units, units], axis=1)
    return Work(None, _LOOP_WARPS_AT_ONCE, tile, tiles, units, step, fixed, per_step, per_step * 12)


def best_split(work: Work, shapes: Shapes, own: Ints, dtype: DType, gpu: Gpu, may_split: bool) -> Split:
    """K is split where a unit would otherwise outlast the rest, if that pays for the launch that adds the sums."""
    rates, multiprocessors = gpu.rates, gpu.multiprocessors
    own = own[np.argsort(-work.cycles(shapes.k)[own], kind="stable")]
    fixed, per_step, latency, step = work.fixed[own], work.per_step[own], work.latency[own], work.step[own]
    steps, units = ceil_div(shapes.k[own], step), (work.units * shapes.sectors)[own]
    result_bytes = (shapes.l * shapes.m * shapes.n * shapes.sectors)[own] * dtype.size

    def split_into(wanted: Ints | int) -> Split:
        each = np.minimum(np.maximum(ceil_div(steps, wanted), 1), _DEEPEST // step)
        splits = np.maximum(ceil_div(steps, each), 1)
        busy = units * (fixed * splits + per_step * steps) / multiprocessors
        total, later = busy.sum(), busy.sum() - busy.cumsum()
        tail = ((fixed + per_step * each) * work.at_once / 2 - later).max()
        cycles = max(total + tail, (fixed * work.at_once + latency * each).max())
        if splits.max() > 1:
            adding = result_bytes @ (splits * (splits > 1)) / (_PARTIAL_BYTES * multiprocessors)
            cycles += rates.extra_launch_seconds * rates.clock + adding + (fixed * work.at_once).min()
        return Split(own, splits, each * step, rates.extra_launch_seconds + cycles / rates.clock)

    # As in guided self-scheduling, a unit takes at most a share of the work that each slot has left.
    left = (units * (fixed + per_step * steps))[::-1].cumsum()[::-1] / (multiprocessors * work.at_once)
    least, splits = np.maximum(left[0] / 32, 2 * fixed), [split_into(1)]
    for share in (1, 0.5, 0.25) if may_split else ():
        if (wanted := np.rint(per_step * steps / np.maximum(left * share, least))).max() > 1:
            splits.append(split_into(np.maximum(wanted, 1).astype(np.int64)))
    return min(splits, key=lambda split: split.seconds)
