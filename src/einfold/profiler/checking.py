"""Checking every element of a result.

A case's result is compared with a `Reference` in double precision. A tuning candidate's is compared with the untuned
schedule's, in `GuardedBuffers`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from einfold.arrays import Array
from einfold.core import dtypes
from einfold.core.dtypes import DType, is_exact, is_inexact
from einfold.core.problem import (
    EPILOGUE_INPUTS,
    MAX_ALIGNMENT,
    ROLES,
    SCALES,
    Element,
    Indices,
    Problem,
    Role,
    size,
    span_of,
)
from einfold.core.rounding import round_up
from einfold.engines.protocol import Addresses
from einfold.frontend.request import as_type
from einfold.testing import Comparison, Run, Tolerances, compare, fill_integers, fill_normal, fill_uniform, tolerances

from .case import OPERANDS, Case, Inputs, along
from .inputs import INTEGER_LIMIT, blank
from .machine import Machine
from .quantised import dequantised
from .routing import near_even_sizes, random_rows, stored_extent

if TYPE_CHECKING:  # it imports torch
    from .cuda_machine import CudaMachine

# The most elements of a tensor handled at once. This bounds the temporaries, and leaves at most 24 modes longer than 1
# in a piece, which torch's copy kernels can take.
PIECE = 2**24

_GUARD_BYTES = 256  # on each side of a tensor
_POISON = 0xFF  # a NaN in every float type
_LARGEST_INTEGER = 8  # in a guarded buffer


class Verdict(NamedTuple):
    fault: str = ""  # what is wrong, in one line. It is empty if nothing is.
    error: float | None = None  # the worst element's, over its tolerance

    @classmethod
    def of(cls, comparison: Comparison) -> Self:
        return cls("" if comparison.passed else " ".join(str(comparison).splitlines()), comparison.worst_error)


class Reference:
    """The right answer for `random_inputs`. Make it once to check any number of results."""

    def __init__(self, machine: Machine, case: Case, inputs: Inputs) -> None:
        self._machine, self._case = machine, case
        accumulator, scalar, result = case.problem.accumulator, case.problem.scalar, case.result_dtype
        magnitude = _magnitude(machine, case, inputs)
        if case.blocks:
            inputs = dequantised(machine, case, inputs, dtypes.widest_float(accumulator))
        total = self._sum(inputs.gathered(case))
        if is_exact(accumulator):
            total = machine.convert(total, accumulator)  # it wraps
        wide = dtypes.int64 if is_exact(scalar) else dtypes.widest_float(scalar)
        epilogue = inputs._replace(operands=(), c=inputs.c if case.problem.c else None)
        epilogue = epilogue.mapped(lambda array: machine.convert(array, wide))
        total = self._for_each_row(epilogue, wide).finish(case, machine.convert(total, wide))
        if is_exact(scalar):
            total = machine.convert(machine.convert(total, scalar), result if is_exact(result) else dtypes.float64)
        elif scalar.kind == "complex" and result.kind != "complex":
            total = total.real  # only the accumulator was complex
        self._expected = machine.activate(case.activation, total) if case.activation else total
        self._is_truncated = is_inexact(scalar) and is_exact(result)
        rounded_to = scalar if is_exact(result) else result
        self._tolerances = _tolerances(case.problem, case.operand_dtypes, rounded_to, magnitude)

    def _sum(self, inputs: Inputs) -> Array:
        machine, case = self._machine, self._case
        accumulator = case.problem.accumulator
        total_dtype = dtypes.int64 if is_exact(accumulator) else dtypes.widest_float(accumulator)
        total = machine.full(case.shapes[-1], 0, total_dtype)
        by = case.groups.by if case.groups else ""
        for ranges in (piece for product in _products(case) for piece in _pieces(case.terms, product)):
            *in_operands, in_result = (_index(term, ranges, by) for term in case.terms)
            parts = tuple(operand[index] for operand, index in zip(inputs.operands, in_operands, strict=True))
            # float64 holds a piece's sum of integers exactly.
            factors = (machine.convert(part, dtypes.widest_float(accumulator)) for part in Inputs(parts).factors(case))
            total[in_result] += machine.convert(machine.einsum(case.equation.replace(by, ""), *factors), total_dtype)
        return total

    def _for_each_row(self, epilogue: Inputs, dtype: DType) -> Inputs:
        """What varies by group is repeated for each of a group's rows, and is zero past the last group."""
        case, spread = self._case, {}
        for role in filter(case.varies_by_group, EPILOGUE_INPUTS):
            if case.groups and (by_group := getattr(epilogue, role)) is not None:
                shape, axis = list(by_group.shape[1:]), case.terms[-1].index(case.groups.label)
                shape[axis] = case.extents[case.groups.label]
                spread[role] = self._machine.full(tuple(shape), 0, dtype)
                for values, run in zip(by_group, case.runs, strict=True):
                    along(spread[role], axis, slice(run.start, run.stop))[...] = values
        return epilogue._replace(**spread)

    def poisoned(self) -> Array:
        """An `out` of the case's layout that is wrong everywhere, so that an element left unwritten fails the check."""
        machine, dtype = self._machine, self._case.result_dtype
        out = blank(machine, self._case.operand("d"))
        if dtype == dtypes.bool_:
            out[...] = self._expected == 0
        elif is_exact(dtype):
            out[...] = machine.convert(machine.convert(self._expected, dtypes.int64) + 2**6, dtype)
        elif dtype == dtypes.float8_e4m3fn:  # whose NaN is right for a value that is too large
            values = machine.full(self._case.shapes[-1], math.nan, dtypes.float32)
            values[abs(self._expected) > _largest(dtype) / 2] = 0
            out[...] = machine.convert(values, dtype)
        return out

    def check(self, result: Array, allowed: Tolerances | None = None, dump: Path | None = None) -> Comparison:
        """Floats may be `allowed` other tolerances. Those hold against the answer as rounded to the result's type."""
        dtype, (rtol, atol) = self._case.result_dtype, self._tolerances
        if allowed and is_inexact(dtype):
            rounded = self._machine.convert(self._expected, dtype)
            return compare(result, rounded, rtol=allowed.rtol, atol=allowed.atol, dump=dump)
        if self._is_truncated:
            result, atol = self._untruncated(result), atol + (dtype != dtypes.bool_)
        comparison = compare(result, self._expected, rtol=rtol, atol=atol)
        if comparison.non_finite and dtype.kind == "float":
            result = self._without_overflow(result)
        elif comparison.passed or not dump:
            return comparison
        return compare(result, self._expected, rtol=rtol, atol=atol, dump=dump)

    def _untruncated(self, result: Array) -> Array:
        """The floats nearest to the expected ones that a result of integers could have wrapped around from."""
        convert, dtype, expected = self._machine.convert, self._case.result_dtype, self._expected
        if dtype == dtypes.bool_:
            return expected * result + (result & (expected == 0))
        whole, signed = convert(expected, dtypes.int64), dtypes.BY_NAME[dtype.name.removeprefix("u")]
        return convert(whole + convert(convert(result, dtypes.int64) - whole, signed), dtypes.float64)

    def _without_overflow(self, result: Array) -> Array:
        """With the expected value wherever that is too large for the type, and the result is what it converts to."""
        convert, dtype, (rtol, atol) = self._machine.convert, self._case.result_dtype, self._tolerances
        actual = convert(result, dtypes.float64).reshape(-1) + 0  # a copy
        expected = self._expected.reshape(-1)
        is_like_infinity = (abs(actual) == math.inf) & ((actual > 0) == (expected > 0))
        has_overflowed = actual != actual if dtype == dtypes.float8_e4m3fn else is_like_infinity
        excused = has_overflowed & (abs(expected) * (1 + rtol) + atol > _largest(dtype))
        actual[excused] = expected[excused]
        return actual.reshape(result.shape)


