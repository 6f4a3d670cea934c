"""A grouped case as one plain call for each group, as a library without grouped products would compute it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from einfold.arrays import Array
from einfold.core.problem import EPILOGUE_INPUTS, Role
from einfold.testing import Run

from .case import OPERANDS, Case, Inputs
from .machine import Machine


def loop_over_groups(machine: Machine, case: Case, inputs: Inputs, bind: Callable[[Case, Inputs], Run]) -> Run:
    """`bind` gives a run that writes a plain case's result to its `out`. The sizes are known on the host."""
    assert case.groups
    runs, extent = case.runs, case.extents[case.groups.label]
    is_kept = case.groups.label in case.terms[-1]
    case_of_size = cache(lambda size: _one_group(case, size))

    def run() -> Array:
        out = machine.empty(case.shapes[-1], case.result_dtype) if inputs.out is None else inputs.out
        whole = inputs.gathered(case)._replace(out=out)
        for group, rows in enumerate(runs):
            if rows:
                bind(case_of_size(len(rows)), _part(case, whole, group, rows))()
            elif not is_kept:
                _write_empty_sum(machine, case, _part(case, whole, group, rows))
        if is_kept and (rest := range(runs[-1].stop, extent)):
            part = _part(case, whole, 0, rest)
            _write_empty_sum(machine, case, part._replace(c=None) if case.varies_by_group("c") else part)
        return out

    return run


def _one_group(case: Case, size: int) -> Case:
    assert case.groups
    label, by = case.groups.label, case.groups.by
    extents = {each: extent for each, extent in (dict(case.extents) | {label: size}).items() if each != by}
    epilogue: dict[str, Any] = {x: case.labels[x].replace(by, "") for x in EPILOGUE_INPUTS if x in case.labels}
    layout: dict[str, Any] = {"strides": {}, "alignment": {"d": case.result_dtype.size}}  # it is a slice of the result
    plain: dict[str, Any] = {"groups": None, "bias": False, "scales": None}
    return replace(case, equation=case.equation.replace(by, ""), extents=extents, **epilogue, **layout, **plain)


def _part(case: Case, inputs: Inputs, group: int, rows: range) -> Inputs:
    """The views that one group reads and writes. They lack the mode `by`."""
    assert case.groups
    varying = {case.groups.by: group, case.groups.label: slice(rows.start, rows.stop)}
    broadcast = {case.groups.by: 0}

    def view(role: Role, array: Array) -> Array:
        if array is None:
            return None
        indices = ((varying if x in case.labels[role] else broadcast).get(x, slice(None)) for x in case.modes_of(role))
        return array[(*indices, ...)]

    c, scale_a, scale_b = (view(role, getattr(inputs, role)) for role in EPILOGUE_INPUTS)
    return Inputs(tuple(map(view, OPERANDS, inputs.operands)), c, scale_a, scale_b, view("d", inputs.out))


def _write_empty_sum(machine: Machine, case: Case, part: Inputs) -> None:
    if part.c is None:
        part.out[...] = 0
        return
    values = case.scalars[1] * machine.convert(part.c, case.problem.scalar)
    part.out[...] = machine.activate(case.activation, values) if case.activation else values
