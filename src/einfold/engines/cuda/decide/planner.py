"""Decides how a problem runs: by the caller's Config, or else by the tuning file, or else by the cost model."""

import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache
from math import inf
from typing import NamedTuple

from einfold.core import dtypes
from einfold.core.config import Config
from einfold.core.problem import Problem, size
from einfold.engines.cuda import limits
from einfold.engines.cuda.gpu import Gpu

from . import box, direct, pointwise, reduce, tuning_file, untiled
from .choice import TILED, Choice
from .classes import ProblemClass, class_of
from .direct_tiling import tiles_for
from .tiled import cost, groups
from .tiled import routes as tiled
from .tiled.mainloops import families

# A Choice worked out for one problem. Each kind has its `choice`, its estimated `seconds` and its `workspace_size`.
Route = tiled.TiledRoute | direct.DirectRoute | box.BoxRoute | pointwise.PointwiseRoute | untiled.UntiledRoute


class UntiledKernel(NamedTuple):
    """How the planner and the tuner find one kernel's routes."""

    best_route: Callable[[Problem, Gpu, Config, float], Route | None]  # within a limit on the workspace
    route_for: Callable[[Problem, Gpu, Choice], Route | None]
    neighbours: Callable[[Problem, Gpu, Choice], Iterator[Choice]]


UNTILED = {
    "general": UntiledKernel(untiled.best_general, untiled.route_for, untiled.neighbours),
    "direct": UntiledKernel(direct.best_route, direct.route_for, direct.neighbours),
    "box": UntiledKernel(box.best_route, box.route_for, box.neighbours),
    "pointwise": UntiledKernel(pointwise.best_route, pointwise.route_for, pointwise.neighbours),
    "reduce": UntiledKernel(untiled.best_reduce, untiled.route_for, untiled.neighbours),
}
_MOST_TERMS = 2**62
_CLEARLY_QUICKER, _TILED_DELAY = 1.01, 1.3
_SHORT_SECONDS, _TILED_GAP = 100e-6, 1.15  # in a short problem, the tiled kernel is about so far above its bound
_CLASSES_KEPT, _PROBLEMS_KEPT = 4096, 1024
NO_CONFIG = Config()


def decide(problem: Problem, gpu: Gpu, config: Config = NO_CONFIG, workspace_limit: int | None = None) -> Route:
    """The quickest by the cost model, for a fused problem. Raises ValueError for a Config that cannot be followed.

    The route of the problem's class serves if it can. A limit that it keeps to changes nothing.
    """
    if config.split_k == 1 and config.reduction:  # which then has nothing to add
        config = Config(**config.keywords | {"reduction": None})
    if problem.grouping:
        groups.check_limits(problem)
    if config != NO_CONFIG:
        return _own_route(problem, gpu, config, workspace_limit)
    kind = class_of(problem, gpu)
    for limit in (None,) if workspace_limit is None else (None, workspace_limit):
        fitted = _route_of_class(kind, gpu, limit).fitted_to(problem) if kind else None
        route = fitted or _own_route(problem, gpu, config, limit)
        if workspace_limit is None or route.workspace_size <= workspace_limit:
            return route
    return _own_route(problem, gpu, config, workspace_limit)


@lru_cache(_CLASSES_KEPT)
def _route_of_class(kind: ProblemClass, gpu: Gpu, workspace_limit: int | None) -> Route:
    return search(kind.representative(), gpu, NO_CONFIG, workspace_limit)


def search(problem: Problem, gpu: Gpu, config: Config, workspace_limit: int | None) -> Route:
    """For this very problem."""
    limit = inf if workspace_limit is None else workspace_limit
    if size(problem.kept) * max(size(problem.k), 1) > _MOST_TERMS:
        raise ValueError(f"The contraction has {size(problem.kept + problem.k):.3g} terms; the limit is 2^62.")
    if route := _quickest(problem, gpu, config, limit):
        return route
    if limit < inf and (unlimited := _quickest(problem, gpu, config, inf)):
        splits = any(family.splits_operands and family.name == config.family for family in families(problem, gpu))
        hint = " It copies both operands to the workspace as bfloat16 pieces." if splits else ""
        needed = unlimited.workspace_size
        subject = "The product" if config == NO_CONFIG else config
        raise ValueError(f"{subject} needs {needed:,} bytes of workspace, but the limit is {limit:,}.{hint}")
    raise ValueError(_why_impossible(problem, gpu, config))


_own_route = lru_cache(_PROBLEMS_KEPT)(search)


def needs_tiled_kernel(problem: Problem) -> bool:
    return bool(problem.grouping or problem.term_scales or problem.dot_block)


def route_for(problem: Problem, gpu: Gpu, choice: Choice, limit: float = inf) -> Route | None:
    """None if the choice is not one for this fused problem, or needs more workspace than the limit."""
    route: Route | None = None
    if choice.kernel in TILED:
        route = tiled.route_for(problem, gpu, choice)
    elif not needs_tiled_kernel(problem):
        route = UNTILED[choice.kernel].route_for(problem, gpu, choice)
    return route if route and route.choice == choice and route.workspace_size <= limit else None


