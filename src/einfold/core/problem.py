"""The one operation: D[M,N,L] = alpha * sum_K A[M,K,L] * B[N,K,L] + beta * C[M,N,L]."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, Literal, NamedTuple, Self

from .dtypes import DType
from .forks import cached_property
from .values import quick_dataclass

Role = Literal["a", "b", "c", "d", "scale_a", "scale_b"]
ROLES: tuple[Role, ...] = ("a", "b", "c", "d", "scale_a", "scale_b")
EPILOGUE_INPUTS: tuple[Role, ...] = ("c", "scale_a", "scale_b")  # they broadcast against D
SCALES: tuple[Role, ...] = ("scale_a", "scale_b")
_OTHER_OPERAND: dict[Role, Role] = {"a": "b", "b": "a"}

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
Labels = tuple[str, ...]
Shape = tuple[int, ...]

# No kernel gains from more alignment than this, so an address is described by its alignment up to here.
MAX_ALIGNMENT = 16

_elements: dict[tuple[DType, int, bool], Any] = {}


class Equation(NamedTuple):
    """What a call's Problems are lowered from: a label for every mode, and each label's extent after broadcasting."""

    inputs: tuple[Labels, ...]
    output: Labels
    extents: dict[str, int]
    shapes: tuple[Shape, ...]  # of the operands

    @property
    def varying(self) -> tuple[Labels, ...]:
        """Each operand's labels, once each, and without those of extent 1, which are broadcast."""
        return tuple(
            tuple({label: None for label, extent in zip(term, shape, strict=True) if extent != 1})
            for term, shape in zip(self.inputs, self.shapes, strict=True)
        )

    @property
    def shape(self) -> Shape:
        return tuple(map(self.extents.__getitem__, self.output))

    @property
    def summed(self) -> list[str]:
        return [label for label in self.extents if label not in self.output]


class Mode(NamedTuple):
    """An extent and its stride, in elements, in each tensor. The stride is 0 where a tensor lacks the mode."""

    label: str
    extent: int
    a: int = 0
    b: int = 0
    c: int = 0
    d: int = 0
    scale_a: int = 0
    scale_b: int = 0

    def stride(self, role: Role) -> int:
        stride: int = getattr(self, role)
        return stride

    def with_stride(self, role: Role, stride: int) -> "Mode":
        strides = [*self[2:]]
        strides[ROLES.index(role)] = stride
        return Mode(self.label, self.extent, *strides)

    def precedes(self, outer: "Mode", roles: Iterable[Role] = ROLES) -> bool:
        """Whether `outer` carries on where this mode ends, in each of the tensors."""
        if roles is ROLES:  # spelled out, since every call with new extents fuses its modes
            _, extent, a, b, c, d, scale_a, scale_b = self
            return outer[2:] == (a * extent, b * extent, c * extent, d * extent, scale_a * extent, scale_b * extent)
        return all(getattr(outer, role) == getattr(self, role) * self.extent for role in roles)


Modes = tuple[Mode, ...]
UNIT_MODE = Mode("", 1)  # stands in for a group that has none


@dataclass(frozen=True, init=False, eq=False)
class Element:
    """How a tensor's elements are read or written. `alignment` divides the address of its first element.

    Equal ones are one object, as with DType.
    """

    dtype: DType
    alignment: int
    conjugate: bool

    def __new__(cls, dtype: DType, alignment: int = MAX_ALIGNMENT, conjugate: bool = False) -> Self:
        key = dtype, alignment, conjugate
        if key not in _elements:
            made = super().__new__(cls)
            vars(made).update(dtype=dtype, alignment=int(alignment), conjugate=bool(conjugate))
            _elements.setdefault(key, made)
        element: Self = _elements[key]
        return element

    def __reduce__(self) -> tuple[Any, ...]:
        return Element, (self.dtype, self.alignment, self.conjugate)


