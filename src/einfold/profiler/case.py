"""A case, which is one contraction to measure, and the arrays that it runs on. docs/suites.md describes its fields."""

import cmath
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Literal, NamedTuple, get_args

from einfold.arrays import Array, Operand, Spec
from einfold.arrays.spec import dense_strides
from einfold.core import dtypes
from einfold.core.dtypes import DType, accumulator_for, is_exact, is_fp8, is_inexact
from einfold.core.forks import cached_property
from einfold.core.problem import (
    EPILOGUE_INPUTS,
    MAX_ALIGNMENT,
    ROLES,
    SCALES,
    Activation,
    Element,
    Problem,
    Role,
    span_of,
)
from einfold.core.rounding import ceil_div
from einfold.frontend.call import Call
from einfold.frontend.contraction import parse_call
from einfold.frontend.lowering import Step
from einfold.frontend.planner import lowering_for
from einfold.frontend.request import Number, Request, Scaling, read_scalars
from einfold.frontend.type_rules import promote

from .routing import Routing

Scales = Literal["tensor", "vector"]
Precision = Literal["highest", "high"]
BlockShape = tuple[int, ...]  # a length for each label of an operand

OPERANDS: tuple[Role, ...] = ("a", "b")
DTYPE_FIELDS: dict[Role, str] = {role: f"{role}_dtype" for role in ROLES} | {"a": "dtype", "d": "out_dtype"}

_DTYPES = dtypes.BY_NAME | {
    "e4m3": dtypes.float8_e4m3fn,
    "e5m2": dtypes.float8_e5m2,
    "bf16": dtypes.bfloat16,
    "f16": dtypes.float16,
    "f32": dtypes.float32,
    "f64": dtypes.float64,
    "c64": dtypes.complex64,
    "c128": dtypes.complex128,
}

# Letters only, because that is what every peer takes.
_EQUATION = re.compile(r"([a-zA-Z]*)(?:,([a-zA-Z]*))?->([a-zA-Z]*)")

# No device holds a terabyte, and an H100 needs minutes for this many flops in float64.
MAX_BYTES, MAX_FLOPS = 10**12, 10**16


def dtype_named(name: str) -> DType:
    """The type that a user means by a long or short name, in any letter case."""
    if dtype := _DTYPES.get(name.strip().lower()):
        return dtype
    raise ValueError(f"dtype {name!r:.40} is not one of {', '.join(dtypes.BY_NAME)}.")


def check_limits(name: str, footprint: int, flops: Callable[[], int]) -> None:
    """The flops are counted only if the bytes are within their limit."""
    if footprint > MAX_BYTES or flops() > MAX_FLOPS:
        raise ValueError(f"{name:.80} is too large: the limits are {MAX_BYTES:.0e} bytes, {MAX_FLOPS:.0e} flops.")


