"""The combinations of values that a command's flags span, and the case that each one asks for."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple, cast

from einfold.arrays.spec import fortran_strides
from einfold.core import dtypes
from einfold.core.config import REDUCTIONS
from einfold.core.problem import Role
from einfold.profiler.case import Case

from .values import MAX_ROWS, Counted, Layout, Tensor, Type, integers, scalars, spelled, tensors, types

FAMILIES_BY_CLASS = {"tensorop": ("wgmma", "mma.sync", "direct"), "simt": ("fma", "streaming", "general")}
TILE_FLAGS = ("cta_m", "cta_n", "cta_k")
_GEMM_ONLY = ("m", "n", "k", "batch_count", "lda", "ldb", "ldc", "ldd")
_DEFAULT_EXTENT = "1024"
MAX_CHARACTERS = 100_000  # of one list

_Values = list[Any] | Counted[Any]

_DEFAULT_TYPE = Type(dtypes.float16)
_GEMM_LAYOUTS: Mapping[str, Layout] = {"A": "row", "B": "column", "C": "column", "D": "column"}
_PARTNERS = {"A": "B", "B": "A", "C": "D", "D": "C"}


def names_among(choices: Sequence[str], text: str) -> list[str]:
    names = [name.strip() for name in text.lower().split(",")]
    for name in names:
        if name not in choices:
            raise ValueError(f"{name!r:.40} is not one of {', '.join(choices)}.")
    return names


# The flags that take lists, in the order in which cutlass_profiler varies them: the first changes fastest.
AXES: Mapping[str, Callable[[str], _Values]] = {
    **dict.fromkeys("mnk", integers),
    "dtype": types,
    **dict.fromkeys("ABCD", tensors),
    **dict.fromkeys(("lda", "ldb", "ldc", "ldd"), integers),
    **dict.fromkeys(("alpha", "beta"), scalars),
    "split_k_mode": partial(names_among, REDUCTIONS),
    **dict.fromkeys(("split_k_slices", "batch_count"), integers),
    "op_class": partial(names_among, tuple(FAMILIES_BY_CLASS)),
    "accum": types,
    **dict.fromkeys(("cta_m", "cta_n", "cta_k", "cluster_m", "cluster_n", "stages"), integers),
}


class SweepPoint(NamedTuple):
    """One combination. A key of `extents` is one label, or several that share the value."""

    equation: str | None  # None for a GEMM
    extents: Mapping[str, int]
    flags: Mapping[str, Any]

    def extent_of_each_label(self) -> dict[str, int]:
        return {label: extent for labels, extent in self.extents.items() for label in labels}


@dataclass(frozen=True)
class Space:
    equation: str | None
    extents: Mapping[str, Sequence[int]]
    flags: Mapping[str, Sequence[Any]]

    @classmethod
    def of(cls, equation: str | None, extents: str | None, texts: Mapping[str, str], seed: int = 0) -> "Space":
        """From the text of each flag in AXES that was given. Raises ValueError, naming the flag at fault."""
        if equation is None and extents is not None:
            raise ValueError("--extents needs an equation, such as 'mk,kn->mn'.")
        if equation is None:
            texts = {**dict.fromkeys("mnk", _DEFAULT_EXTENT), **texts}
        elif misplaced := [name for name in _GEMM_ONLY if name in texts]:
            raise ValueError(f"--{misplaced[0]} is for a GEMM, not for {equation!r:.40}. An equation takes --extents.")
        rows = 1

        def read(flag: str, reader: Callable[[str], _Values], text: str) -> _Values:
            nonlocal rows
            if len(text) > MAX_CHARACTERS:
                raise ValueError(f"{flag}: a list can have at most {MAX_CHARACTERS:,} characters, not {len(text):,}.")
            try:
                values = integers(text, f"{seed}{flag}") if reader is integers else reader(text)
            except ValueError as error:
                raise ValueError(f"{flag}: {error}") from None
            if (rows := rows * len(values)) > MAX_ROWS:
                raise ValueError(f"{flag} brings the sweep to {rows:,} rows. The limit is {MAX_ROWS:,}.")
            return values

        sizes = {labels: read(f"--extents {labels}", integers, text) for labels, text in by_labels(extents).items()}
        flags = {name: read(f"--{name}", reader, texts[name]) for name, reader in AXES.items() if name in texts}
        if _asks_for_every_type(flags):
            flags["dtype"] = read("the type *", types, "*")
        if equation is None:
            sizes = {label: flags.pop(label) for label in "mnk"}
        else:
            equation = "".join(equation.split())
            _check_equation(equation, sizes, flags)
        _check_tensors(flags)
        return cls(equation, *({name: list(values) for name, values in axes.items()} for axes in (sizes, flags)))

    def __len__(self) -> int:
        return math.prod(map(len, [*self.extents.values(), *self.flags.values()]))

    def __iter__(self) -> Iterator[SweepPoint]:
        for backwards in product(*reversed([*self.extents.values(), *self.flags.values()])):
            extents = dict(zip(self.extents, reversed(backwards[len(self.flags) :]), strict=True))
            flags = dict(zip(self.flags, reversed(backwards[: len(self.flags)]), strict=True))
            yield SweepPoint(self.equation, extents, flags)

    def name_of(self, number: int, point: SweepPoint) -> str:
        """Its number, and the values that tell it from the others."""
        swept = [
            f"{name}={_shown(value)}"
            for axes, values in ((self.extents, point.extents), (self.flags, point.flags))
            for name, value in values.items()
            if len(axes[name]) > 1 or (len(self) == 1 and axes is self.extents)
        ]
        return " ".join([f"#{number}", *swept])

    @property
    def widest_name(self) -> str:
        def widest(axes: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
            return {name: max(values, key=lambda value: len(_shown(value))) for name, values in axes.items()}

        return self.name_of(len(self), SweepPoint(self.equation, widest(self.extents), widest(self.flags)))


def _shown(value: object) -> str:
    return spelled(value) if isinstance(value, complex) else str(value)


def by_labels(extents: str | None) -> dict[str, str]:
    """From `m=64,128,n=32` or `abc=96 ijk=20`."""
    before, *pieces = re.split(r"(?<![a-zA-Z])([a-zA-Z]+) *=", extents or "")
    if before.strip():
        raise ValueError(f"--extents {extents!r:.60} must be like m=64,128,n=32:256:32, or abc=96 for three labels.")
    labels = "".join(pieces[::2])
    if repeated := next((label for label in labels if labels.count(label) > 1), None):
        raise ValueError(f"--extents gives {repeated} twice.")
    return {labels: text.strip(", ") for labels, text in zip(pieces[::2], pieces[1::2], strict=True)}


def _asks_for_every_type(flags: Mapping[str, _Values]) -> bool:
    """A `*` takes its type from the other operand or from --dtype, if either has one."""
    operands: list[Tensor] = [*flags.get("A", ()), *flags.get("B", ())]
    return "dtype" not in flags and bool(operands) and not any(tensor.type for tensor in operands)


def _check_equation(equation: str, sizes: Mapping[str, object], flags: Mapping[str, _Values]) -> None:
    probe = Case("it", equation, dict.fromkeys("".join(sizes), 1), dtypes.float32)
    if "B" in flags and len(probe.terms) < 3:
        raise ValueError(f"--B is given, but {equation!r} has one operand.")
    if 0 < len(flags.keys() & TILE_FLAGS) < 3:
        raise ValueError("with an equation, --cta_m, --cta_n and --cta_k go together.")
    for name in "ABCD":
        if any(tensor.leading for tensor in flags.get(name, ())):
            raise ValueError(f"--{name}: a leading dimension is for a GEMM, not for an equation.")


def _check_tensors(flags: Mapping[str, _Values]) -> None:
    for name in "ABCD":
        given: list[Tensor] = list(flags.get(name, ()))
        if name != "C" and any(tensor.is_void for tensor in given):
            raise ValueError(f"--{name}: only C can be void.")
        if f"ld{name.lower()}" in flags and any(tensor.leading for tensor in given):
            raise ValueError(f"--{name} and --ld{name.lower()} both give a leading dimension.")
    if "dtype" in flags and "A" in flags and any(tensor.type for tensor in flags["A"]):
        raise ValueError("--dtype and --A both give A's type.")


def tensors_at(point: SweepPoint) -> dict[str, Tensor]:
    """A, B, C and D, with what the flags leave open filled in, except for a result's type that none names."""
    flags = point.flags
    given = {name: cast(Tensor, flags.get(name, Tensor())) for name in _PARTNERS}
    given = {name: x._replace(leading=flags.get(f"ld{name.lower()}", x.leading)) for name, x in given.items()}

    def completed(name: str) -> Tensor:
        own, partner = given[name], given[_PARTNERS[name]]
        default_layout = "row" if point.equation else _GEMM_LAYOUTS[name]
        if name in "AB":
            element = own.type or flags.get("dtype") or partner.type or _DEFAULT_TYPE
            return own._replace(type=element, layout=own.layout or default_layout)
        layout = own.layout or partner.layout or default_layout
        leading = own.leading or (partner.leading if partner.layout in (None, layout) else None)
        return own._replace(type=own.type or partner.type, layout=layout, leading=leading)

    return {name: completed(name) for name in given}


