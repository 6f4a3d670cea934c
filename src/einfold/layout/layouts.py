"""Layouts, which map coordinates to offsets, swizzles, which permute offsets, and CuTe's notation for both."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import wraps
from math import prod
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from einfold.core.forks import cached_property

from .nested import Nested, column_major, depth_of, digits, leaves, nested, require_depth, shaped_like, spelled

MAX_OFFSET = 2**63 - 1
MAX_CHARACTERS = 10_000

_NUMBER = r"_?(-?[0-9]+)"  # C++ marks a static integer with an underscore
_SWIZZLE = r"(?:swizzle|sw|s)\s*<"
_POINTER = r"smem_ptr\[([0-9]{1,4})b\](?:\(unset\))?"
_AFTER = "[o∘]"


@dataclass(frozen=True, init=False)
class Layout:
    """`shape:stride`, in CuTe's sense. The two are nested alike, and the stride defaults to column-major."""

    shape: Nested
    stride: Nested

    def __init__(self, shape: Any, stride: Any = None) -> None:
        shape = nested(shape)
        extents = leaves(shape)
        if max(map(abs, (prod(extents), *extents))) > MAX_OFFSET:
            raise ValueError("a layout's size must be below 2^63.")
        if min(extents, default=1) < 1:
            raise ValueError(f"the shape {spelled(shape)} has an extent below 1.")
        stride = shaped_like(shape, iter(column_major(extents))) if stride is None else nested(stride)
        strides = leaves(stride)
        if max(map(abs, strides), default=0) > MAX_OFFSET:
            raise ValueError("a layout's strides must be below 2^63.")
        if len(strides) != len(extents) or shaped_like(shape, iter(strides)) != stride:
            raise ValueError(f"the stride {spelled(stride)} is not nested like the shape {spelled(shape)}.")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "stride", stride)

    @classmethod
    def of(cls, modes: Iterable["Layout"]) -> "Layout":
        """The layout that has these as its modes."""
        modes = list(modes)
        return cls([mode.shape for mode in modes], [mode.stride for mode in modes])

    @classmethod
    def flat(cls, modes: list[tuple[int, int]]) -> "Layout":
        """From extents with their strides. One pair needs no parentheses, and none gives `1:0`."""
        if len(modes) > 1:
            return cls(*zip(*modes, strict=True))
        return cls(*modes[0]) if modes else cls(1, 0)

    @property
    def leaves(self) -> list[tuple[int, int]]:
        """Each extent with its stride, without the nesting."""
        return list(zip(leaves(self.shape), leaves(self.stride), strict=True))

    @property
    def size(self) -> int:
        return prod(leaves(self.shape))

    @cached_property
    def cosize(self) -> int:
        """The elements from the least offset to the greatest."""
        return 1 + sum((extent - 1) * abs(stride) for extent, stride in self.leaves)

    @property
    def rank(self) -> int:
        return 1 if isinstance(self.shape, int) else len(self.shape)

    @property
    def depth(self) -> int:
        return depth_of(self.shape)

    def __call__(self, *coordinate: Any) -> int:
        """The offset of an index, or of a coordinate in which an index may stand for any mode.

        An index past the end carries on along the last extent, as in CuTe.
        """
        places = _places(nested(coordinate[0] if len(coordinate) == 1 else coordinate), self.shape)
        return sum(map(operator.mul, places, leaves(self.stride)))

    def coordinate(self, index: Any) -> Nested:
        """The coordinate, nested like the shape, that an index stands for. The leftmost extent runs fastest."""
        return shaped_like(self.shape, iter(_places(nested(index), self.shape)))

    def offsets(self) -> list[int]:
        """The offset of every index, in order."""
        found = [0]
        for extent, stride in self.leaves:
            if extent > 1:  # a layout may have thousands of leaves that change nothing
                found = [offset + place * stride for place in range(extent) for offset in found]
        return found

    def __iter__(self) -> Iterator["Layout"]:
        if isinstance(self.shape, int) or isinstance(self.stride, int):
            return iter([self])
        return map(Layout, self.shape, self.stride)

    def __getitem__(self, mode: int | slice) -> "Layout":
        if isinstance(mode, slice):
            return Layout.of(list(self)[mode])
        if not -self.rank <= mode < self.rank:
            raise IndexError(f"{self} has no mode {mode}.")
        return list(self)[mode]

    def __str__(self) -> str:
        return f"{spelled(self.shape)}:{spelled(self.stride)}"

    def __repr__(self) -> str:
        return f"Layout({self.shape}, {self.stride})"


