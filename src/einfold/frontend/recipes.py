"""Parses and lowers a call that differs from an earlier one only in its extents and strides.

Most calls are one step, whose types and groups of modes depend on no extent. Its recipe says from which axis of which
array each number of the Problem comes. A recipe raises nothing: a call that may be wrong takes the long way.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

from einfold.arrays.spec import dense_strides, exact_spec
from einfold.core.forks import cached_property
from einfold.core.problem import ROLES, Equation, Labels, Mode
from einfold.core.sampled_lru import SampledLru, Stamped

from .call import Call
from .contraction import MAX_SPAN, MAX_TERMS, Contraction
from .groups import gathered_operand
from .lowering import Step
from .overlap import overlaps_itself
from .scales import labels_of

CAPACITY = 4096
_LARGEST_ELEMENT = 16  # bytes
_exceeds_one = (1).__lt__


class _Sources(NamedTuple):
    """Axes are numbered through a call's arrays, in order, and then through a new result."""

    of_axes: list[int]  # for each of the arrays' axes, the one whose extent it must have
    of_labels: list[int]  # the axis that gives each label its extent
    of_result: list[int]
    # Each picks a Mode's fields from the labels, then the arrays' extents, then the strides, then a 0.
    of_modes: list[list[Callable[[Sequence[Any]], tuple[Any, ...]]]]
    gathered: tuple[int, int] | None  # the operand that a Groups' rows index, and which of its own axes


class _Recipe(Stamped):
    def __init__(self, contraction: Contraction, step: Step) -> None:
        """Of this first call it uses only what the key holds too, so no plan depends on which call came first."""
        self._contraction, self._step, self._labels = contraction, step, tuple(contraction.equation.extents)

    def follow(self, call: Call, extents: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Contraction, Step] | None:
        of_axes, of_labels, of_result, of_modes, gathered = self._sources
        extent_of = extents.__getitem__
        by_label = dict(zip(self._labels, map(extent_of, of_labels), strict=True))
        if tuple(map(extent_of, of_axes)) != extents or prod(by_label.values()) > MAX_TERMS:
            return None
        _, equation, types, _, products = self._contraction
        if call.out:
            if overlaps_itself(result := call.out.spec):
                return None
        else:
            shape = tuple(map(extent_of, of_result))
            result = exact_spec(shape, types.result, dense_strides(shape), call.device)
            strides += result.strides
        shapes = tuple([operand.spec.shape for operand in call.operands])

        fields, groups = (*self._labels, *extents, *strides, 0), []
        for picks in of_modes:
            modes: tuple[Mode, ...] = ()
            for pick in picks:
                modes += (tuple.__new__(Mode, pick(fields)),)  # in half the time of Mode(*...)
            groups.append(modes)
        verb, labels, problem, slots, scalars, main, has_epilogue, _, _, _ = self._step
        problem = problem.with_groups(*groups)
        if gathered and (grouping := problem.grouping):
            (operand, axis), listed = gathered, [*map(list, shapes)]
            problem = replace(problem, grouping=grouping._replace(source_rows=listed[operand][axis]))
            listed[operand][axis] = by_label[grouping.label]
            shapes = tuple(map(tuple, listed))
        equation = Equation(equation.inputs, equation.output, by_label, shapes)
        step = Step(verb, labels, problem, slots, scalars, main, has_epilogue)
        return Contraction(call, equation, types, result, products), step

    @cached_property
    def _sources(self) -> _Sources:
        """Worked out at the second call, since many equations are met only once."""
        call, equation, _, result, _ = self._contraction
        output, problem = equation.output, self._step.problem
        tensors: dict[str, tuple[Labels, tuple[int, ...]]]
        shapes = (operand.spec.shape for operand in call.operands)
        tensors = dict(zip("ab", zip(equation.inputs, shapes, strict=True), strict=False))
        for role, operand in call.epilogue_inputs.items():
            tensors[role] = labels_of(call, equation, role), operand.spec.shape
        gathered = free = None  # the gathered axis may have any extent
        if call.runs and (grouping := problem.grouping):
            tensors["runs"] = (grouping.by,), call.runs.spec.shape
            if call.rows and (first := gathered_operand(call, equation.inputs)) is not None:
                tensors["rows"] = (grouping.label,), call.rows.spec.shape
                gathered = first, equation.inputs[first].index(grouping.label)
                free = first * len(equation.inputs[0]) + gathered[1]
        tensors["d"] = output, result.shape
        axes = [(role, *mode) for role, tensor in tensors.items() for mode in zip(*tensor, strict=True)]
        given = axes if call.out else axes[: len(axes) - len(output)]

        source: dict[str, int] = {}
        for axis, (_, label, extent) in enumerate(given):
            if extent == equation.extents[label] and axis != free:
                source.setdefault(label, axis)
        first_extent = len(self._labels)
        first_stride = first_extent + len(given)
        stride_at = {(role, label): first_stride + axis for axis, (role, label, _) in enumerate(axes)}

        def picker(mode: Mode) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
            strides = (stride_at[role, mode.label] if mode.stride(role) else -1 for role in ROLES)
            return itemgetter(self._labels.index(mode.label), first_extent + source[mode.label], *strides)

        return _Sources(
            [axis if extent == 1 or axis == free else source[label] for axis, (_, label, extent) in enumerate(given)],
            [source[label] for label in self._labels],
            [source[label] for label in output],
            [list(map(picker, modes)) for modes in (problem.m, problem.n, problem.k, problem.l)],
            gathered,
        )


