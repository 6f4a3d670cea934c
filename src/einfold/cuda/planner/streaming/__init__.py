"""The streaming family, for problems with little arithmetic per byte. See docs/streaming.md."""

from ....config import Config
from ....problem import Problem, size
from ...gpu import Gpu
from ...launch import Schedule
from . import box, fold


def plan(problem: Problem, gpu: Gpu, config: Config, workspace_limit: float) -> tuple[float, Schedule] | None:
    """The seconds on an H100 and the schedule of the faster kernel, or None if neither can take the fused problem."""
    if not size(problem.kept + problem.k):
        return None
    plans = [fold.plan(problem, gpu, config.split_k, workspace_limit)]
    if config.split_k in (None, 1):
        plans.append(box.plan(problem, gpu))
    return min(filter(None, plans), key=lambda plan: plan[0], default=None)
