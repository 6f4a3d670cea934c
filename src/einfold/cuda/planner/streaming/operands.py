"""How a streaming kernel sees the caller's operands: which of them is its A."""

from ....problem import Problem
from ...launch import Place, Places, callers_places


def arranged(problem: Problem, swap: bool) -> tuple[Problem, Places]:
    places = callers_places(problem)
    return (problem.swapped(), {**places, "a": Place("b"), "b": Place("a")}) if swap else (problem, places)