_recipes: SampledLru[_Recipe] = SampledLru(CAPACITY)


def follow_recipe(call: Call) -> tuple[Contraction, Step] | None:
    """What `parse_call` and `Lowering` would make of the call, if there is a recipe for it."""
    key, extents, strides = _taken_apart(call)
    try:
        recipe = _recipes.by_key.get(key)
    except TypeError:  # a dtype that cannot be hashed
        return None
    if recipe is None:
        return None
    recipe.last_use = _recipes.clock
    return recipe.follow(call, extents, strides)


def keep_recipe(contraction: Contraction, steps: Sequence[Step]) -> None:
    """If these steps would be the same, but for their numbers, at any other extents and strides."""
    call, equation = contraction.call, contraction.equation
    if len(steps) != 1 or not (call.out or call.request.order in (None, "C")):
        return
    problem = steps[0].problem
    has_diagonal = any(len(set(term)) < len(term) for term in equation.inputs)
    # Whether an operand is first summed by itself depends on extents, and so does the factor for a sum of equal terms.
    has_lone_sum = problem.b and not all(mode.a and mode.b for mode in problem.k)
    varying = {label for label, extent in equation.extents.items() if extent > 1}
    has_all_modes = {mode.label for mode in problem.kept + problem.k} == varying
    if has_all_modes and not (has_diagonal or has_lone_sum) and (key := _taken_apart(call)[0]) is not None:
        with suppress(TypeError):
            if key not in _recipes.by_key:
                _recipes.add(key, _Recipe(contraction, steps[0]))


def _taken_apart(call: Call) -> tuple[Hashable, tuple[int, ...], tuple[int, ...]]:
    """Its recipe's key, or None if it can have none; and the extents and the strides of all its arrays' axes.

    Of those, the key has only which extents are 1 and which strides are 0.
    """
    request = call.request
    if len(call.operands) > 2 or call.buffer or request.optimize is not True or request.scales:
        return None, (), ()
    key: list[Any] = [request, call.scaling, call.torch_rules, call.tf32, call.out_overlaps]
    if request.function == "tensordot":
        key.append(repr(request.subscripts))  # an axis of 1.0 equals one of 1, but is a mistake
    arrays = *call.operands, call.c, call.scale_a, call.scale_b, call.out
    if call.runs:
        arrays = *arrays[:-1], call.runs, call.rows, call.out
        key += call.runs.spec.device == "cpu", call.runs.spec.strides, call.rows and call.rows.spec.strides
    extents: tuple[int, ...] = ()
    strides = extents
    for operand in arrays:
        if operand:
            spec, alignment, conjugate, negative = operand
            key += spec.dtype, len(spec.shape), alignment, conjugate, negative
            extents += spec.shape
            strides += spec.strides
        else:
            key.append(None)
    if not extents or 0 in extents or sum(extents) * max(map(abs, strides)) * _LARGEST_ELEMENT > MAX_SPAN:
        return None, (), ()
    return (*key, *map(_exceeds_one, extents), *map(bool, strides)), extents, strides
