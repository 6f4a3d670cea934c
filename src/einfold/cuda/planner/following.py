"""From a choice back to its schedule. A choice comes from a file, so it only picks among what the planner offers."""

from dataclasses import replace

from ...config import Config
from ...problem import Modes, Problem
from ..choice import TILED, Choice
from ..gpu import Gpu
from ..launch import Route
from . import cost, routes, untiled
from .design import Design, turned
from .result_copy import ResultCopy
from .search import Side
from .streaming import box
from .tiling import Tiling


def follow(problem: Problem, gpu: Gpu, choice: Choice, limit: float) -> Route | None:
    """None if the choice is not one for this fused problem, or needs more workspace than the limit."""
    if choice.kernel == "box":
        route = box.follow(problem, gpu, choice)
    elif choice.kernel not in TILED:
        route = untiled.follow(problem, gpu, choice, limit)
    elif "D" not in choice.packs:
        route = _tiled(problem, gpu, choice, limit)
    elif copy := ResultCopy.of(problem, Config(), limit):
        route = _tiled(copy.staged, gpu, choice, copy.room)
        route = route and copy.after(route)
    else:
        return None
    return route if route and route.schedule.choice == choice else None


def _tiled(problem: Problem, gpu: Gpu, choice: Choice, limit: float) -> Route | None:
    design = design_for(problem, gpu, choice, limit)
    return routes.route_of(design, cost.seconds(design, gpu), problem, gpu, Config()) if design else None


def design_for(problem: Problem, gpu: Gpu, choice: Choice, limit: float) -> Design | None:
    """Shared memory is divided as usual if that gives the choice's stages, and around them if not."""
    wanted = replace(choice, packs=choice.packs.removesuffix("D"), band=0)
    for stages in None, choice.stages:
        if not (side := _side(problem, gpu, choice, stages, limit)):
            return None
        rows, columns = turned(choice.tile, choice.swapped)
        packs = turned(("A" in choice.packs, "B" in choice.packs), choice.swapped)
        if (rows, columns) not in side.family.shapes or packs not in side.packings():
            return None
        m_axes, n_axes = turned(choice.axes, choice.swapped)
        m = _with_axes(m_axes, side.m_tilings(rows), side.problem.m)
        n = _with_axes(n_axes, side.n_tilings(columns), side.problem.n)
        k = _with_axes(choice.axes[2], side.k_tilings, side.problem.k)
        for design in side.fitting_designs(m, n, k, packs) if m and n and k else ():
            if replace(design.choice(gpu), band=0) == wanted:
                return replace(design, band=choice.band)
    return None


def _with_axes(axes: object, tilings: list[Tiling], group: Modes) -> Tiling | None:
    return next((tiling for tiling in tilings if tiling.axes_among(group) == axes), None)


def _side(problem: Problem, gpu: Gpu, choice: Choice, stages: int | None, limit: float) -> Side | None:
    if len(choice.axes) != 3:
        return None
    try:
        config = Config(
            family=choice.kernel,
            tile=choice.tile,
            cluster=choice.cluster,
            stages=stages,
            split_k=None if choice.stream_k else choice.split_k,
            reduction=choice.reduction,
        )
        found = routes.sides_by_family(problem, gpu, config, limit)
    except ValueError:
        return None
    return found[0][choice.swapped] if found else None
