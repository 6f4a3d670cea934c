"""One contraction to measure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal, get_args

from .. import dtypes
from ..dtypes import DType, is_exact, is_fp8
from ..frontend.type_rules import accumulator_for, promote
from ..problem import ROLES, Activation, Element, Mode, Problem, Role

Scales = Literal["tensor", "vector"]
Precision = Literal["highest", "high"]

_SHORT_NAMES = {
    "e4m3": dtypes.float8_e4m3fn,
    "e5m2": dtypes.float8_e5m2,
    "bf16": dtypes.bfloat16,
    "f16": dtypes.float16,
    "f32": dtypes.float32,
    "f64": dtypes.float64,
    "c64": dtypes.complex64,
    "c128": dtypes.complex128,
}
# torch can do next to nothing with the wider unsigned types.
_DTYPES = {name: dtype for name, dtype in dtypes.BY_NAME.items() if dtype.kind != "uint" or dtype.size == 1}
_RANKS = {"bool": 0, "uint": 1, "int": 1, "float": 2, "complex": 3}

# Letters only, because that is what every peer takes.
_EQUATION = re.compile(r"([a-zA-Z]*)(?:,([a-zA-Z]*))?->([a-zA-Z]*)")

# No device holds a terabyte, and an H100 needs minutes for this many flops in float64.
MAX_BYTES, MAX_FLOPS = 10**12, 10**16


def dtype_named(name: str) -> DType:
    """The type that a user means by a long or short name, in any letter case."""
    if dtype := (_DTYPES | _SHORT_NAMES).get(name.strip().lower()):
        return dtype
    raise ValueError(f"dtype {name!r} is not one of {', '.join(_DTYPES)}.")


@dataclass(frozen=True)
class Case:
    """A contraction of one or two row-major operands into a row-major result, and perhaps an epilogue.

    Cases of one `suite`, `group` and `dtype` share a geometric mean.
    """

    name: str
    equation: str
    extents: Mapping[str, int]
    dtype: DType
    suite: str = ""
    group: str = ""
    b_dtype: DType | None = None
    out_dtype: DType | None = None
    scales: Scales | None = None  # one for each operand, or one for each place along an operand's kept modes
    bias: bool = False  # along the result's last mode
    activation: Activation | None = None
    precision: Precision = "highest"

    def __post_init__(self) -> None:
        self._check_labels()
        self._check_options()
        if self.footprint > MAX_BYTES or self.problem.flops > MAX_FLOPS:
            raise ValueError(f"{self.name} is too large: the limits are {MAX_BYTES:.0e} bytes, {MAX_FLOPS:.0e} flops.")

    @cached_property
    def terms(self) -> tuple[str, ...]:
        """The labels of each operand, then of the result."""
        match = _EQUATION.fullmatch(self.equation)
        terms = tuple(term for term in match.groups() if term is not None) if match else ()
        if not terms or max(map(len, terms)) > 64:
            raise ValueError(
                f"eq {self.equation!r:.80} must be like 'mk,kn->mn' or 'mk->m', with at most 64 letters a tensor."
            )
        return terms

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each operand, then of the result."""
        return [tuple(self.extents[label] for label in term) for term in self.terms]

    @property
    def operand_dtypes(self) -> tuple[DType, ...]:
        return (self.dtype, self.b_dtype or self.dtype)[: len(self.terms) - 1]

    @cached_property
    def result_dtype(self) -> DType:
        """`out_dtype`, or else the operands' type, which is widened for arithmetic on 8-bit numbers."""
        common = promote(self.operand_dtypes, torch_rules=True)
        only_moves = len(self.terms) == 2 and set(self.terms[0]) == set(self.terms[1]) and not self.has_epilogue
        if self.out_dtype or only_moves:
            return self.out_dtype or common
        if any(map(is_fp8, self.operand_dtypes)) and all(dtype.size == 1 for dtype in self.operand_dtypes):
            return dtypes.bfloat16
        if is_exact(common) and (self.scales or self.activation):
            return dtypes.float32
        return accumulator_for(common) if common.size == 1 else common

    @property
    def has_epilogue(self) -> bool:
        return bool(self.scales or self.bias or self.activation)

    @property
    def is_matrix_product(self) -> bool:
        """Whether it is "mk,kn->mn", with either operand perhaps transposed."""
        if len(self.terms) != 3 or any(len(term) != 2 for term in self.terms):
            return False
        a, b, d = self.terms
        return len(set(a + b)) == 3 and set(a) - set(b) == {d[0]} and set(b) - set(a) == {d[1]}

    @property
    def footprint(self) -> int:
        """The bytes that the operands and the result occupy."""
        return self.footprint_at(self.extents)

    def footprint_at(self, extents: Mapping[str, int]) -> int:
        tensors = zip(self.terms, (*self.operand_dtypes, self.result_dtype), strict=True)
        return sum(dtype.size * prod(extents[label] for label in term) for term, dtype in tensors)

    @cached_property
    def tensors(self) -> dict[Role, tuple[str, DType]]:
        """The labels and type of every tensor that the case has, the epilogue's included."""
        *operands, d = self.terms
        tensors: dict[Role, tuple[str, DType]] = {"d": (d, self.result_dtype)}
        roles: tuple[tuple[Role, Role], ...] = (("a", "scale_a"), ("b", "scale_b"))
        for (role, scale), term, dtype in zip(roles, operands, self.operand_dtypes, strict=False):
            tensors[role] = term, dtype
            if self.scales:
                kept = "".join(label for label in d if label in term)
                tensors[scale] = kept if self.scales == "vector" else "", dtypes.float32
        if self.bias:
            tensors["c"] = d[-1:], self.result_dtype
        return tensors

    @cached_property
    def problem(self) -> Problem:
        """The case as the planners see it. Flops, bytes and floors are counted on this."""
        terms = [self.tensors[role][0] if role in self.tensors else "" for role in ROLES]
        modes = [
            Mode(label, extent, *(self._stride(term, label) for term in terms))
            for label, extent in self.extents.items()
        ]
        elements = {role: Element(dtype) for role, (_, dtype) in self.tensors.items()}
        accumulator = accumulator_for(promote(self.operand_dtypes, torch_rules=True))
        return Problem.of(
            [mode for mode in modes if mode.d],
            [mode for mode in modes if not mode.d],
            a=elements["a"],
            b=elements.get("b"),
            c=elements.get("c"),
            d=elements["d"],
            accumulator=accumulator,
            scalar=dtypes.float32 if is_exact(accumulator) and not is_exact(self.result_dtype) else accumulator,
            scale_a=elements.get("scale_a"),
            scale_b=elements.get("scale_b"),
            activation=self.activation,
            tf32=self.precision == "high" and accumulator in (dtypes.float32, dtypes.complex64),
        )

    def epilogue_suits(self, dtype: DType) -> bool:
        return not (dtype.kind == "bool" and self.has_epilogue) and not (dtype.kind == "complex" and self.activation)

    def _stride(self, term: str, label: str) -> int:
        shape = [self.extents[each] for each in term]
        return sum(prod(shape[axis + 1 :]) for axis, each in enumerate(term) if each == label)

    def _check_labels(self) -> None:
        labels, d = "".join(self.terms[:-1]), self.terms[-1]
        for label in d:
            if d.count(label) > 1 or label not in labels:
                raise ValueError(f"output label {label} of {self.equation!r} must appear once, and be in an operand.")
        for label in labels:
            if label not in self.extents:
                raise ValueError(f"label {label} of {self.equation!r} has no extent.")
        for label, extent in self.extents.items():
            if label not in set(labels):
                raise ValueError(f"extent {label!r} is not a label of {self.equation!r}.")
            if type(extent) is not int or not 1 <= extent <= MAX_BYTES:
                raise ValueError(f"extent {label} must be an integer from 1 to {MAX_BYTES:.0e}, not {extent!r:.40}.")

    def _check_options(self) -> None:
        for field, kind in (("scales", Scales), ("activation", Activation), ("precision", Precision)):
            if (value := getattr(self, field)) is not None and value not in get_args(kind):
                raise ValueError(f"{field} {value!r:.40} is not one of {', '.join(get_args(kind))}.")
        if self.b_dtype and len(self.terms) < 3:
            raise ValueError(f"b_dtype is given, but {self.equation!r} has one operand.")
        common, result = promote(self.operand_dtypes, torch_rules=True), self.result_dtype
        if not (self.epilogue_suits(common) and self.epilogue_suits(result)):
            raise ValueError("a bool case takes no scales, bias or activation, and a complex one no activation.")
        least_rank = max(_RANKS[common.kind], _RANKS["float"] if self.scales or self.activation else 0)
        if _RANKS[result.kind] < least_rank or (common.kind == "bool" and result != common):
            raise ValueError(f"out_dtype {result} is the wrong kind of type for this result.")
