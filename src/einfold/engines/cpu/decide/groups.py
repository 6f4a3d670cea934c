"""A grouped problem is a dense one for each group. Those depend on the group's size, and not on the other groups."""

from dataclasses import replace
from math import gcd
from typing import NamedTuple

from einfold.core.problem import ROLES, UNIT_MODE, Element, Mode, Modes, Problem, Role, by_stride, grouped, size
from einfold.core.rounding import round_up
from einfold.engines.cpu.target import LINE_BYTES
from einfold.engines.protocol import Threads

_GATHERED_BYTES, _LEAST_GATHERED = 8 << 20, 512  # at a time. Each product reads all of the other operand again.


class Gather(NamedTuple):
    """A tensor whose rows are copied, one after another, to this offset in the workspace."""

    role: Role
    modes: Modes  # of a row in the source, outermost first
    offset: int


class Group(NamedTuple):
    """Any one group's problem. `rest` lacks the modes `label` and `by`, and `ragged` is the former, of extent 1."""

    rest: Problem
    ragged: Mode
    is_summed: bool

    def of_size(self, extent: int) -> Problem:
        rest, ragged = self.rest, (self.ragged._replace(extent=extent),)
        kept, summed = (rest.kept, rest.k + ragged) if self.is_summed else (rest.kept + ragged, rest.k)
        return rest.with_groups(*grouped(kept, summed)).fused()


class GroupedPass(NamedTuple):
    problem: Problem
    group: Group
    no_terms: Group  # for the rows past the last end, or for an empty group's sum
    gathers: tuple[Gather, ...]
    most_rows: int  # in one product
    workspace_size: int
    threads: Threads


def grouped_pass(problem: Problem, threads: Threads, workspace_limit: int | None) -> GroupedPass:
    grouping = problem.grouping
    assert grouping
    ragged, by = problem.ragged_mode, problem.group_mode
    is_summed, rest = problem.sums_runs, _without(problem, ragged, by)
    no_terms = _without_terms(rest, keeps_c=is_summed or not by.c)
    empty = Group(no_terms, UNIT_MODE if is_summed else _in_c_and_d(ragged._replace(extent=1), no_terms), is_summed)

    rows = {role: _row(rest, role) for role in grouping.gathered}
    row_bytes = {role: size(modes) * problem.dtype(role).size for role, modes in rows.items()}
    most_rows = ragged.extent
    if any(row_bytes.values()) and not is_summed:  # a sum is not cut, so that it is rounded once
        most_rows = min(most_rows, max(_GATHERED_BYTES // sum(row_bytes.values()), _LEAST_GATHERED))
        if workspace_limit is not None:
            room = workspace_limit - LINE_BYTES * (len(rows) - 1)
            most_rows = max(min(most_rows, room // sum(row_bytes.values())), 1)
    gathers, end = [], 0
    for role, modes in rows.items():
        gathers.append(Gather(role, modes, round_up(end, LINE_BYTES)))
        end = gathers[-1].offset + most_rows * row_bytes[role]
        rest, ragged = _read_from_workspace(rest, role, modes), ragged.with_stride(role, size(modes))
    if workspace_limit is not None and end > workspace_limit:
        raise ValueError(
            f"Gathering the rows of index {ragged.label} needs {end} bytes, but only {workspace_limit} are allowed."
        )
    group = Group(rest, ragged._replace(extent=1), is_summed)
    return GroupedPass(problem, group, empty, tuple(gathers), most_rows, end, threads)


def _without(problem: Problem, *modes: Mode) -> Problem:
    """With an alignment that each tensor has at any index of those modes."""
    groups = (tuple(x for x in group if x not in modes) for group in (problem.m, problem.n, problem.k, problem.l))
    elements = {
        role: Element(element.dtype, gcd(element.alignment, element.dtype.size), element.conjugate)
        for role in ROLES
        if (element := problem.element(role))
    }
    return replace(problem.with_groups(*groups), grouping=None, **elements)  # type: ignore[arg-type]


def _without_terms(problem: Problem, *, keeps_c: bool) -> Problem:
    problem = replace(problem, b=None, c=problem.c if keeps_c else None, scale_a=None, scale_b=None)
    return problem.with_groups(tuple(_in_c_and_d(mode, problem) for mode in problem.kept), (), (Mode("()", 0),), ())


def _in_c_and_d(mode: Mode, problem: Problem) -> Mode:
    return Mode(mode.label, mode.extent, c=mode.c if problem.c else 0, d=mode.d)


def _row(problem: Problem, role: Role) -> Modes:
    return by_stride([mode for mode in problem.kept + problem.k if mode.stride(role) or not mode.extent], role)[::-1]


def _read_from_workspace(problem: Problem, role: Role, row: Modes) -> Problem:
    modes, stride = {mode: mode for mode in problem.kept + problem.k}, 1
    labelled = {mode.label: mode for mode in modes}
    for label, extent, *_ in reversed(row):
        modes[labelled[label]] = labelled[label].with_stride(role, stride)
        stride *= extent
    return problem.with_modes(modes)
