"""The schedules for each round of a search. This needs no GPU, so it can run in any process."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain, zip_longest
from math import inf

from ..cuda.choice import Choice
from ..cuda.gpu import Gpu
from ..cuda.launch import Route
from ..cuda.planner import candidates, plan_problem
from ..cuda.planner.following import follow
from ..problem import Problem

_HOPELESS = 3  # times the untuned estimate


def first_round(problem: Problem, gpu: Gpu, workspace_limit: int | None) -> list[Route]:
    """The untuned schedule comes first."""
    untuned, limit = plan_problem(problem, gpu, workspace_limit=workspace_limit).choice, _bound(workspace_limit)
    assert untuned is not None
    surveyed = (estimate.choice for estimate in candidates.survey(problem, gpu, limit))
    routes = _routes(problem, gpu, dict.fromkeys((untuned, *surveyed)), limit)
    assert routes[0].schedule.choice == untuned
    return routes


def next_round(
    problem: Problem,
    gpu: Gpu,
    workspace_limit: int | None,
    leaders: Sequence[Choice],
    tried: Collection[Choice],
    untuned_estimate: float,
) -> list[Route]:
    """The leaders' neighbours, taken in turns, so that any first part of the list has some of each."""
    limit = _bound(workspace_limit)
    found = chain(*zip_longest(*(candidates.neighbours(problem, gpu, leader, limit) for leader in leaders)))
    routes = _routes(problem, gpu, (each for each in dict.fromkeys(found) if each and each not in tried), limit)
    return [route for route in routes if route.seconds <= _HOPELESS * untuned_estimate]


def _routes(problem: Problem, gpu: Gpu, choices: Iterable[Choice], limit: float) -> list[Route]:
    """What is timed is made from its choice, exactly as it will be from the tuning file."""
    return [route for choice in choices if (route := follow(problem, gpu, choice, limit))]


def _bound(workspace_limit: int | None) -> float:
    return inf if workspace_limit is None else workspace_limit
