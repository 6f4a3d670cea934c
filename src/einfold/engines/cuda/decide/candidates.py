"""The alternatives to the planner's choice, for `tune` to time and `explain` to show.

The cost model only prunes. Its margins here are wide, since a tuner is for the cases that it gets wrong.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from math import inf, prod

from einfold.core.config import Config
from einfold.core.problem import Problem, size
from einfold.engines.cuda.gpu import Gpu

from .choice import TILED, Choice
from .planner import UNTILED, Route, decide, needs_tiled_kernel, route_for
from .tiled.design import Design, swap_if
from .tiled.mainloops import families
from .tiled.routes import TiledRoute, all_spaces
from .tiled.search import Scored, every_outline, finished, retiled, thoroughly
from .tiled.space import Outline, SearchSpace

_MOST_RIVALS = 4  # that `reasons` shows, besides the best of each kernel
# Margins, as multiples of the best estimate.
_ANOTHER_KERNEL, _ANOTHER_ROUTE, _ANOTHER_TILE, _A_NEIGHBOUR = 3, 1.6, 1.35, 1.3
_MOST_TILES = 24
_MOST_OUTLINES = 30  # for each choice of what to pack


def survey(problem: Problem, gpu: Gpu, limit: float) -> list[Route]:
    """The best of each kernel and of each set of copies, and the best tile shapes. Quickest first."""
    found: list[Route] = []
    if not (only_tiled := needs_tiled_kernel(problem)):
        kernels = UNTILED.values() if size(problem.kept + problem.k) else [UNTILED["general"]]
        found += (route for kernel in kernels if (route := kernel.best_route(problem, gpu, Config(), limit)))
    if size(problem.k) or only_tiled:
        found += _tiled(problem, gpu, limit, min((route.seconds for route in found), default=inf))
    tiled = [route for route in found if route.choice.kernel in TILED]
    least = min(route.seconds for route in found)
    chosen = [
        *_best_of_each(found, lambda choice: choice.kernel, least * _ANOTHER_KERNEL),
        *_best_of_each(tiled, lambda choice: (choice.kernel, choice.packs, choice.swapped), least * _ANOTHER_ROUTE),
        *_best_of_each(tiled, lambda choice: choice, least * _ANOTHER_TILE)[:_MOST_TILES],
    ]
    return _best_of_each(chosen, lambda choice: choice)


def neighbours(problem: Problem, gpu: Gpu, choice: Choice, limit: float) -> list[Choice]:
    """Choices that differ from this one in one respect. Some may turn out not to fit."""
    if kernel := UNTILED.get(choice.kernel):
        return list(kernel.neighbours(problem, gpu, choice))
    route = route_for(problem, gpu, choice)
    assert isinstance(route, TiledRoute)
    design, most = route.design, route.seconds * _A_NEIGHBOUR
    spaces = all_spaces(problem, gpu, Config(family=choice.kernel), limit)
    space = next(each for each in spaces if bool(each.copy) == bool(route.copy) and each.has(choice))
    space.tries_every_tiling = True

    def best(designs: Iterable[Design], kind: Callable[[Choice], Hashable], count: int) -> list[Route]:
        return _best_of_each([TiledRoute(each, route.copy) for each in designs], kind, most, count)

    flow, rows = space.dataflow(design.m, design.n, design.k, design.packs, is_stock=False), design.grid[0]
    alike = list(space.designs(flow, space.constraints.clusters(flow), coarse=False))
    found = best(alike, lambda each: (each.cluster, each.reduction), 1)
    found += best(alike, lambda each: each.reduction, 2)
    for group in 0, 1:
        found += best(_retiled(space, design, group), lambda each: None, 3)
    found += best(_retiled(space, design, 2), lambda each: each.tile, 2)[:6]
    stages = {choice.stages // 2, choice.stages - 1, choice.stages + 1, choice.stages + 2}
    heights = {1, choice.raster_height // 2, 2 * choice.raster_height, rows} if design.grid[1] > 1 else set()
    return [
        *(each.choice for each in found),
        *(replace(choice, stages=count) for count in sorted(stages)),
        *(replace(choice, raster_height=min(height, rows)) for height in sorted(heights - {0})),
    ]


def reasons(problem: Problem, gpu: Gpu, choice: Choice, workspace_limit: int | None) -> Iterator[str]:
    """Why a fused problem that was planned with no Config has this choice, as lines of text."""
    limit = inf if workspace_limit is None else workspace_limit
    route = route_for(problem, gpu, choice) or decide(problem, gpu, workspace_limit=workspace_limit)
    if not (size(problem.k) or problem.grouping):
        yield "why: the sum is empty, which only the general kernel handles"
        return
    if isinstance(route, TiledRoute):
        yield _occupancy(route.design)
    rivals = [each for each in survey(problem, gpu, limit) if str(each.choice) != str(choice)]
    if choice.note:
        yield f"why: it was the quickest when this problem was tuned. The cost model's estimates, for an {gpu.name}:"
    elif rivals and rivals[0].seconds < route.seconds:
        why = "a lower estimate was not worth more planning or another compile, but `einfold tune` can try it"
        yield f"why: {why}. For an {gpu.name}:"
    else:
        yield f"why: it has the least estimated time, on an {gpu.name}:"
    yield f"  {route.seconds * 1e6:9.1f} us  {choice}  <- chosen"
    shown = {choice.kernel}
    for rank, rival in enumerate(rivals):
        if rank < _MOST_RIVALS or rival.choice.kernel not in shown:
            shown.add(rival.choice.kernel)
            yield f"  {rival.seconds * 1e6:9.1f} us  {rival.choice}"
    tiled = [family.name for family in families(problem, gpu)]
    if not tiled:
        why = "they need two operands" if problem.b is None else "none takes these types and extents"
        yield f"  no tiled kernel: {why}"
    elif shown.isdisjoint(tiled):
        yield f"  every tile of {tiled[0]} is far slower"


def _occupancy(design: Design) -> str:
    gpu = design.gpu
    if design.problem.grouping:
        even = design.split.units * design.cluster_size / gpu.multiprocessors
        return f"even groups would make {even:.2f} waves on {gpu.multiprocessors} SMs"
    blocks, tilings = design.split.units * design.cluster_size, (design.m, design.n, design.k)
    useful = prod(tiling.used / tiling.size for tiling in tilings)
    waves = f"{blocks:,} pieces of work make {blocks / gpu.multiprocessors:.2f} waves on {gpu.multiprocessors} SMs"
    return f"{waves} | padding is {1 - useful:.1%} of the products"


def _tiled(problem: Problem, gpu: Gpu, limit: float, least: float) -> Iterator[Route]:
    """The best design of each outline that could come close. Each has a kernel of its own, since that is no slower."""
    tried = Counter[Hashable]()
    for outline in every_outline(all_spaces(problem, gpu, Config(), limit)):
        space = outline.space
        kind = space.family.name, space.family.widens, bool(space.copy), swap_if(outline.packs, space.swapped)
        most = least * (_ANOTHER_TILE if tried[kind] else _ANOTHER_KERNEL)
        if tried[kind] < _MOST_OUTLINES and outline.bound <= most and (design := thoroughly(outline).design):
            tried[kind] += 1
            route = TiledRoute(design, space.copy)
            least = min(least, route.seconds)
            yield route


def _retiled(space: SearchSpace, design: Design, group: int) -> Iterator[Design]:
    """The best design with each other tiling of M, N or K. Those of K may have any depth."""
    own = design.m, design.n, design.k
    scored = Scored(inf, Outline(space, (design.m.size, design.n.size, design.k.size), design.packs), own, None)
    for positions in space.family.depths if group == 2 else [own[group].size]:
        for tiling in space.tilings(group, positions, design.packs):
            is_other = (tiling.axes, tiling.size) != (own[group].axes, own[group].size)
            if is_other and (other := finished(retiled(scored, group, tiling)).design):
                yield other


def _best_of_each(
    routes: Iterable[Route], kind: Callable[[Choice], Hashable], most: float = inf, count: int = 1
) -> list[Route]:
    """The `count` quickest of each kind, unless they take longer than `most`. Quickest first."""
    taken, best = defaultdict[Hashable, int](int), []
    for route in sorted(routes, key=lambda route: route.seconds):
        taken[kind(route.choice)] += 1
        if route.seconds <= most and taken[kind(route.choice)] <= count:
            best.append(route)
    return best