def _places(coordinate: Nested, shape: Nested) -> list[int]:
    if isinstance(coordinate, int):
        if coordinate < 0:
            raise ValueError(f"an index into a layout cannot be negative, as {coordinate} is.")
        return digits(coordinate, leaves(shape))
    if isinstance(shape, int) or len(coordinate) != len(shape):
        raise ValueError(f"the coordinate {spelled(coordinate)} does not fit the shape {spelled(shape)}.")
    return [place for pair in zip(coordinate, shape, strict=True) for place in _places(*pair)]


@dataclass(frozen=True, init=False)
class Swizzle:
    """XORs the B bits from bit M + S into those from bit M. With S < 0, those from M go into those from M - S."""

    bits: int
    base: int
    shift: int

    def __init__(self, B: int, M: int, S: int | None = None) -> None:
        for name, value in ("bits", B), ("base", M), ("shift", B if S is None else S):
            object.__setattr__(self, name, operator.index(value))
        if abs(self.bits) + abs(self.base) + abs(self.shift) > MAX_OFFSET.bit_length():
            raise ValueError(f"a swizzle must stay within an offset's {MAX_OFFSET.bit_length()} bits.")
        if self.bits < 0 or self.base < 0:
            raise ValueError(f"{self} is no swizzle: B and M cannot be negative.")
        if abs(self.shift) < self.bits:
            raise ValueError(f"{self} is no swizzle: |S| must be at least B, or its two fields of bits overlap.")

    def __call__(self, offset: int) -> int:
        if (offset := operator.index(offset)) < 0:
            raise ValueError(f"{self} cannot take the negative offset {offset}.")
        low_field = (1 << self.bits) - 1 << self.base
        return offset ^ (offset >> self.shift & low_field if self.shift >= 0 else (offset & low_field) << -self.shift)

    def __str__(self) -> str:
        return f"Sw<{self.bits},{self.base},{self.shift}>"

    def __repr__(self) -> str:
        return f"Swizzle({self.bits}, {self.base}, {self.shift})"


@dataclass(frozen=True)
class SwizzledLayout:
    """`swizzle(offset + layout(coordinate))`.

    Given `element_bits`, the swizzle acts on the address in bytes, as TMA's does. Offsets still count elements.
    """

    swizzle: Swizzle
    layout: Layout
    offset: int = 0
    element_bits: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.swizzle, Swizzle) and isinstance(self.layout, Layout)):
            raise TypeError("a SwizzledLayout takes a Swizzle, and then a Layout that has no swizzle of its own.")
        if operator.index(self.offset) + sum((extent - 1) * min(by, 0) for extent, by in self.layout.leaves) < 0:
            raise ValueError(f"{self} would swizzle a negative offset.")
        if self.element_bits is not None:
            bits, moved = operator.index(self.element_bits), 8 << self.swizzle.base
            if bits < 1 or moved % bits:
                raise ValueError(
                    f"{self.swizzle} moves {moved} bits together, which is no whole number of {bits}-bit elements."
                )

    @property
    def shape(self) -> Nested:
        return self.layout.shape

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def rank(self) -> int:
        return self.layout.rank

    @property
    def depth(self) -> int:
        return self.layout.depth

    @property
    def _of_elements(self) -> Swizzle:
        """The same swizzle, for offsets in elements."""
        finer = (8).bit_length() - int(self.element_bits or 8).bit_length()
        return Swizzle(self.swizzle.bits, self.swizzle.base + finer, self.swizzle.shift)

    def __call__(self, *coordinate: Any) -> int:
        return self._of_elements(self.offset + self.layout(*coordinate))

    def offsets(self) -> list[int]:
        """The offset of every index, in order."""
        swizzle = self._of_elements
        return [swizzle(self.offset + offset) for offset in self.layout.offsets()]

    def __getitem__(self, mode: int | slice) -> "SwizzledLayout":
        return replace(self, layout=self.layout[mode])

    def __str__(self) -> str:
        pointer = [] if self.element_bits is None else [f"smem_ptr[{self.element_bits}b](unset)"]
        offset = [] if pointer and not self.offset else [self.offset]
        return " o ".join(map(str, (self.swizzle, *pointer, *offset, self.layout)))


