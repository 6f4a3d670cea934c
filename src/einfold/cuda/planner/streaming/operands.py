"""How a streaming kernel sees the caller's operands: which of them is its A, and their types."""

from ....problem import Problem
from ...launch import Place, Places, callers_places
from .. import params


def arranged(problem: Problem, swap: bool) -> tuple[Problem, Places]:
    places = callers_places(problem)
    return (problem.swapped(), {**places, "a": Place("b"), "b": Place("a")}) if swap else (problem, places)


def instantiation(template: str, problem: Problem, *sizes: int) -> str:
    b = problem.b.dtype if problem.b else None
    return params.template(template, problem.a.dtype, b, problem.accumulator, params.output_type(problem), *sizes)