@dataclass(frozen=True)
class Case:
    """A call of `contract` without its data.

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
    scales: Scales | None = None  # short for scale_a and scale_b: with no labels, or with each operand's kept ones
    bias: bool = False  # short for a c along the result's last mode
    activation: Activation | None = None
    precision: Precision = "highest"
    c: str | None = None  # its labels, as for each scale
    c_dtype: DType | None = None
    scale_a: str | None = None
    scale_a_dtype: DType | None = None
    scale_b: str | None = None
    scale_b_dtype: DType | None = None
    alpha: complex = 1
    beta: complex | None = None  # 1 if there is a c
    conj: Collection[Role] = ()
    accumulate: DType | None = None
    strides: Mapping[Role, tuple[int, ...]] = field(default_factory=dict)  # in elements; row-major where absent
    alignment: Mapping[Role, int] = field(default_factory=dict)  # in bytes; MAX_ALIGNMENT where absent
    groups: Routing | None = None
    scale_blocks: tuple[BlockShape | None, ...] | None = None  # for each operand, the block that shares a scale

    def __post_init__(self) -> None:
        self._check_labels()
        if self.groups:
            self.groups.check(self.terms, self.extents)
        self._check_scale_blocks()
        self._check_epilogue_labels()
        self._check_options()
        self._check_layouts()
        check_limits(self.name, self.footprint, lambda: self.problem.flops)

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
        return [self.shape_of(role) for role in (*OPERANDS, "d") if role in self.labels]

    def shape_of(self, role: Role, extents: Mapping[str, int] | None = None) -> tuple[int, ...]:
        return tuple(map(self.extents_of(role, extents).__getitem__, self.labels[role]))

    def extents_of(self, role: Role, extents: Mapping[str, int] | None = None) -> dict[str, int]:
        """One tensor's. They differ from the case's, or from those given, if it is gathered or is for blocks."""
        own = dict(extents or self.extents)
        operand = OPERANDS[SCALES.index(role)] if role in self.blocks else role
        if self.groups and self.groups.source_rows and operand == self.gathered:
            label = self.groups.label
            own[label] = ceil_div(self.groups.source_rows * own[label], self.extents[label])
        return own | {label: ceil_div(own[label], length) for label, length in self.blocks.get(role, {}).items()}

    @cached_property
    def blocks(self) -> dict[Role, dict[str, int]]:
        """For each scale of `scale_blocks`, the length of a block along each label."""
        shapes = zip(SCALES, self.terms, self.scale_blocks or (), strict=False)
        return {role: dict(zip(term, shape, strict=True)) for role, term, shape in shapes if shape is not None}

    @cached_property
    def runs(self) -> list[range]:
        """The indices of the ragged label in each group."""
        return self.groups.runs(self.extents) if self.groups else []

    @property
    def gathered(self) -> Role | None:
        """The operand that is read through row indices."""
        if not (self.groups and self.groups.source_rows):
            return None
        return "a" if self.groups.label in self.terms[0] else "b"

    def varies_by_group(self, role: Role) -> bool:
        """Whether C or a plain scale has the label `by`, and the result has not."""
        by = self.groups and self.groups.by
        return bool(by and by in self.labels.get(role, "") and by not in self.terms[-1] and role not in self.blocks)

    def modes_of(self, role: Role) -> str:
        """A label for each mode of the array. C and a plain scale have all of the result's, or none."""
        term = self.labels[role]
        if role not in EPILOGUE_INPUTS or role in self.blocks or not term:
            return term
        return (self.groups.by if self.groups and self.varies_by_group(role) else "") + self.terms[-1]

    @property
    def operand_dtypes(self) -> tuple[DType, ...]:
        return (self.dtype, self.b_dtype or self.dtype)[: len(self.terms) - 1]

    @cached_property
    def result_dtype(self) -> DType:
        """`out_dtype`, or else the operands' type, widened for arithmetic on 8-bit numbers and to suit the epilogue."""
        common = promote(self.operand_dtypes, torch_rules=True)
        only_moves = len(self.terms) == 2 and set(self.terms[0]) == set(self.terms[1]) and not self.has_epilogue
        if self.out_dtype or only_moves:
            return self.out_dtype or common
        factors = [dtypes.BY_NAME[name] for name in self._scaling if name] + [self.c_dtype or common]
        factors += [self._scale_dtype(role) for role in SCALES if role in self.labels]
        if any(dtype.kind == "complex" for dtype in factors):
            return promote([common, dtypes.complex64], torch_rules=True)
        if any(map(is_fp8, self.operand_dtypes)) and all(dtype.size == 1 for dtype in self.operand_dtypes):
            return dtypes.bfloat16
        if is_exact(common) and (self.activation or any(map(is_inexact, factors))):
            return dtypes.float32
        return accumulator_for(common) if common.size == 1 else common

    @property
    def has_epilogue(self) -> bool:
        return bool(self.labels.keys() & EPILOGUE_INPUTS or self.activation or self.alpha != 1)

    @property
    def is_plain(self) -> bool:
        """Whether the equation, the extents and the one dtype say all that there is to say."""
        return self == Case(self.name, self.equation, self.extents, self.dtype, self.suite, self.group)

    @property
    def has_out(self) -> bool:
        """Whether the result has a layout of its own, and so is written to an `out`."""
        return "d" in self.strides or "d" in self.alignment

    @property
    def is_matrix_product(self) -> bool:
        """Whether it is "mk,kn->mn", with either operand perhaps transposed."""
        if len(self.terms) != 3 or any(len(term) != 2 for term in self.terms):
            return False
        a, b, d = self.terms
        return len(set(a + b)) == 3 and set(a) - set(b) == {d[0]} and set(b) - set(a) == {d[1]}

    @property
    def footprint(self) -> int:
        """The bytes that the operands, C and the result occupy, gaps included."""
        return self.footprint_at(self.extents, self.strides)

    def footprint_at(self, extents: Mapping[str, int], strides: Mapping[Role, tuple[int, ...]]) -> int:
        def occupied(role: Role, dtype: DType) -> int:
            shape = self.shape_of(role, extents)
            low, high = span_of(shape, strides[role], 1) if role in strides else (0, prod(shape))
            return (high - low) * dtype.size

        return sum(occupied(role, dtype) for role, (_, dtype) in self.tensors.items() if role not in SCALES)

    @property
    def flops(self) -> int:
        """Rows past the last group take none."""
        if not self.groups:
            return self.problem.flops
        return self.problem.flops * self.runs[-1].stop // self.extents[self.groups.label]

    @property
    def bytes(self) -> int:
        """The least traffic. It reads nothing for an empty group, and no operand's rows past the last group."""
        if not (self.groups or self.blocks):
            return self.problem.bytes
        read = dict(self.extents)
        if self.groups:
            read |= {self.groups.label: self.runs[-1].stop, self.groups.by: sum(map(bool, self.runs))}

        def moved(role: Role, term: str, dtype: DType) -> int:
            is_whole = role == "d" or (role == "c" and not self.varies_by_group(role))
            needed, own = self.extents if is_whole else read, self.extents_of(role)
            lengths, strides = self.blocks.get(role, {}), self.strides.get(role, [1] * len(term))
            varying = {label for label, stride in zip(term, strides, strict=True) if stride}
            return dtype.size * prod(min(ceil_div(needed[x], lengths.get(x, 1)), own[x]) for x in varying)

        return sum(moved(role, *tensor) for role, tensor in self.tensors.items() if role != "c" or self.scalars[1])

    @cached_property
    def labels(self) -> dict[Role, str]:
        """Those of every tensor that the case has, the epilogue's included."""
        *operands, d = self.terms
        labels: dict[Role, str | None] = {**dict(zip(OPERANDS, operands, strict=False)), "d": d}
        labels |= {"c": d[-1:] if self.bias else self.c, "scale_a": self.scale_a, "scale_b": self.scale_b}
        for role, term in zip(SCALES, operands if self.scales else (), strict=False):
            labels[role] = "".join(label for label in d if label in term and self.scales == "vector")
        labels |= {role: "".join(lengths) for role, lengths in self.blocks.items()}
        return {role: term for role, term in labels.items() if term is not None}

    @cached_property
    def tensors(self) -> dict[Role, tuple[str, DType]]:
        """The labels and type of each."""
        types = dict(zip(OPERANDS, self.operand_dtypes, strict=False))
        types |= {"c": self.c_dtype or self.result_dtype, "d": self.result_dtype}
        return {role: (term, types.get(role) or self._scale_dtype(role)) for role, term in self.labels.items()}

    def operand(self, role: Role, device: str = "cpu") -> Operand:
        """A tensor as `contract` gets it."""
        term, dtype = self.tensors[role]
        shape = list(self.shape_of(role))
        strides = list(self.strides.get(role, dense_strides(shape)))
        if (modes := self.modes_of(role)) != term:
            axes = [term.find(label) for label in modes]
            shape, strides = ([values[axis] if axis >= 0 else 1 for axis in axes] for values in (shape, strides))
        alignment = min(self.alignment.get(role, MAX_ALIGNMENT), MAX_ALIGNMENT)
        return Operand(Spec(shape, dtype, strides=strides, device=device), alignment, self.conjugates(role))

    def call(self, device: str = "cpu") -> Call:
        """As the front end sees it, with torch's tensors and an `out`."""
        given = {role: self.operand(role, device) for role in self.labels}
        request = Request("contract", self.equation, accumulate=self.accumulate, activation=self.activation)
        operands = tuple(given[role] for role in OPERANDS if role in given)
        extras = given.get("c"), given.get("scale_a"), given.get("scale_b"), given["d"]
        call = Call(request, operands, *extras, scaling=self._scaling, torch_rules=True, tf32=self.precision == "high")
        if self.blocks:
            scales = [(self.labels[x], tuple(self.blocks[x].items())) if x in self.blocks else None for x in SCALES]
            call = call._replace(request=call.request._replace(scales=tuple(scales)))
        return self.groups.added_to(call, self.extents) if self.groups else call

    @cached_property
    def problem(self) -> Problem:
        """The case as the planners see it. One with groups or block scales is as an H100's planner does."""
        return next(step.problem for step in self._lowered(presum=False) if step.main)

    @property
    def as_stored(self) -> Problem:
        """`problem` with the operands' own types, which set the floor. Its own may be wider copies that are scaled."""
        elements: dict[str, Any] = dict(zip(OPERANDS, map(Element, self.operand_dtypes), strict=False))
        return replace(self.problem, **elements)

    @property
    def steps(self) -> list[Problem]:
        """What `contract` runs: `problem` alone, unless it first sums an operand, or prepares a scale."""
        return [step.problem for step in self._lowered(presum=True)]

    @property
    def scalars(self) -> tuple[Number, Number]:
        """Alpha and beta, as integers where they are whole."""
        return read_scalars(self.alpha, self.beta, "c" in self.labels)[:2]

    def conjugates(self, role: Role) -> bool:
        return role in self.conj and self.tensors[role][1].kind == "complex"

    def retyped(self, types: Mapping[Role, DType]) -> "Case":
        """With these types for its tensors, and the default one for any other."""
        fields: dict[str, Any] = {name: types.get(role) for role, name in DTYPE_FIELDS.items()}
        return replace(self, **fields)

    def epilogue_suits(self, dtype: DType) -> bool:
        if dtype.kind == "complex":
            return not self.activation
        if dtype.kind == "bool" and (self.has_epilogue or self.groups):
            return False
        return not any(number.imag for number in self.scalars)

    @property
    def _scaling(self) -> Scaling:
        return read_scalars(self.alpha, self.beta, "c" in self.labels)[-1]

    def _scale_dtype(self, role: Role) -> DType:
        return (self.scale_a_dtype if role == "scale_a" else self.scale_b_dtype) or dtypes.float32

    def _lowered(self, presum: bool) -> list[Step]:
        try:
            call = self.call("h100" if self.groups or self.blocks else "cpu")
            return lowering_for(call)(parse_call(call), {}, presum=presum).steps
        except TypeError as error:
            raise ValueError(str(error)) from None

    def _check_labels(self) -> None:
        labels, d = "".join(self.terms[:-1]), self.terms[-1]
        if self.groups and self.groups.by in set(d):  # the one label that the result may have alone
            labels += self.groups.by
        for label in d:
            if d.count(label) > 1 or label not in labels:
                raise ValueError(f"output label {label} of {self.equation!r} must appear once, and be in an operand.")
        for label in labels:
            if label not in self.extents:
                raise ValueError(f"label {label} of {self.equation!r} has no extent.")
        for label, extent in self.extents.items():
            if label not in set(labels):
                raise ValueError(f"extent {label!r:.40} is not a label of {self.equation!r}.")
            if type(extent) is not int or not 1 <= extent <= MAX_BYTES:
                raise ValueError(f"extent {label} must be an integer from 1 to {MAX_BYTES:.0e}, not {extent!r:.40}.")

    def _check_epilogue_labels(self) -> None:
        d, (label, by) = self.terms[-1], self.groups[:2] if self.groups else ("", "")
        for role in EPILOGUE_INPUTS:
            term = "" if role in self.blocks else self.labels.get(role, "")
            if len(set(term) & set(d + by)) != len(term):
                choices = f"the result {d!r}" + f" or {by}" * (by not in d)
                raise ValueError(f"{role} {term!r:.40} must be labels of {choices}, each at most once.")
            if self.varies_by_group(role) and label in term:
                raise ValueError(f"{role} {term!r} cannot have both {by} and {label}.")

    def _check_scale_blocks(self) -> None:
        if self.scale_blocks is None:
            return
        if len(self.terms) != 3 or len(self.scale_blocks) != 2:
            raise ValueError("scale_blocks needs two operands, and a block or null for each, as in [null, [1, 128]].")
        for role, term, shape in zip(SCALES, self.terms, self.scale_blocks, strict=False):
            if shape is None:
                continue
            if len(shape) != len(term) or any(type(each) is not int or not 1 <= each <= MAX_BYTES for each in shape):
                raise ValueError(
                    f"scale_blocks must have an integer from 1 to {MAX_BYTES:.0e} for each label of {term!r}, "
                    f"not {list(shape)!r:.80}."
                )
            if len(set(term)) != len(term):
                raise ValueError(f"scale_blocks does not go with the repeated label of {term!r}.")
            if self.scales or getattr(self, role) is not None:
                raise ValueError(f"scale_blocks stands for {role}: give one or the other.")
            if self._scale_dtype(role).kind != "float":
                raise ValueError(f"{role}_dtype must be a real float, for scale_blocks.")

    def _check_options(self) -> None:
        for name, kind in (("scales", Scales), ("activation", Activation), ("precision", Precision)):
            if (value := getattr(self, name)) is not None and value not in get_args(kind):
                raise ValueError(f"{name} {value!r:.40} is not one of {', '.join(get_args(kind))}.")
        if self.bias and self.c is not None:
            raise ValueError("bias is short for a c: give one or the other.")
        if self.scales and (self.scale_a, self.scale_b) != (None, None):
            raise ValueError("scales is short for scale_a and scale_b: give one or the other.")
        if self.b_dtype and len(self.terms) < 3:
            raise ValueError(f"b_dtype is given, but {self.equation!r} has one operand.")
        for role in EPILOGUE_INPUTS:
            if getattr(self, DTYPE_FIELDS[role]) and role not in self.labels:
                raise ValueError(f"{role}_dtype is given, but there is no {role}.")
        if not all(map(cmath.isfinite, self.scalars)):
            raise ValueError("alpha and beta must be finite.")

    def _check_layouts(self) -> None:
        by_field: dict[str, Collection[Any]] = {"strides": self.strides, "alignment": self.alignment, "conj": self.conj}
        for name, roles in by_field.items():
            choices = [role for role in self.labels if (name, role) != ("conj", "d")]
            for role in roles:
                if role not in choices:
                    raise ValueError(f"{name} names {role!r:.40}, which is not one of {', '.join(choices)}.")
        for role, strides in self.strides.items():
            term = self.labels[role]
            if len(strides) != len(term) or any(type(each) is not int or abs(each) > MAX_BYTES for each in strides):
                raise ValueError(
                    f"strides of {role} must be an integer within {MAX_BYTES:.0e} for each label of {term!r}, "
                    f"not {strides!r:.80}."
                )
        for role, alignment in self.alignment.items():
            if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
                raise ValueError(f"alignment of {role} must be a power of two, in bytes, not {alignment!r:.40}.")


