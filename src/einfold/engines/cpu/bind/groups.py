"""The Schedule of a grouped problem, and those of its groups, which are bound only when their sizes are known."""

from functools import partial

from einfold.core.problem import Problem
from einfold.engines.cpu.decide.groups import GroupedPass, grouped_pass
from einfold.engines.cpu.decide.planner import Choice, decide
from einfold.engines.protocol import Schedule, Threads

from .passes import Pass, bind


def bind_groups(problem: Problem, threads: Threads, workspace_limit: int | None) -> Schedule[Choice, Pass]:
    grouped = grouped_pass(problem, threads, workspace_limit)
    return Schedule(Choice("groups"), (grouped,), grouped.workspace_size, partial(_summary, grouped))


def bind_group(problem: Problem, threads: Threads) -> Schedule[Choice, Pass]:
    """K is not split, since the workspace was sized before the group's size was known."""
    return bind(problem, decide(problem, threads, workspace_limit=0))


def even_group(grouped: GroupedPass) -> Schedule[Choice, Pass]:
    """That of one group, if all had the same size."""
    return bind_group(grouped.group.of_size(min(grouped.problem.mean_run, grouped.most_rows)), grouped.threads)


def _summary(grouped: GroupedPass) -> tuple[str, ...]:
    gathers = f", gathering up to {grouped.most_rows} rows at a time" * bool(grouped.gathers)
    return f"one product for each group{gathers}; if their sizes are equal:", *even_group(grouped).summary
