"""The list of passes that carries out a `Choice`."""

from collections.abc import Callable
from dataclasses import field, replace
from functools import partial

from einfold.core.config import Config
from einfold.core.problem import ROLES, Element, Problem
from einfold.core.values import quick_dataclass
from einfold.engines.cuda.decide.box import BoxRoute
from einfold.engines.cuda.decide.choice import Choice
from einfold.engines.cuda.decide.direct import DirectRoute
from einfold.engines.cuda.decide.planner import Route, decide, route_for
from einfold.engines.cuda.decide.pointwise import PointwiseRoute
from einfold.engines.cuda.decide.split_k import Split
from einfold.engines.cuda.decide.tiled.design import Design
from einfold.engines.cuda.decide.tiled.routes import FLAG_BYTES, TiledRoute
from einfold.engines.cuda.gpu import Gpu
from einfold.engines.cuda.runtime.launch import Launch, Memset, Pass, Place, Places, callers_places
from einfold.engines.protocol import Schedule

from .box import box_launch
from .copy import copy_launch
from .direct import direct_launch
from .groups import table_launch, with_table
from .pointwise import pointwise_launch
from .summary import describe
from .tiled import tiled_launch
from .untiled import adding_launch, untiled_launch


@quick_dataclass
class RouteSchedule(Schedule[Choice, Pass]):
    route: Route | None = field(default=None, compare=False, repr=False)  # which tells what else a program may need


def bind(problem: Problem, gpu: Gpu, choice: Choice) -> Schedule[Choice, Pass]:
    """Raises ValueError if the choice is not one for this fused problem."""
    if not (route := route_for(problem, gpu, choice)):
        raise ValueError(f"The choice {choice} does not suit this problem on {gpu.name}.")
    return schedule_of(route, choice.note)


def untuned_schedule(problem: Problem, gpu: Gpu, config: Config, workspace_limit: int | None) -> Schedule[Choice, Pass]:
    route = decide(problem, gpu, config, workspace_limit)
    if config.split_k and config.split_k > (slices := route.choice.split_k):
        return schedule_of(route, f"split_k={config.split_k} is clamped to {slices}")
    return schedule_of(route)


def schedule_of(route: Route, note: str = "") -> Schedule[Choice, Pass]:
    """The note says how it was decided, for the printed plan."""
    passes: list[Pass]
    if isinstance(route, TiledRoute):
        passes = _tiled_passes(route)
    elif isinstance(route, BoxRoute):
        passes = [box_launch(route, callers_places(route.problem, route.swapped))]
    elif isinstance(route, PointwiseRoute):
        passes = [pointwise_launch(route, callers_places(route.problem, route.swapped))]
    elif isinstance(route, DirectRoute):
        places = callers_places(route.problem, route.tiling.swapped)
        passes = [*_with_reduction(route.split, partial(direct_launch, route), places)]
    else:
        (_, split, swapped), multiply = route, partial(untiled_launch, route)
        passes = [*_clearing_counters(split), *_with_reduction(split, multiply, callers_places(split.problem, swapped))]
    choice = replace(route.choice, note=note) if note else route.choice
    return RouteSchedule(choice, tuple(passes), route.workspace_size, partial(describe, route, note), route)


def _tiled_passes(route: TiledRoute) -> list[Pass]:
    design, fallback = route.design, route.fallback
    if (problem := design.problem).grouping:
        return [
            table_launch(design),
            tiled_launch(design, with_table(callers_places(problem, design.swapped), problem)),
        ]
    split, partials_at = design.split, design.workspace_offsets[-1]
    flag = Place("workspace", route.flag_offset) if fallback else None
    result: Places = {"d": Place("workspace", route.copy_offset)} if route.copy else {}
    packs, places = _packing_launches(design, flag)
    products = _with_reduction(split, partial(tiled_launch, design), {**places, **result}, partials_at)
    passes: list[Pass]
    if fallback and flag:  # one memset clears the counters, the flag after them, and the fallback's counters
        start = partials_at + split.partial_bytes if split.in_one_launch else route.flag_offset
        places = {**callers_places(fallback.problem), **result}
        if fallback.split.reduction:
            places = {
                **places,
                "partials": Place("workspace"),
                "counters": Place("workspace", flag.offset + FLAG_BYTES),
            }
        either = *(launch.behind(flag, 0) for launch in products), tiled_launch(fallback, places).behind(flag, 1)
        passes = [Memset(start, route.copy_offset - start), *packs, *either]
    else:
        passes = [*_clearing_counters(split, partials_at), *packs, *products]
    if copy := route.copy:
        passes.append(copy_launch(copy.modes, copy.staged.d, copy.d, {"a": result["d"], "d": Place("d")}))
    return passes


def _packing_launches(design: Design, flag: Place | None) -> tuple[list[Launch], Places]:
    """And where the tiled kernel then finds its tensors. The flag is set for an element that cannot be split."""
    if not any(design.packs):
        return [], callers_places(design.problem, design.swapped)
    launches, places = [], dict(callers_places(design.problem, design.swapped))
    for role, producer, offset in zip(ROLES, (design.a, design.b), design.workspace_offsets, strict=False):
        if (packing := producer.packing) and (element := design.problem.element(role)):
            copy = Place("workspace", offset)
            ends: Places = {"a": places[role], "c": flag or copy, "d": copy}
            launches.append(copy_launch(packing.modes, element, Element(packing.form.dtype), ends, producer))
            places[role] = copy
    return launches, places


def _with_reduction(
    split: Split, multiply: Callable[[Places], Launch], places: Places, offset: int = 0
) -> list[Launch]:
    """`multiply` gives the launch for the split's first pass. The split's part of the workspace starts at `offset`."""
    if split.reduction is None:
        return [multiply(places)]
    partials = Place("workspace", offset)
    if split.in_one_launch:
        return [
            multiply({**places, "partials": partials, "counters": Place("workspace", offset + split.partial_bytes)})
        ]
    adding = adding_launch(split, {**places, "a": partials})
    return [multiply({**places, "d": partials}), adding]


def _clearing_counters(split: Split, offset: int = 0) -> list[Memset]:
    return [Memset(offset + split.partial_bytes, split.counter_bytes)] if split.in_one_launch else []
