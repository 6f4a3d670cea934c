"""The stock tiles. Each has one kernel for all layouts, so a few compiles serve a whole program.

The lists are the few tiles that together lose the least by the cost model, over contractions of many kinds and sizes.
"""

from functools import lru_cache
from typing import NamedTuple

from einfold.core.dtypes import float64

from .mainloops import LARGEST_HALF_SHAPE, Family, Tile


class Penalty(NamedTuple):
    """What a tile must save to be worth its compile."""

    seconds: float
    share: float  # of the problem's time, on top of those


NO_PENALTY, RARE_PENALTY, OTHER_PENALTY = Penalty(0, 0), Penalty(1e-6, 0.01), Penalty(35e-6, 0.07)


class Stock(NamedTuple):
    common: tuple[Tile, ...]  # nearly every program that has many shapes uses these. The largest comes first.
    thin: tuple[Tile, ...] = ()  # for problems with a short M, N or K
    rare: tuple[Tile, ...] = ()  # for long extents that the common ones would pad


# Its depths are for 16-bit types. Other types keep their bytes.
_WGMMA = Stock(
    ((128, 256, 64), (128, 192, 64), (128, 128, 64), (256, 64, 64), (128, 64, 64), (128, 8, 64)),
    (
        (512, 32, 32),
        (512, 24, 32),
        (256, 128, 32),
        (256, 96, 32),
        (256, 32, 64),
        (128, 192, 32),
        (128, 16, 128),
        (256, 8, 128),
    ),
)
# These two have no stock kernels, but keeping to a few tiles still saves compiles.
_WIDENING = Stock(((128, 256, 64), (128, 192, 64), (128, 128, 128), (128, 64, 128), (128, 32, 128), (128, 16, 128)))
_SCALED = Stock(((256, 128, 128), *((128, columns, 128) for columns in (192, 128, 64, 32, 16))))
# Its depths are for float64, and narrower types keep their bytes. Deeper large tiles would leave L1 too little.
_REAL = Stock(
    ((128, 128, 16), (128, 96, 16), (256, 32, 16), (64, 32, 32)),
    ((128, 64, 16), (256, 24, 16), (128, 24, 16), (64, 16, 32)),
    ((192, 80, 16), (128, 112, 16), (96, 96, 16), (256, 48, 16), (128, 64, 16), (64, 64, 64)),
)
_COMPLEX = Stock(((128, 64, 16), (64, 96, 16), (64, 32, 32), (64, 16, 16)), ((128, 32, 16), (128, 24, 16)))
_FOR_FEW_REGISTERS = (128, 64), (64, 64)  # in place of a largest tile that the family lacks


@lru_cache(maxsize=256)
def stock_of(family: Family) -> Stock:
    if family.splits_operands:
        return Stock(((*family.shapes[0], family.depths[0]),))
    listed = _WGMMA if family.has_tma else _COMPLEX if family.accumulator.kind == "complex" else _REAL
    scale = 2 / family.a.size if family.has_tma else max(8 // max(family.a.size, family.b.size), 1)
    scale = 1 if family.name == "fma" else scale  # whose unrolled stage is long already
    if family.is_scaled or family.widens:
        listed, scale = _SCALED if family.is_scaled else _WIDENING, 1

    def own(tiles: tuple[Tile, ...]) -> tuple[Tile, ...]:
        """With the nearest depth that the family has."""
        return tuple(
            (rows, columns, min(family.depths, key=lambda each: abs(each - depth * scale)))
            for rows, columns, depth in tiles
            if (rows, columns) in family.shapes
        )

    common = own(listed.common)
    if not family.has_tma and listed.common[0][:2] not in family.shapes:
        common = (*own(tuple((*shape, 16) for shape in _FOR_FEW_REGISTERS))[:1], *common)
    if not family.has_tma:
        common = (*own(((*LARGEST_HALF_SHAPE, 16),)), *common)
    # Chemistry's extents are seldom round. In other types long products are wgmma's.
    rare = own(listed.rare) if family.a.dtype == family.b.dtype == float64 else ()
    return Stock(common, tuple(tile for tile in own(listed.thin) if tile not in rare), rare)
