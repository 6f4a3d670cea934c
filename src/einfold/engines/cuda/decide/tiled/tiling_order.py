"""The tilings of a group of modes that are worth weighing, in order of promise.

The order takes one group at a time and knows little, so the cost model still has the last word.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from math import log2
from typing import NamedTuple

from einfold.core.problem import Mode, Modes, Role, by_stride, size
from einfold.engines.cuda.gpu import LINE_BYTES, PAGE_BYTES, SECTOR_BYTES

from .tiling import Tiling, contiguous_prefix, without
from .tma import suits_tma

_MOST_PADDING = 1.6
_FIRST_TILES = 2, 4, 8, 16, 32, 64, 128
_LONG_RUN = 2 * LINE_BYTES
# A run of memory costs as much as if it were so many bytes longer. It is worse if the rest of it comes tiles later.
_LOAD_OVERHEAD, _STORE_OVERHEAD, _LATE_OVERHEAD, _PART_SECTOR_OVERHEAD = 10, 20, 100, 250
_GATHER_PENALTY = 0.3  # in place of TMA
_NO_VECTORS_PENALTY = 8  # for elements of one byte


class Access(NamedTuple):
    """What a tensor wants of its tiles."""

    role: Role
    element_size: int
    weight: float  # about its share of the time
    by_tma: bool = False  # whether TMA could load it, given a tiling that suits
    may_reorder: bool = False  # whether its vectors may run along any axis, or only along the first


def tilings(modes: Modes, positions: int, accesses: Sequence[Access], *, every: bool = False) -> list[Tiling]:
    """The ways to fill a tile with modes that two tensors share. Only the likely ones, unless `every` is set."""
    if len(modes) < 2:
        return [Tiling.of(positions, (modes, positions))]
    orders = [by_stride(modes, access.role) for access in accesses]
    flat = [Tiling.of(positions, (order, positions)) for order in dict.fromkeys(orders)]
    wishes = [(access, abs(order[0].stride(access.role))) for access, order in zip(accesses, orders, strict=True)]

    def penalty(tiling: Tiling) -> float:
        return tiling.size / tiling.used + sum([_misfit(tiling, *wish) for wish in wishes])

    penalties = {tiling: penalty(tiling) for tiling in flat}
    if every or all(any(_could_be_better(tiling, *wish) for wish in wishes) for tiling in flat):
        most_tiles = _MOST_PADDING * flat[0].tiles
        for axes in dict.fromkeys(_boxes(orders, positions, accesses, every)):
            if len((tiling := Tiling.of(positions, *axes)).axes) > 1 and tiling.tiles <= most_tiles:
                penalties[tiling] = penalty(tiling)
    ranked = sorted(penalties, key=penalties.__getitem__)
    if every:
        return ranked
    alike: dict[Hashable, Tiling] = {}  # those with the same tile, that differ in the order of the tiles
    for tiling in ranked:
        alike.setdefault(tuple([(modes[0], tile) for modes, tile in tiling.cut_axes]), tiling)
    return [*alike.values()]


def given_tilings(modes: Modes, sizes: Mapping[Mode, int], positions: int, accesses: Sequence[Access]) -> list[Tiling]:
    """With so much of each mode in a tile, in the order of each tensor."""
    cut = {mode: tile for mode, tile in sizes.items() if tile > 1}
    return [
        Tiling.of(positions, *(((mode,), cut[mode]) for mode in order if mode in cut), (without(order, (*cut,)), 1))
        for order in (by_stride(modes, access.role) for access in accesses)
    ]


def _run(tiling: Tiling, access: Access, least_stride: int) -> tuple[float, float]:
    """The contiguous bytes of a tile, and from 0 to 1, how late the tile comes that carries them on.

    It supposes that the tile holds all of the tensor's modes that lie inside this group's.
    """
    coverage, stride, run, lag = tiling.coverage(access.role, tiling.size), least_stride, 0.0, 1
    while along := coverage.get(stride):
        if along.covered < along.extent:
            run = run or stride * along.covered
            lag = max(lag, along.lag) if stride * access.element_size <= PAGE_BYTES else lag
        stride *= along.extent
    return (run or stride) * access.element_size, min(log2(lag) / 5, 1) ** 3


def short_store_run(modes: Modes, element_size: int) -> int:
    """The length of D's runs along these modes, if they are short and end inside a sector, or else 1.

    A tile should hold whole ones, since those are stored together with the next lines'.
    """
    run = size(contiguous_prefix(modes, "d")) if modes and modes[0].d == 1 else 1
    return run if run * element_size < LINE_BYTES and run * element_size % SECTOR_BYTES else 1


def _lacks_tma(tiling: Tiling, access: Access) -> bool:
    return access.by_tma and not suits_tma(tiling, access.role, access.element_size)


def _misfit(tiling: Tiling, access: Access, least_stride: int) -> float:
    if not (access.weight and least_stride):
        return 0
    (run_bytes, lateness), is_store = _run(tiling, access, least_stride), access.role == "d"
    overhead = (_STORE_OVERHEAD if is_store else _LOAD_OVERHEAD) + lateness * _LATE_OVERHEAD
    modes, tile = (tiling.in_order_of(access.role) if access.may_reorder else tiling).axes[0]
    if is_store:
        short_run = short_store_run(modes, access.element_size)
        overhead += _PART_SECTOR_OVERHEAD * bool(tile % short_run if short_run > 1 else run_bytes < SECTOR_BYTES)
    starts_elsewhere = least_stride == 1 and modes[0].stride(access.role) != 1
    narrow = _NO_VECTORS_PENALTY / access.element_size * starts_elsewhere
    return access.weight * (overhead / run_bytes + narrow) + _GATHER_PENALTY * _lacks_tma(tiling, access)


def _could_be_better(tiling: Tiling, access: Access, least_stride: int) -> bool:
    if not (access.weight and least_stride):
        return False
    wanted = min(_LONG_RUN, tiling.size * access.element_size)
    return _run(tiling, access, least_stride)[0] < wanted or _lacks_tma(tiling, access)


def _boxes(
    orders: Sequence[Modes], positions: int, accesses: Sequence[Access], every: bool
) -> Iterator[tuple[tuple[Modes, int], ...]]:
    """The axes of the tilings that have several."""
    for access, order in zip(accesses, orders, strict=True):
        if every or access.by_tma:
            # TMA needs each tiled axis to be contiguous, so the modes that are not stay outside the tile.
            line = contiguous_prefix(order, access.role)
            yield (line, positions), (without(order, line), 1)
        for tile in _first_tiles(order[0], positions, access, every):
            first = _covering(order, tile)
            for other, other_order in zip(accesses, orders, strict=True):
                if not (rest := without(other_order, first)):
                    continue
                if every or other is not access or other.by_tma:
                    yield (first, tile), (rest, positions // tile)
                if every or other.by_tma:
                    for second in rest[:1], contiguous_prefix(rest, other.role):
                        yield (first, tile), (second, positions // tile), (without(rest, second), 1)


def _first_tiles(mode: Mode, positions: int, access: Access, every: bool) -> list[int]:
    sizes = {size for size in _FIRST_TILES if positions % size == 0} | {mode.extent}
    if not every:
        step = abs(mode.stride(access.role)) * access.element_size
        if not access.weight or (step >= LINE_BYTES and not access.by_tma):
            return []
        # A sector at least, and no more than a long run unless that leaves less padding.
        sizes = {size for size in sizes if size * step >= SECTOR_BYTES or size == mode.extent}
        sizes = {size for size in sizes if access.by_tma or size * step <= _LONG_RUN}
    return sorted(size for size in sizes if size <= positions // 2)


def _covering(order: Modes, tile: int) -> Modes:
    """The fewest leading modes that fill at least two thirds of the tile."""
    count = 1
    while count < len(order) and 3 * size(order[:count]) < 2 * tile:
        count += 1
    return order[:count]
