"""The GPU planner: from a problem to a schedule. It is pure Python and needs no GPU."""

from dataclasses import replace
from functools import lru_cache
from math import inf

from ...config import FAMILIES, Config
from ...problem import Problem, size
from ..gpu import Gpu
from ..launch import Schedule
from . import routes, untiled
from .recall import tuned_schedule

_MOST_TERMS = 2**62
_SCHEDULES_KEPT, _FIRST_PRIVATE_CHARACTER = 1024, 0xE000


def plan_problem(
    problem: Problem, gpu: Gpu, config: Config | None = None, workspace_limit: int | None = None
) -> Schedule:
    """The quickest schedule by the cost model. Raises ValueError for a Config that cannot be followed."""
    config = config or Config()
    limit = inf if workspace_limit is None else workspace_limit
    problem = problem.fused(apart=dict(config.tile_by_label or ()))
    if size(problem.kept) * max(size(problem.k), 1) > _MOST_TERMS:
        raise ValueError(f"The contraction has {size(problem.kept + problem.k):.3g} terms; the limit is 2^62.")
    if schedule := _quickest(problem, gpu, config, limit):
        return schedule
    if limit < inf and (unlimited := _quickest(problem, gpu, config, inf)):
        raise ValueError(_why_too_small(problem, gpu, config, limit, unlimited))
    raise ValueError(_why_impossible(problem, gpu, config))


_remembered = lru_cache(_SCHEDULES_KEPT)(plan_problem)


def schedule_for(problem: Problem, gpu: Gpu, config: Config, workspace_limit: int | None) -> Schedule:
    """The caller's Config comes first, then the tuning file, then the cost model."""
    tuned = None if config.keywords else tuned_schedule(problem, gpu, workspace_limit)
    return tuned or _by_likeness(problem, gpu, config, workspace_limit)


def _by_likeness(problem: Problem, gpu: Gpu, config: Config, workspace_limit: int | None) -> Schedule:
    """Problems that differ only in their labels, as a network's steps often do, are planned once."""
    if config.tile_by_label:
        return plan_problem(problem, gpu, config, workspace_limit)
    modes = dict(enumerate(problem.kept + problem.k, _FIRST_PRIVATE_CHARACTER))
    anonymous = problem.with_modes({mode: mode._replace(label=chr(code)) for code, mode in modes.items()})
    schedule = _remembered(anonymous, gpu, config, workspace_limit)
    labels = {code: mode.label for code, mode in modes.items()}
    return replace(schedule, summary=tuple(line.translate(labels) for line in schedule.summary))


def _quickest(problem: Problem, gpu: Gpu, config: Config, limit: float) -> Schedule | None:
    has_terms = size(problem.k) > 0
    seconds, best = inf, None
    may_use = {family for family in FAMILIES if not config.shapes_tiles and config.family in (None, family)}
    if ("general" in may_use or not has_terms) and (general := untiled.general(problem, gpu, config, limit)):
        seconds, best = general
    if not has_terms:
        return best
    if "streaming" in may_use and (streamed := untiled.streaming(problem, gpu, config, limit)):
        seconds, best = streamed if streamed[0] < seconds else (seconds, best)
    tiled = routes.best_tiled(problem, gpu, config, limit, seconds)
    return tiled.schedule if tiled else best


def _why_too_small(problem: Problem, gpu: Gpu, config: Config, limit: float, unlimited: Schedule) -> str:
    splits = any(family.splits_operands and family.name == config.family for family in routes.families(problem, gpu))
    hint = " It copies both operands to the workspace as bfloat16 pieces." if splits else ""
    return f"{config} needs {unlimited.workspace_size:,} bytes of workspace, but the limit is {limit:,}.{hint}"


def _why_impossible(problem: Problem, gpu: Gpu, config: Config) -> str:
    names = [family.name for family in routes.families(problem, gpu)]
    if config.family == "streaming" and not config.shapes_tiles:
        return f"{config} cannot be followed: no streaming kernel suits these extents and strides."
    if names and config.family in (None, *names):
        return f"{config} does not fit in {gpu.shared_memory:,} bytes of shared memory."
    types = " and ".join(str(element.dtype) for element in (problem.a, problem.b) if element)
    offer = f"Its tiled families are {', '.join(names)}" if names else "It has no tiled family"
    return (
        f"{config} does not suit this contraction of {types} on {gpu.name}. {offer}; the streaming and the "
        "general kernel have no tile, cluster or stages."
    )