def tuned_route(problem: Problem, gpu: Gpu, workspace_limit: int | None) -> tuple[Route, str] | None:
    """One that was tuned under this very limit, or else one that was tuned under none and keeps to it. And a note.

    What is wrong with the file is a warning, and costs only the tuning.
    """
    path = tuning_file.location()
    try:
        entries = tuning_file.read(path)
    except ValueError as error:
        warnings.warn(f"{error} Calls are planned without it.", RuntimeWarning, stacklevel=1)
        return None
    if not entries:
        return None
    for limit in dict.fromkeys((workspace_limit, None)):
        key = tuning_file.Key.of(gpu, problem, limit)
        if not (entry := entries.get(key)):
            continue
        if not (route := route_for(problem, gpu, entry.choice, inf if limit is None else limit)):
            complaint = f"The tuning file {path} chooses {entry.choice} for [{key.problem}], which cannot be followed."
            warnings.warn(f"{complaint} Tune it again.", RuntimeWarning, stacklevel=1)
        elif workspace_limit is None or route.workspace_size <= workspace_limit:
            note = f"tuned: {entry.seconds * 1e6:.1f} us, and {entry.untuned_seconds * 1e6:.1f} us untuned"
            return route, note
    return None


def _quickest(problem: Problem, gpu: Gpu, config: Config, limit: float) -> Route | None:
    if needs_tiled_kernel(problem):
        return tiled.best_route(problem, gpu, config, limit, inf)
    if not size(problem.k):
        return untiled.best_general(problem, gpu, config, limit)
    best: Route | None = None
    if not config.shapes_tiles and config.family in (None, "general"):
        best = untiled.best_general(problem, gpu, config, limit)
    # A kernel is worked out only if its lower bound leaves it a chance.
    to_beat = best.seconds if best else inf
    for bound, kernel in sorted(_lower_bounds(problem, gpu, config), key=_turn):
        margin = _TILED_GAP if kernel == "tiled" and to_beat < _SHORT_SECONDS else _CLEARLY_QUICKER
        if bound * margin >= to_beat:
            continue
        route: Route | None
        if kernel == "tiled":
            route = tiled.best_route(problem, gpu, config, limit, to_beat)
        else:
            route = UNTILED[kernel].best_route(problem, gpu, config, limit)
        if route and route.seconds < to_beat:
            best, to_beat = route, route.seconds
    return best


def _turn(entry: tuple[float, str]) -> float:
    """The tiled kernel is the slowest to search, and stops sooner if it has a time to beat."""
    bound, kernel = entry
    return bound * _TILED_DELAY if kernel == "tiled" else bound


def _lower_bounds(problem: Problem, gpu: Gpu, config: Config) -> Iterator[tuple[float, str]]:
    """Of the kernels that the Config allows, besides the general one."""
    yield cost.floor(problem, gpu), "tiled"
    if config.shapes_tiles or not size(problem.kept):
        return
    if config.family in (None, "streaming"):
        yield reduce.lower_bound(problem, gpu), "reduce"
    may_stay_whole = config.split_k in (None, 1)
    if config.family in (None, "streaming") and may_stay_whole:
        yield box.lower_bound(problem, gpu), "box"
        yield pointwise.lower_bound(problem, gpu), "pointwise"
    if config.family == "direct" or (not config.family and may_stay_whole and not config.reduction):
        yield direct.lower_bound(problem, gpu), "direct"


def _why_impossible(problem: Problem, gpu: Gpu, config: Config) -> str:
    names = [*dict.fromkeys(family.name for family in families(problem, gpu))]
    if needs_tiled_kernel(problem):
        kind = "A grouped product" if problem.grouping else "A product with block scales"
        if config == NO_CONFIG:
            return f"{kind} on a GPU may have {limits.MAX_MODES} modes, 2^30 indices in M, N, K or L, and 2^30 tiles."
        rule = f" Its tile has a multiple of {limits.RAGGED_BOX} along a kept ragged index, and its cluster 1."
        return f"{kind} of these types takes {', '.join(names)}, but not {config}.{rule * bool(problem.grouping)}"
    if config.family == "streaming" and not config.shapes_tiles:
        return f"{config} cannot be followed: no streaming kernel suits these extents and strides."
    if config.family == "direct" and not config.shapes_tiles:
        offer = ", ".join(name for name, dtype in dtypes.BY_NAME.items() if tiles_for(dtype, gpu))
        return (
            f"{config} cannot be followed. On {gpu.name} the direct kernel takes two operands of one type among "
            f"{offer}; up to {limits.DIRECT_MODES} modes in each of M, N, K and L; tensors and partial results under "
            "2 GiB; and only the parallel reduction."
        )
    if names and config.family in (None, *names):
        return f"{config} does not fit in {gpu.shared_memory:,} bytes of shared memory."
    types = " and ".join(str(element.dtype) for element in (problem.a, problem.b) if element)
    offer = f"Its tiled families are {', '.join(names)}" if names else "It has no tiled family"
    return (
        f"{config} does not suit this contraction of {types} on {gpu.name}. {offer}; the direct, streaming "
        "and general kernels have no tile, cluster or stages."
    )
