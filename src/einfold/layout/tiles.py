"""Divides, which cut a layout into tiles, and products, which repeat a tile."""

from itertools import zip_longest

from .algebra import Tiler, by_mode, complement, compose, gaps, right_inverse
from .strided import Layout
from .swizzle import plain, under_any_swizzle

_UNIT = Layout(1, 0)


def _divide(layout: Layout, tile: Layout) -> Layout:
    tiles = Layout.of([tile, complement(tile, layout.size)])
    if right_inverse(tiles).size < tiles.cosize:
        raise ValueError(f"{layout} cannot be divided by {tile}: copies of that tile leave gaps between them.")
    return compose(layout, tiles)


def _repeat(tile: Layout, pattern: Layout) -> Layout:
    return Layout.of([tile, compose(gaps(tile), pattern)])


def _zipped(paired: Layout, tiler: Tiler) -> Layout:
    """From a pair in each mode that the tiler names, to the first halves and then all the rest."""
    if tiler is None:
        return Layout.of([_UNIT, paired])
    if not isinstance(tiler, tuple | list):
        return paired
    pairs = list(map(_zipped, paired, tiler))
    return Layout.of(
        [Layout.of(pair[0] for pair in pairs), Layout.of([*(pair[1] for pair in pairs), *paired[len(tiler) :]])]
    )


@under_any_swizzle
def logical_divide(layout: Layout, tiler: Tiler) -> Layout:
    """(tile, rest): a place in a tile, and which tile. By mode it is ((TileM,RestM),(TileN,RestN),...).

    The last tile overhangs if the tile's size does not divide the layout's.
    """
    return by_mode(_divide, layout, tiler)


@under_any_swizzle
def zipped_divide(layout: Layout, tiler: Tiler) -> Layout:
    """((TileM,TileN),(RestM,RestN,...))"""
    return _zipped(logical_divide(layout, tiler), tiler)


@under_any_swizzle
def tiled_divide(layout: Layout, tiler: Tiler) -> Layout:
    """((TileM,TileN),RestM,RestN,...)"""
    tile, rest = zipped_divide(layout, tiler)
    return Layout.of([tile, *rest])


@under_any_swizzle
def flat_divide(layout: Layout, tiler: Tiler) -> Layout:
    """(TileM,TileN,RestM,RestN,...)"""
    tile, rest = zipped_divide(layout, tiler)
    return Layout.of([*tile, *rest])


@under_any_swizzle
def logical_product(tile: Layout, tiler: Tiler) -> Layout:
    """(tile, copies): the tile, repeated in the tiler's pattern. By mode it is ((M,CopiesM),(N,CopiesN),...)."""
    return by_mode(_repeat, tile, tiler)


@under_any_swizzle
def zipped_product(tile: Layout, tiler: Tiler) -> Layout:
    """((M,N),(CopiesM,CopiesN,...))"""
    return _zipped(logical_product(tile, tiler), tiler)


@under_any_swizzle
def tiled_product(tile: Layout, tiler: Tiler) -> Layout:
    """((M,N),CopiesM,CopiesN,...)"""
    same, copies = zipped_product(tile, tiler)
    return Layout.of([same, *copies])


@under_any_swizzle
def flat_product(tile: Layout, tiler: Tiler) -> Layout:
    """(M,N,CopiesM,CopiesN,...)"""
    same, copies = zipped_product(tile, tiler)
    return Layout.of([*same, *copies])


def _modes_with_copies(tile: Layout, pattern: Layout) -> list[tuple[Layout, Layout]]:
    copies = compose(gaps(tile), Layout.of(plain(pattern)))
    return list(zip_longest(tile, copies, fillvalue=_UNIT))


@under_any_swizzle
def blocked_product(tile: Layout, pattern: Layout) -> Layout:
    """((M,CopiesM),(N,CopiesN),...): whole tiles side by side, which follow each other in the pattern's order."""
    return Layout.of(Layout.of([mode, copies]) for mode, copies in _modes_with_copies(tile, pattern))


@under_any_swizzle
def raked_product(tile: Layout, pattern: Layout) -> Layout:
    """((CopiesM,M),(CopiesN,N),...): the same tiles, with their elements interleaved."""
    return Layout.of(Layout.of([copies, mode]) for mode, copies in _modes_with_copies(tile, pattern))
