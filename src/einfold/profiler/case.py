"""One contraction to measure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod

from .. import dtypes
from ..dtypes import DType
from ..problem import Element, Mode, Problem

_SHORT_NAMES = {
    "bf16": dtypes.bfloat16,
    "f16": dtypes.float16,
    "f32": dtypes.float32,
    "f64": dtypes.float64,
    "c64": dtypes.complex64,
    "c128": dtypes.complex128,
}
_DTYPES = {dtype.name: dtype for dtype in _SHORT_NAMES.values()}

# Letters only, because that is what every peer takes.
_EQUATION = re.compile(r"([a-zA-Z]*),([a-zA-Z]*)->([a-zA-Z]*)")

# No device holds a terabyte, and an H100 needs minutes for this many flops in float64.
MAX_BYTES, MAX_FLOPS = 10**12, 10**16


def dtype_named(name: str) -> DType:
    """The type that a user means by a long or short name, in any letter case."""
    if dtype := (_DTYPES | _SHORT_NAMES).get(name.strip().lower()):
        return dtype
    raise ValueError(f"dtype {name!r} is not one of {', '.join(_DTYPES)}.")


@dataclass(frozen=True)
class Case:
    """A contraction of two row-major operands into a row-major result, all of one type.

    Cases of one `suite`, `group` and `dtype` share a geometric mean.
    """

    name: str
    equation: str
    extents: Mapping[str, int]
    dtype: DType
    suite: str = ""
    group: str = ""

    def __post_init__(self) -> None:
        a, b, d = self.terms
        for label in d:
            if d.count(label) > 1 or label not in a + b:
                raise ValueError(f"output label {label} of {self.equation!r} must appear once, and be in an operand.")
        for label in a + b:
            if label not in self.extents:
                raise ValueError(f"label {label} of {self.equation!r} has no extent.")
        for label, extent in self.extents.items():
            if label not in set(a + b):
                raise ValueError(f"extent {label!r} is not a label of {self.equation!r}.")
            if type(extent) is not int or not 1 <= extent <= MAX_BYTES:
                raise ValueError(f"extent {label} must be an integer from 1 to {MAX_BYTES:.0e}, not {extent!r:.40}.")
        if self.footprint > MAX_BYTES or self.problem.flops > MAX_FLOPS:
            raise ValueError(f"{self.name} is too large: the limits are {MAX_BYTES:.0e} bytes, {MAX_FLOPS:.0e} flops.")

    @cached_property
    def terms(self) -> tuple[str, str, str]:
        """The labels of A, of B and of the result."""
        match = _EQUATION.fullmatch(self.equation)
        if match is None or max(map(len, match.groups())) > 64:
            raise ValueError(f"eq {self.equation!r:.80} must be like 'mk,kn->mn', with at most 64 letters a tensor.")
        return match[1], match[2], match[3]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of A, of B and of the result."""
        return [tuple(self.extents[label] for label in term) for term in self.terms]

    @property
    def footprint(self) -> int:
        """The bytes that the operands and the result occupy."""
        return self.dtype.size * sum(map(prod, self.shapes))

    @cached_property
    def problem(self) -> Problem:
        """The case as the planners see it. Flops, bytes and floors are counted on this."""
        a, b, d = self.terms
        modes = [
            Mode(label, extent, a=self._stride(a, label), b=self._stride(b, label), d=self._stride(d, label))
            for label, extent in self.extents.items()
        ]
        element = Element(self.dtype)
        accumulator = dtypes.float32 if self.dtype.size == 2 else self.dtype
        kept, summed = [mode for mode in modes if mode.d], [mode for mode in modes if not mode.d]
        return Problem.of(
            kept, summed, a=element, b=element, c=None, d=element, accumulator=accumulator, scalar=accumulator
        )

    def _stride(self, term: str, label: str) -> int:
        shape = [self.extents[each] for each in term]
        return sum(prod(shape[axis + 1 :]) for axis, each in enumerate(term) if each == label)
