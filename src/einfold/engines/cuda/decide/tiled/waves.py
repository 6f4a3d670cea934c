"""Whether another stock tile would fill the waves better than the one that was chosen for a problem's class.

A class is decided for one set of extents. Others can leave much of a wave idle, or just spill into one more.
"""

from functools import lru_cache

from einfold.core.problem import size

from . import cost
from .design import Design
from .mainloops import Family, Tile
from .stock import stock_of

_FULL_ENOUGH = 0.85  # of the multiprocessors' time, in products that are not padding
_LEAST_GAIN_SECONDS, _LEAST_GAIN = 2e-6, 0.1


def fuller_tile(design: Design) -> tuple[Tile, bool] | None:
    """With whether the operands are then swapped. It is a rough guess, since every new set of extents asks."""
    problem, family, split, at_once = design.problem, design.family, design.split, design.gpu.multiprocessors
    if not design.is_stock or family.splits_operands:
        return None
    m, n, k, l, rates = size(problem.m), size(problem.n), size(problem.k), design.l.tiles, family.rates
    slices = 1 if split.is_stream_k else split.slices
    waves = -(-split.tiles * slices // split.clusters_at_once)
    if m * n * l > _FULL_ENOUGH * waves * at_once * design.m.size * design.n.size:
        return None
    per_term, per_tile = _cycles(family, (design.m.size, design.n.size, design.k.size))
    own = waves * (k / slices * per_term + per_tile) + (slices > 1) * split.seconds(rates, at_once) * rates.clock
    least, found = own - max(_LEAST_GAIN * own, _LEAST_GAIN_SECONDS * rates.clock), None
    if least < problem.bytes / rates.bandwidth * rates.clock:
        return None
    for tile, per_term, per_tile in _choices(family):
        for rows, columns, swapped in (m, n, design.swapped), (n, m, not design.swapped):
            tiles = -(-rows // tile[0]) * -(-columns // tile[1]) * l
            if (cycles := -(-tiles // at_once) * (k * per_term + per_tile)) < least:
                least, found = cycles, (tile, swapped)
    return found


@lru_cache(maxsize=256)
def _choices(family: Family) -> list[tuple[Tile, float, float]]:
    common, _, rare = stock_of(family)
    return [(tile, *_cycles(family, tile)) for tile in common + rare]


@lru_cache(maxsize=1024)
def _cycles(family: Family, tile: Tile) -> tuple[float, float]:
    """For each term, and for each tile."""
    (rows, columns, depth), rates = tile, family.rates
    staging = rows * columns * family.a.size * rates.per_staged_byte
    return cost.least_cycles(family, tile)[0] / depth, rates.per_tile + staging
