"""The launch of the direct kernel."""

from functools import lru_cache
from struct import Struct

from einfold.core.dtypes import DType
from einfold.engines.cuda import limits
from einfold.engines.cuda.decide.direct import DirectRoute
from einfold.engines.cuda.decide.direct_tiling import Tile, accumulator_of
from einfold.engines.cuda.gpu import WARP
from einfold.engines.cuda.runtime.launch import Kernel, Launch, Places, Source

from .few_modes import few_modes, format_of
from .fields import DIVISOR, OPERANDS, Types, divisor
from .params import template

_DIRECT = Struct(f"{OPERANDS} {4 * DIVISOR} 4I 4I q {4 * format_of(limits.DIRECT_MODES)}")


@lru_cache(256)
def direct_source(dtype: DType, types: Types, tile: Tile) -> Source:
    return Source(
        Kernel("direct.cuh", template("Direct", dtype, accumulator_of(dtype), types.output, *tile)), _DIRECT.size
    )


def direct_launch(route: DirectRoute, places: Places) -> Launch:
    """Of the route's first pass. That of a parallel reduction has the same kernel as the problem has unsplit."""
    tiling, split = route.tiling, route.split
    problem = split.first_pass()
    types = Types.of(problem)
    numbers = [*divisor(tiling.interleaved), *divisor(tiling.column_tiles), *divisor(tiling.row_tiles)]
    numbers += *divisor(route.blocks), tiling.tiles, route.team.bit_length() - 1, split.slices, tiling.columns_are_inner
    numbers += *tiling.vectors[0], *tiling.vectors[1], split.slice_bytes
    for group in *tiling.groups_in(problem), tiling.batch_in(problem):
        numbers += few_modes(group, limits.DIRECT_MODES, types)
    kernel, _ = direct_source(problem.a.dtype, Types.of(route.problem), tiling.tile)
    grid = route.blocks * split.slices, route.warps * WARP, route.shared_bytes
    return Launch(kernel, _DIRECT.pack(types.conjugates, *numbers), places, route.problem.scalar, True, *grid)