class GuardedBuffers:
    """Random data for a problem, on which the tuner runs its candidates. The caller's arrays are never touched.

    Each tensor is a flat buffer that spans its strides, at the problem's alignment and no better. D's buffer is
    compared whole, with its gaps and the guard bytes at each end, so a write outside D fails the check. A grouped
    problem has groups of these `sizes`, or near-even ones.
    """

    def __init__(self, machine: "CudaMachine", problem: Problem, sizes: Sequence[int] | None = None) -> None:
        self._machine, self._problem = machine, problem
        self._buffers: dict[Role, Array] = {}
        self._addresses = dict.fromkeys(ROLES, 0)
        for role in ROLES:
            if element := problem.element(role):
                self._allocate(role, element)
        self._vectors: list[Array] = []
        self._grouping_addresses = self._allocate_grouping(sizes)
        self._workspace = self._bytes(0)
        self._expected: Array = None
        # Results near 1 cannot overflow a narrow D.
        integers = sum(is_exact(element.dtype) for element in (problem.a, problem.b) if element)
        alpha = 1 if is_exact(problem.scalar) else 1 / math.sqrt(size(problem.k)) / _LARGEST_INTEGER**integers
        self.scalars = as_type(alpha, problem.scalar), as_type(int(problem.c is not None), problem.scalar)

    def addresses(self, workspace_size: int) -> Addresses:
        """A launcher's table, with a new workspace of this size."""
        self._workspace = self._bytes(workspace_size)
        return *self._addresses.values(), self._workspace.data_ptr(), *self._grouping_addresses

    def expect(self, run: Run) -> None:
        """Take this run's result as the right one."""
        self._expected = self._result_of(run).clone()

    def check(self, run: Run) -> Verdict:
        problem, view = self._problem, self._machine.reinterpret
        result, dtype = self._result_of(run), problem.d.dtype
        if view(result, dtypes.int64).equal(view(self._expected, dtypes.int64)):
            return Verdict()
        rtol, atol = _tolerances(problem, [element.dtype for element in (problem.a, problem.b) if element], dtype, 1)
        actual, expected = (view(each, dtypes.uint8 if is_exact(dtype) else dtype) for each in (result, self._expected))
        return Verdict.of(compare(actual, expected, rtol=2 * rtol, atol=2 * atol))  # both are rounded

    def _result_of(self, run: Run) -> Array:
        self._workspace.fill_(_POISON)
        self._buffers["d"].fill_(_POISON)
        run()
        return self._buffers["d"]

    def _allocate(self, role: Role, element: Element) -> None:
        modes = self._problem.kept + self._problem.k
        shape = [stored_extent(self._problem, role, mode) for mode in modes]
        low, high = span_of(shape, [mode.stride(role) for mode in modes], element.dtype.size)
        origin = _GUARD_BYTES - low + low % _GUARD_BYTES + element.alignment % MAX_ALIGNMENT
        buffer = self._buffers[role] = self._bytes(round_up(origin + high + _GUARD_BYTES, _GUARD_BYTES))
        self._addresses[role] = buffer.data_ptr() + origin
        if role == "d":
            return
        values, seed = self._machine.reinterpret(buffer, element.dtype), ROLES.index(role)
        if is_exact(element.dtype):
            fill_integers(values, -_LARGEST_INTEGER, _LARGEST_INTEGER, seed=seed)
        elif role in SCALES:
            fill_uniform(values, 0.5, 1, seed=seed)
        else:
            fill_normal(values, seed=seed)

    def _allocate_grouping(self, sizes: Sequence[int] | None) -> Addresses:
        if not (grouping := self._problem.grouping):
            return ()
        extent, count = self._problem.ragged_mode.extent, self._problem.group_mode.extent
        sizes = near_even_sizes(extent, count) if sizes is None else sizes
        runs = self._vector(sizes if grouping.are_sizes else np.cumsum(sizes), grouping.runs, grouping.on_host)
        return runs, self._vector(random_rows(extent, grouping.source_rows), grouping.rows) if grouping.rows else 0

    def _vector(self, values: ArrayLike, form: Indices, on_host: bool = False) -> int:
        """The address of the values, with that type and stride. With a stride of 0 they are all the least."""
        import torch

        numbers, step = np.array(values, form.dtype.name), abs(form.stride)
        memory = np.full((len(numbers) - 1) * step + 1, numbers.min())
        if step:
            memory[:: form.stride] = numbers
        self._vectors.append(torch.from_numpy(memory).to("cpu" if on_host else self._machine.device))
        return int(self._vectors[-1][-1 if form.stride < 0 else 0 :].data_ptr())

    def _bytes(self, count: int) -> Array:
        return self._machine.full((count,), _POISON, dtypes.uint8)