def case_at(point: SweepPoint, name: str) -> Case:
    """Raises ValueError if there is no such problem."""
    flags, (a, b, c, d) = point.flags, tensors_at(point).values()
    extents = point.extent_of_each_label()
    if (batch := flags.get("batch_count", 1)) > 1:
        extents["l"] = batch
    equation = point.equation or ("lmk,lkn->lmn" if batch > 1 else "mk,kn->mn")
    operands, result = equation.split("->")
    roles: tuple[Role, ...] = ("a", "b")
    laid_out = {role: (term, x) for role, term, x in zip(roles, operands.split(","), (a, b), strict=False)}
    laid_out["d"] = result, d
    if beta := flags.get("beta", 0):
        if c.is_void:
            raise ValueError("--beta must be 0 with a void C.")
        laid_out["c"] = result, c
    strides = {}
    for role, (term, tensor) in laid_out.items():
        shape = [extents[label] for label in term]
        if not point.equation:
            strides[role] = _gemm_strides(role, tensor, shape)
        elif tensor.layout == "column":
            strides[role] = fortran_strides(shape)
    assert a.type and b.type
    is_tf32 = a.type.is_tf32 or b.type.is_tf32
    return Case(
        name,
        equation,
        extents,
        a.type.dtype,
        suite=kind_of(point.equation),
        group="TF32" if is_tf32 else "",
        b_dtype=b.type.dtype if "b" in laid_out else None,
        out_dtype=d.type.dtype if d.type else None,
        precision="high" if is_tf32 else "highest",
        c=result if beta else None,
        c_dtype=c.type.dtype if beta and c.type else None,
        alpha=flags.get("alpha", 1),
        beta=beta or None,
        accumulate=flags["accum"].dtype if "accum" in flags else None,
        strides=strides,
    )


def kind_of(equation: str | None) -> str:
    """cutlass_profiler's OperationKind, which is also in the names of its files."""
    return "contraction" if equation else "gemm"


def _gemm_strides(role: Role, tensor: Tensor, shape: list[int]) -> tuple[int, ...]:
    *batch, rows, columns = shape
    lines, length = (rows, columns) if tensor.layout == "row" else (columns, rows)
    leading = tensor.leading or length
    if leading < length:
        raise ValueError(f"--ld{role} is {leading}, but a {tensor.layout} of {role.upper()} has {length} elements.")
    return *[lines * leading] * len(batch), *((leading, 1) if tensor.layout == "row" else (1, leading))
