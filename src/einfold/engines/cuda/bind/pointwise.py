"""The launch of the pointwise kernel."""

from functools import lru_cache
from struct import Struct

from einfold.core.problem import ROLES, UNIT_MODE
from einfold.engines.cuda import limits
from einfold.engines.cuda.decide.pointwise import PointwiseRoute
from einfold.engines.cuda.runtime.launch import Kernel, Launch, Places, Source

from .few_modes import few_modes, format_of
from .fields import OPERANDS, Types
from .params import template

_MODES = limits.POINTWISE_MODES
_POINTWISE = Struct(f"{OPERANDS} 3I {2 * len(ROLES)}i {format_of(_MODES)} {_MODES}i 0q")


@lru_cache(256)
def pointwise_source(types: Types, has_runs: bool) -> Source:
    return Source(Kernel("pointwise.cuh", template("Pointwise", types.arguments, has_runs)), _POINTWISE.size)


def pointwise_launch(route: PointwiseRoute, places: Places) -> Launch:
    problem, modes, place = route.problem, route.modes, route.run_place
    types, [summed] = Types.of(problem), problem.k or [UNIT_MODE]
    run_start = [0] * (_MODES + 1)
    if route.run > 1:
        run_start[place : place + 2] = route.run, -route.run * modes[place].extent * (place + 1 < len(modes))
    numbers = (
        route.run,
        route.along.extent,
        summed.extent,
        *types.byte_strides(route.along),
        *types.byte_strides(summed),
    )
    packed = _POINTWISE.pack(types.conjugates, *numbers, *few_modes(modes, _MODES, types), *run_start[:_MODES])
    kernel, _ = pointwise_source(types, route.run > 1)
    return Launch(kernel, packed, places, problem.scalar, True, route.blocks, route.threads, 0)
