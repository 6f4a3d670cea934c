"""The GPU planner: from a problem to a schedule. It is pure Python and needs no GPU."""

from math import inf

from ...config import Config
from ...problem import Problem, size
from ..gpu import Gpu
from ..launch import Schedule
from . import general, rates, routes, streaming

_MOST_TERMS = 2**62
_GENERAL_HANDICAP = 3  # its estimate is rough, so it has to win by a wide margin
_TILED_MUST_REACH = 0.95  # of the best time so far: streaming kernels come closer to the bandwidth than estimated


def plan_problem(
    problem: Problem, gpu: Gpu, config: Config | None = None, workspace_limit: int | None = None
) -> Schedule:
    """The quickest schedule by the cost model. Raises ValueError for a Config that cannot be followed."""
    config = config or Config()
    limit = inf if workspace_limit is None else workspace_limit
    problem = problem.fused(apart=dict(config.tile_by_label or ()))
    if size(problem.kept) * max(size(problem.k), 1) > _MOST_TERMS:
        raise ValueError(f"The contraction has {size(problem.kept + problem.k):.3g} terms; the limit is 2^62.")
    if not size(problem.k):
        return general.schedule(problem, gpu, config, limit)

    seconds, best = inf, None
    is_general_allowed = not config.shapes_tiles and config.family in (None, "general")
    if is_general_allowed:
        seconds = _GENERAL_HANDICAP * (rates.LAUNCH_SECONDS + general.seconds(problem, gpu))
    may_stream = not config.shapes_tiles and config.family in (None, "streaming")
    if may_stream and (streamed := streaming.plan(problem, gpu, config, limit)) and streamed[0] < seconds:
        seconds, best = streamed
    if tiled := routes.best_tiled(problem, gpu, config, limit, seconds * _TILED_MUST_REACH):
        best = tiled.schedule
    if best:
        return best
    if is_general_allowed:
        return general.schedule(problem, gpu, config, limit)
    raise ValueError(_why_impossible(problem, gpu, config, workspace_limit))


def _why_impossible(problem: Problem, gpu: Gpu, config: Config, workspace_limit: int | None) -> str:
    families = routes.families(problem, gpu)
    names = [family.name for family in families]
    if config.family == "streaming" and not config.shapes_tiles:
        return f"{config} cannot be followed: no streaming kernel suits these extents and strides."
    if names and config.family in (None, *names):
        workspace = "" if workspace_limit is None else f" and {workspace_limit:,} bytes of workspace"
        splits = any(family.splits_operands and family.name == config.family for family in families)
        hint = " It copies both operands to the workspace as bfloat16 pieces." if splits else ""
        return f"{config} does not fit in {gpu.shared_memory:,} bytes of shared memory{workspace}.{hint}"
    types = " and ".join(str(element.dtype) for element in (problem.a, problem.b) if element)
    offer = f"Its tiled families are {', '.join(names)}" if names else "It has no tiled family"
    return (
        f"{config} does not suit this contraction of {types} on {gpu.name}. {offer}; the streaming and the "
        "general kernel have no tile, cluster or stages."
    )