class Inputs(NamedTuple):
    """A case's arrays. Their modes are those of `Case.modes_of`."""

    operands: tuple[Array, ...]
    c: Array = None
    scale_a: Array = None
    scale_b: Array = None
    out: Array = None  # where every contestant writes, if the case lays out its result
    is_filled: bool = False  # with the caller's values, whose size is then unknown
    ends: Array = None  # of the groups
    rows: Array = None

    def mapped(self, function: Callable[[Array], Array]) -> "Inputs":
        """With the function applied to each array that is read."""
        c, scale_a, scale_b = (None if x is None else function(x) for x in (self.c, self.scale_a, self.scale_b))
        return self._replace(operands=tuple(map(function, self.operands)), c=c, scale_a=scale_a, scale_b=scale_b)

    def gathered(self, case: Case) -> "Inputs":
        """With a copy of the chosen rows in place of the operand that they are from."""
        if not (case.groups and (role := case.gathered)):
            return self
        operands, position = list(self.operands), OPERANDS.index(role)
        operands[position] = along(operands[position], case.labels[role].index(case.groups.label), self.rows)
        return self._replace(operands=tuple(operands), rows=None)

    def factors(self, case: Case) -> list[Array]:
        """The operands, conjugated where the case says so."""
        return [x.conj() if case.conjugates(role) else x for role, x in zip(OPERANDS, self.operands, strict=False)]

    def finish(self, case: Case, total: Array) -> Array:
        """Apply alpha, the scales and C, with the arrays' own operators."""
        alpha, beta = case.scalars
        for factor in (None if alpha == 1 else alpha, self.scale_a, self.scale_b):
            if factor is not None:
                total = total * factor
        return total + (self.c if beta == 1 else beta * self.c) if beta else total


def along(array: Array, axis: int, index: Any) -> Array:
    return array[(*[slice(None)] * axis, index)]
