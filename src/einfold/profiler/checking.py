"""Checking every element of a result against one computed in double precision."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from .. import dtypes
from ..dtypes import DType
from ..problem import size
from .case import Case
from .machine import Array, Machine

# The most elements of a tensor handled at once. This bounds the temporaries, and leaves at most 24 modes longer than 1
# in a piece, which torch's copy kernels can take.
PIECE = 2**24


@dataclass(frozen=True)
class Verdict:
    """`error` is the worst element's error over what rounding allows it, and infinite for NaN: above 1 is wrong."""

    error: float
    wrong_elements: int
    worst_index: tuple[int, ...]

    @property
    def passed(self) -> bool:
        return self.wrong_elements == 0

    def __str__(self) -> str:
        worst = f"{self.error:.3g} times the tolerance" if math.isfinite(self.error) else "unwritten or not finite"
        return f"{self.wrong_elements} elements wrong; the worst, at {self.worst_index}, is {worst}"


class Reference:
    """The right answer for operands from `machine.random`. Make it once to check any number of results."""

    def __init__(self, machine: Machine, case: Case, a: Array, b: Array) -> None:
        self._machine, self._case = machine, case
        wide = dtypes.complex128 if case.dtype.kind == "complex" else dtypes.float64
        self._expected = machine.full(case.shapes[2], 0, wide)
        for ranges in _pieces(case.terms, {label: range(extent) for label, extent in case.extents.items()}):
            in_a, in_b, in_d = (_index(term, ranges) for term in case.terms)
            self._expected[in_d] += machine.wide_einsum(case.equation, a[in_a], b[in_b])

    def poisoned(self) -> Array:
        """An `out` full of NaN, so that an element left unwritten fails the check."""
        return self._machine.full(self._case.shapes[2], math.nan, self._case.dtype)

    def check(self, result: Array) -> Verdict:
        shape = self._case.shapes[2]
        if tuple(result.shape) != shape:
            raise ValueError(f"The result has shape {tuple(result.shape)}, not {shape}.")
        relative, absolute = tolerances(self._case)
        actual, expected = result.reshape(-1), self._expected.reshape(-1)
        worst, position, wrong = 0.0, 0, 0
        for start in range(0, len(expected), PIECE):
            right = expected[start : start + PIECE]
            errors = abs(actual[start : start + PIECE] - right) / (relative * abs(right) + absolute)
            errors[errors != errors] = math.inf
            wrong += int((errors > 1).sum())
            if (error := float(errors.max())) > worst:
                worst, position = error, start + int(errors.argmax())
        return Verdict(worst, wrong, tuple(map(int, np.unravel_index(position, shape))))


def tolerances(case: Case) -> tuple[float, float]:
    """The relative error allowed for rounding the result, and the absolute error allowed for summing it."""
    terms = size(case.problem.k)
    # Roundings add up as a random walk. Tensor cores, which sum the 16-bit types, truncate: that drifts one way.
    roundings = 16 * math.sqrt(terms) + (terms / 8 if case.dtype.size == 2 else 0)
    typical_sum = math.sqrt(terms)
    return _epsilon(case.dtype), roundings * _epsilon(case.problem.accumulator) * typical_sum


def _epsilon(dtype: DType) -> float:
    return 2**-7 if dtype == dtypes.bfloat16 else float(np.finfo(dtype.name).eps)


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


def _index(term: str, ranges: Mapping[str, range]) -> tuple[object, ...]:
    return (*(slice(ranges[label].start, ranges[label].stop) for label in term), ...)