def _tolerances(problem: Problem, operands: Sequence[DType], result: DType, magnitude: float) -> Tolerances:
    terms, summed_in = size(problem.k), problem.scalar if is_exact(problem.accumulator) else problem.accumulator
    return tolerances(result, terms, magnitude=magnitude, operands=operands, accumulate=summed_in, tf32=problem.tf32)


def _magnitude(machine: Machine, case: Case, inputs: Inputs) -> float:
    """The typical size of what is added up."""
    summed, (alpha, beta) = case.extents.keys() - case.terms[-1], case.scalars
    terms = max((math.prod(len(product[x]) for x in summed) for product in _products(case)), default=1)

    def spread(role: Role, array: Array) -> tuple[float, float]:
        """The root mean square and the mean."""
        dtype = case.tensors[role][1]
        if not inputs.is_filled or role in SCALES:
            return INTEGER_LIMIT if is_exact(dtype) else 1, 0
        wide = machine.convert(array, dtypes.widest_float(dtype))
        return float((abs(wide) ** 2).mean()) ** 0.5, float(abs(wide.mean()))

    sizes, means = zip(*map(spread, OPERANDS, inputs.operands), strict=True)
    scales = math.prod(spread(role, None)[0] for role in SCALES if role in case.labels)
    total = abs(alpha) * scales * (math.sqrt(terms) * math.prod(sizes) + terms * math.prod(means))
    return float(max(total, abs(beta) * spread("c", inputs.c)[0] if beta else 0))