class Indices(NamedTuple):
    """A vector of int32 or int64. Its stride counts elements."""

    dtype: DType
    stride: int = 1


class Grouping(NamedTuple):
    """The mode `label` is cut into consecutive runs, and each run meets only its own index of the mode `by`.

    `label` is in M, N or K, and `by` is in L, even if their extents are 1. Neither is empty. If `label` is kept, D has
    no stride along `by`. Past the last run the product is then zero, and so is a C that varies along `by`.
    """

    label: str
    by: str
    runs: Indices  # one number for each index of `by`
    are_sizes: bool = False  # or else they are the runs' ends
    on_host: bool = False  # if so, they are contiguous int64 ends, and have been checked
    rows: Indices | None = None  # for each index of `label`, the one to read in the `gathered` tensors
    gathered: tuple[Role, ...] = ()  # an operand, and perhaps its scale
    source_rows: int = 0  # their extent along `label`


class ScaleBlock(NamedTuple):
    """So many indices of a mode share one element of a scale. The mode's stride in the scale steps over them all."""

    role: Role
    label: str
    length: int


@quick_dataclass
class Problem:
    """A contraction with no data. Without `b` it is a permute or a sum of A; without `c`, beta is 0.

    Products are summed in `accumulator`. Alpha and beta are applied in `scalar`, which is at least as wide.
    In full, D = activation(alpha * scale_a * scale_b * sum + beta * C). `tf32` allows f32 operands to be rounded.

    A scale that has a stride in K multiplies each term, and has only modes of its own operand. Only such a scale may
    have `blocks`, and only an engine that `scales_terms` is given one.

    D may have blocks along one mode, of the length that an engine's `dot_width` gave. Each of its elements is then the
    sum of a block's results. Such a problem has a `scale_a`, and no other part of the epilogue.
    """

    m: Modes
    n: Modes
    k: Modes
    l: Modes
    a: Element
    b: Element | None
    c: Element | None
    d: Element
    accumulator: DType
    scalar: DType
    scale_a: Element | None = None
    scale_b: Element | None = None
    activation: Activation | None = None
    tf32: bool = False
    grouping: Grouping | None = None
    blocks: tuple[ScaleBlock, ...] = ()

    @classmethod
    def of(cls, kept: Iterable[Mode], summed: Iterable[Mode], **fields: Any) -> Self:
        """Sort the modes into groups by their strides, so a broadcast counts as absent. Extent-1 modes vanish."""
        return cls(*grouped(kept, summed), **fields)

    @property
    def kept(self) -> Modes:
        return self.m + self.n + self.l

    @property
    def flops(self) -> int:
        real, complex_ = (1, 2) if self.b is None else (2, 8)
        per_term = complex_ if self.accumulator.kind == "complex" else real
        return per_term * size(self.kept + self.k) // (self.group_mode.extent if self.grouping else 1)

    @property
    def term_scales(self) -> tuple[Role, ...]:
        """Those that vary along K."""
        if not (self.scale_a or self.scale_b):
            return ()
        return tuple([role for role in SCALES if self.element(role) and any(mode.stride(role) for mode in self.k)])

    def mode(self, label: str) -> Mode:
        return next(mode for mode in self.kept + self.k if mode.label == label)

    @property
    def ragged_mode(self) -> Mode:
        """The one that its grouping cuts into runs."""
        assert self.grouping
        return self.mode(self.grouping.label)

    @property
    def group_mode(self) -> Mode:
        """The one that has an index for each run."""
        assert self.grouping
        return self.mode(self.grouping.by)

    @property
    def sums_runs(self) -> bool:
        """Whether it has a ragged mode in K."""
        return bool(self.grouping) and self.ragged_mode in self.k

    @property
    def keeps_runs(self) -> bool:
        """Whether it has a ragged mode outside K."""
        return bool(self.grouping) and not self.sums_runs

    @property
    def mean_run(self) -> int:
        return -(-self.ragged_mode.extent // self.group_mode.extent)

    @property
    def blocked_labels(self) -> set[str]:
        """Of the modes that a scale has in blocks."""
        return {block.label for block in self.blocks}

    @property
    def dot_block(self) -> ScaleBlock | None:
        """D's, if it has one."""
        return self.blocks[0] if self.blocks and self.blocks[0].role == "d" else None

    @property
    def may_split_k(self) -> bool:
        return not (self.grouping or self.dot_block)

    def block_length(self, role: Role, mode: Mode) -> int:
        return next((block.length for block in self.blocks if block[:2] == (role, mode.label)), 1)

    @cached_property
    def _bytes_by_role(self) -> Mapping[Role, int]:
        """Kept, since the cost model asks for every candidate."""
        counts = dict.fromkeys(ROLES, 0)
        kept = self.kept
        for role in ROLES:
            if element := getattr(self, role):
                count = element.dtype.size
                for mode in kept + self.k if role in ("a", "b") or role in self.term_scales else kept:
                    if getattr(mode, role) or not mode.extent:
                        count *= -(-mode.extent // self.block_length(role, mode)) if self.blocks else mode.extent
                counts[role] = count
        return counts

    @property
    def bytes(self) -> int:
        """The least traffic: each operand and the result once."""
        return sum(self._bytes_by_role.values())

    def element(self, role: Role) -> Element | None:
        element: Element | None = getattr(self, role)
        return element

    def dtype(self, role: Role) -> DType:
        """The element type of a tensor that the problem has."""
        dtype: DType = getattr(self, role).dtype
        return dtype

    def byte_strides(self, mode: Mode) -> tuple[int, ...]:
        """In each of ROLES."""
        elements = self.a, self.b, self.c, self.d, self.scale_a, self.scale_b
        return tuple([each.dtype.size * stride if each else 0 for each, stride in zip(elements, mode[2:], strict=True)])

    def bytes_of(self, role: Role) -> int:
        return self._bytes_by_role[role]

    def plain(self, d: Element, scalar: DType) -> Self:
        """The bare sum, into a D of this type: no C, scales or activation."""
        groups = self.m, self.n, self.k, self.l
        return type(self)(*groups, self.a, self.b, None, d, self.accumulator, scalar, tf32=self.tf32)

    def without_term_scales(self) -> Self:
        """For what comes after the sum."""
        return replace(self, **dict.fromkeys(self.term_scales)) if self.term_scales else self  # type: ignore[arg-type]

    def with_groups(self, m: Modes, n: Modes, k: Modes, l: Modes) -> Self:
        """As `dataclasses.replace` would give it, in a fifth of the time."""
        types = self.a, self.b, self.c, self.d, self.accumulator, self.scalar, self.scale_a, self.scale_b
        return type(self)(m, n, k, l, *types, self.activation, self.tf32, self.grouping, self.blocks)

    def with_modes(self, replacements: Mapping[Mode, Mode]) -> Self:
        m, n, k, l = (tuple(map(replacements.__getitem__, modes)) for modes in (self.m, self.n, self.k, self.l))
        return self.with_groups(m, n, k, l)

    def fused(self, apart: Collection[str] = ()) -> Self:
        """Merge modes that are adjacent in every tensor, except those labelled in `apart`, and those cut unevenly."""
        if self.grouping or self.blocks:
            apart = {*apart, *(self.grouping or ())[:2], *self.blocked_labels}
        return self.with_groups(fuse(self.m, apart), fuse(self.n, apart), fuse(self.k, apart), fuse(self.l, apart))

    def sum_of_slices(self, partial: Mapping[Mode, Mode], slices: Mode, dtype: DType) -> Self:
        """Adds partial results, which were written through the `partial` modes, and applies the epilogue."""
        kept = tuple([Mode(mode.label, mode.extent, partial[mode].d, 0, *mode[4:]) for mode in self.kept])
        left = self.without_term_scales()
        types = Element(dtype), None, self.c, self.d, dtype, self.scalar, left.scale_a, left.scale_b
        return type(self)(kept, (), (slices,), (), *types, self.activation, self.tf32)

    def swapped(self) -> Self:
        """The same problem with A and B, and so M and N, exchanged."""
        if self.b is None:
            raise ValueError("a problem with one operand cannot be swapped")

        def swap(modes: Modes) -> Modes:
            return tuple([Mode(label, extent, b, a, *others) for label, extent, a, b, *others in modes])

        m, n, k, l = swap(self.n), swap(self.m), swap(self.k), swap(self.l)
        if (grouping := self.grouping) and grouping.gathered:
            grouping = grouping._replace(gathered=tuple([_OTHER_OPERAND.get(role, role) for role in grouping.gathered]))
        rest = self.scale_a, self.scale_b, self.activation, self.tf32, grouping, self.blocks
        return type(self)(m, n, k, l, self.b, self.a, self.c, self.d, self.accumulator, self.scalar, *rest)


def grouped(kept: Iterable[Mode], summed: Iterable[Mode]) -> tuple[Modes, Modes, Modes, Modes]:
    """M, N, K and L, as `Problem.of` sorts them."""
    m: Modes = ()
    n = k = l = m
    for mode in kept:
        if mode.extent == 1:
            continue
        if not mode.b:
            m += (mode,)
        elif mode.a:
            l += (mode,)
        else:
            n += (mode,)
    for mode in summed:
        if mode.extent != 1:
            k += (mode,)
    return m, n, k, l


def size(modes: Iterable[Mode]) -> int:
    count = 1
    for mode in modes:
        count *= mode.extent
    return count


def fuse(modes: Iterable[Mode], apart: Collection[str] = ()) -> Modes:
    """Merge adjacent modes. The result is in order of stride, innermost first, by D and then by A and B."""
    modes = tuple(modes)
    if len(modes) < 2:
        return modes
    merged: list[Mode] = []
    for mode in sorted(modes, key=_stride_order):
        for index, inner in enumerate(merged):
            may_precede = mode.d == inner.d * inner.extent  # most pairs end here
            if may_precede and inner.precedes(mode) and inner.label not in apart and mode.label not in apart:
                merged[index] = Mode(mode.label + inner.label, inner.extent * mode.extent, *inner[2:])
                break
        else:
            merged.append(mode)
    return tuple(merged)


def _stride_order(mode: Mode) -> tuple[int, int, int]:
    return abs(mode.d), abs(mode.a), abs(mode.b)


def by_stride(modes: Iterable[Mode], role: Role) -> Modes:
    """Innermost first in one tensor. Broadcast modes come last."""
    return tuple(sorted(modes, key=lambda mode: abs(getattr(mode, role)) or inf))


def partial_modes(kept: Iterable[Mode], summed: Iterable[Mode]) -> dict[Mode, Mode]:
    """Each mode as a slice of the sum sees it: with no epilogue, and a dense result in this order, innermost first."""
    modes, stride = {mode: mode for mode in summed}, 1
    for mode in kept:
        modes[mode] = Mode(mode.label, mode.extent, mode.a, mode.b, d=stride)
        stride *= mode.extent
    return modes


def span_of(shape: Sequence[int], strides: Sequence[int], element_size: int) -> tuple[int, int]:
    """The offsets, from the first element, of the lowest byte and of the one past the highest."""
    if 0 in shape:
        return 0, 0
    low = high = 0
    for axis, stride in enumerate(strides):
        if stride > 0:
            high += (shape[axis] - 1) * stride
        else:
            low += (shape[axis] - 1) * stride
    return low * element_size, (high + 1) * element_size


def alignment_of(address: int) -> int:
    address |= MAX_ALIGNMENT
    return address & -address
