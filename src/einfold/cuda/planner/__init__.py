"""The GPU planner: from a problem to a schedule. It is pure Python and needs no GPU."""

from math import inf

from ...config import Config
from ...problem import Problem, size
from ..gpu import Gpu
from ..launch import Place, Schedule
from . import cost, general, params, tiled
from .constraints import Constraints
from .families import family_for
from .search import best_design
from .split import Split

_MOST_TERMS = 2**62
_LONGEST_TILED_GROUP = 2**30


def plan_problem(
    problem: Problem, gpu: Gpu, config: Config | None = None, workspace_limit: int | None = None
) -> Schedule:
    """Raises ValueError for a Config that cannot be followed."""
    config = config or Config()
    limit = inf if workspace_limit is None else workspace_limit
    problem = problem.fused(apart=dict(config.tile_by_label or ()))
    if size(problem.kept) * max(size(problem.k), 1) > _MOST_TERMS:
        raise ValueError(f"The contraction has {size(problem.kept + problem.k):.3g} terms; the limit is 2^62.")

    must_tile = any((config.tile, config.tile_by_label, config.cluster, config.stages))
    family = family_for(problem, gpu) if _can_index_tiles(problem) else None
    if family:
        seconds, design = best_design(problem, family, gpu, Constraints.of(problem, family, config, limit))
        # The general kernel's estimate is rough, so it has to win by a wide margin.
        if design and (must_tile or seconds < 3 * (cost.LAUNCH_SECONDS + general.seconds(problem, gpu))):
            return tiled.schedule(design, gpu)
        if must_tile:
            workspace = "" if workspace_limit is None else f" and {workspace_limit:,} bytes of workspace"
            raise ValueError(f"{config} does not fit in {gpu.shared_memory:,} bytes of shared memory{workspace}.")
    elif must_tile and size(problem.k):
        types = " and ".join(str(element.dtype) for element in (problem.a, problem.b) if element)
        raise ValueError(
            f"{config} sets a tile, cluster or stages, but this contraction of {types} on {gpu.name} runs on the "
            "general kernel, which has none."
        )
    return _general_schedule(problem, gpu, config, limit)


def _can_index_tiles(problem: Problem) -> bool:
    groups = problem.m, problem.n, problem.k, problem.l
    return sum(map(len, groups)) <= params.MAX_MODES and all(
        0 < size(group) <= _LONGEST_TILED_GROUP for group in groups
    )


def _general_schedule(problem: Problem, gpu: Gpu, config: Config, limit: float) -> Schedule:
    slice_bytes = Split(problem, 1, problem.accumulator).slice_bytes
    slices = config.split_k or int(min(general.useful_slices(problem, gpu), limit / slice_bytes))
    split = Split(problem, max(min(slices, size(problem.k), general.MAX_SLICES), 1), problem.accumulator)
    summary = (f"kernel general, summing in {problem.accumulator}", f"split-K {split.slices} | copies 0")
    a, b, c, d = Place("a"), Place("b") if problem.b else None, Place("c") if problem.c else None, Place("d")
    if split.slices == 1:
        return Schedule((general.launch(problem, gpu, (a, b, c, d), scales=True),), 0, summary)
    if split.bytes > limit:
        raise ValueError(f"{config} needs {split.bytes:,} bytes of workspace, but the limit is {limit:,}.")
    partials = Place("workspace")
    first = general.launch(
        split.first_pass(), gpu, (a, b, None, partials), scales=False, slices=split.slices, slice_bytes=slice_bytes
    )
    second = general.launch(split.second_pass(), gpu, (partials, None, c, d), scales=True)
    return Schedule((first, second), split.bytes, summary)