def _largest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.name).max)  # type: ignore[no-untyped-call]


def _products(case: Case) -> Iterator[Mapping[str, range]]:
    """The range of each label: in the whole product, or in that of each group that has rows."""
    whole = {label: range(extent) for label, extent in case.extents.items()}
    if not case.groups:
        yield whole
        return
    for group, run in enumerate(case.runs):
        if run:
            yield whole | {case.groups.label: run, case.groups.by: range(group, group + 1)}


def _pieces(terms: tuple[str, ...], ranges: Mapping[str, range]) -> Iterator[Mapping[str, range]]:
    """Halve the longest mode of the largest tensor, kept or summed, until no tensor is larger than a piece."""

    def elements(term: str) -> int:
        return math.prod(len(ranges[label]) for label in term)

    largest = max(terms, key=elements)
    if elements(largest) <= PIECE:
        yield ranges
        return
    label = max(largest, key=lambda label: len(ranges[label]))
    middle = len(ranges[label]) // 2
    for half in (ranges[label][:middle], ranges[label][middle:]):
        yield from _pieces(terms, {**ranges, label: half})


def _index(term: str, ranges: Mapping[str, range], dropped: str) -> tuple[object, ...]:
    return (*(ranges[x].start if x == dropped else slice(ranges[x].start, ranges[x].stop) for x in term), ...)