AnyLayout = TypeVar("AnyLayout", Layout, SwizzledLayout)
_Rest = ParamSpec("_Rest")


class _Operation(Protocol[_Rest]):
    def __call__(self, layout: AnyLayout, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> AnyLayout: ...


def under_any_swizzle(operation: Callable[Concatenate[Layout, _Rest], Layout]) -> _Operation[_Rest]:
    """Lets an operation take a swizzled layout too. It works on the layout inside, and the swizzle stays."""

    @wraps(operation)
    def either(layout: Any, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> Any:
        if isinstance(layout, SwizzledLayout):
            return replace(layout, layout=operation(layout.layout, *args, **kwargs))
        return operation(plain(layout), *args, **kwargs)

    return either


def plain(layout: object) -> Layout:
    """The argument as a layout with no swizzle. A bare integer n means `n:1`."""
    if isinstance(layout, Layout):
        return layout
    if hasattr(layout, "__index__"):
        return Layout(layout)
    raise TypeError(f"expected a Layout or an integer, not a {type(layout).__name__}.")


def parse(text: str) -> Layout | SwizzledLayout:
    """Read `(4,(2,2)):(_1,(4,8))`, a bare shape, or `Sw<3,4,3> o _0 o ...`. Any other text raises ValueError."""
    if not isinstance(text, str):
        raise TypeError(f"a layout is read from a str, not a {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"a layout can have at most {MAX_CHARACTERS:,} characters, not {len(text):,}.")
    try:
        return _Reader(text).whole()
    except ValueError as error:
        raise ValueError(f"bad layout {_shortened(text, 80)!r}: {_shortened(str(error), 400)}") from None


def _shortened(text: str, most: int) -> str:
    """Without its middle, since a message often ends with the cause."""
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def whole(self) -> Layout | SwizzledLayout:
        layout = self._swizzled() if self._take(_SWIZZLE) else self._layout(self._nested())
        self._expect(r"\Z", "the end")
        return layout

    def _swizzled(self) -> SwizzledLayout:
        bits = self._number()
        self._expect(",", "','")
        swizzle = Swizzle(bits, self._number(), self._number() if self._take(",") else None)
        self._expect(">", "'>'")
        self._expect(_AFTER, "'o'")
        if pointer := self._take(_POINTER):
            self._expect(_AFTER, "'o'")
        offset, shape = 0, self._nested()
        if isinstance(shape, int) and self._take(_AFTER):
            offset, shape = shape, self._nested()
        return SwizzledLayout(swizzle, self._layout(shape), offset, int(pointer[1]) if pointer else None)

    def _layout(self, shape: Nested) -> Layout:
        return Layout(shape, self._nested() if self._take(":") else None)

    def _nested(self, depth: int = 0) -> Nested:
        if not self._take(r"\("):
            return self._number("a whole number or '('")
        require_depth(depth + 1)
        modes = []
        while not self._take(r"\)"):
            modes.append(self._nested(depth + 1))
            self._expect(r",|(?=\))", "',' or ')'")
        return tuple(modes)

    def _number(self, wanted: str = "a whole number") -> int:
        digits = self._expect(_NUMBER, wanted)[1]
        if len(digits.lstrip("-")) > len(str(MAX_OFFSET)):
            raise ValueError(f"a number can have at most {len(str(MAX_OFFSET))} digits.")
        return int(digits)

    def _take(self, pattern: str) -> re.Match[str] | None:
        self._at = len(self._text) - len(self._text[self._at :].lstrip())
        if match := re.compile(pattern, re.IGNORECASE | re.ASCII).match(self._text, self._at):
            self._at = match.end()
        return match

    def _expect(self, pattern: str, wanted: str) -> re.Match[str]:
        if match := self._take(pattern):
            return match
        found = repr(self._text[self._at]) if self._at < len(self._text) else "the end"
        raise ValueError(f"expected {wanted} at character {self._at + 1}, and found {found}.")
