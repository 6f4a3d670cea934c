"""Copying a 16-bit operand into the workspace, in a layout that TMA loads well."""

from dataclasses import dataclass, replace
from math import gcd

from ...problem import Element, Mode, Modes, Problem, Role, size
from ..launch import Kernel, Launch, Place
from . import params
from .tiling import Axis, Tiling, by_stride, contiguous_prefix, round_up, without
from .tma import ELEMENT_BYTES, WIDEST_SWIZZLE_ELEMENTS, WORD_ELEMENTS, Span, Spans

_X, _Y, _THREADS = 64, 128, 256
_SHARED_MEMORY = _X * _Y * ELEMENT_BYTES + 2 * (_X + _Y) * 8


@dataclass(frozen=True)
class Packing:
    """A dense layout in which every axis is contiguous. The innermost axis is padded to whole words."""

    role: Role
    rows: Tiling
    k: Tiling
    batch: Tiling
    k_major: bool

    @classmethod
    def choose(cls, role: Role, rows: Tiling, k: Tiling, batch: Tiling) -> "Packing":
        """The widest swizzle wins, and then the way that the operand already runs."""

        def merit(line: Tiling) -> tuple[int, bool]:
            if not line.axes:
                return 0, False
            return gcd(line.axes[0].tile, WIDEST_SWIZZLE_ELEMENTS), line.axes[0].modes[0].stride(role) == 1

        return cls(role, rows, k, batch, k_major=merit(k) >= merit(rows))

    def _placed_axes(self) -> tuple[list[tuple[Axis, int]], int]:
        """Each axis with its stride, innermost first, and the elements in all."""
        first, second = (self.k, self.rows) if self.k_major else (self.rows, self.k)
        placed, stride = [], 1
        for axis in first.axes + second.axes + self.batch.axes:
            placed.append((axis, stride))
            stride *= axis.extent
            if len(placed) == 1:  # long lines start on a cache line
                stride = round_up(stride, WIDEST_SWIZZLE_ELEMENTS if stride >= 512 else WORD_ELEMENTS)
        return placed, stride

    @property
    def bytes(self) -> int:
        return self._placed_axes()[1] * ELEMENT_BYTES

    def spans(self) -> tuple[Spans, Spans, Spans]:
        spans = tuple(Span(axis.extent, stride, axis.tile) for axis, stride in self._placed_axes()[0])
        rows, k = len(self.rows.axes), len(self.k.axes)
        if self.k_major:
            return spans[k : k + rows], spans[:k], spans[k + rows :]
        return spans[:rows], spans[rows : rows + k], spans[rows + k :]

    def launch(self, problem: Problem, origin: Place, to: Place) -> Launch:
        placed, modes = self._placed_axes()[0], []
        for axis, stride in placed:
            for mode in axis.modes:
                modes.append(Mode(mode.label, mode.extent, a=mode.stride(self.role), d=stride))
                stride *= mode.extent
        source = problem.element(self.role)
        assert source is not None
        copy = replace(problem, m=tuple(modes), n=(), k=(), l=(), a=source, b=None, c=None, d=Element(source.dtype))
        x, y, along_y = _directions(copy.m)
        tilings = Tiling.of(_X, (x, _X)), Tiling.of(_Y, (y, _Y))
        ends_in_padding = (y if along_y else x) == copy.m[: len(placed[0][0].modes)]
        packed = params.PackParams(
            x_tiles=params.divisor(tilings[0].tiles),
            reads_words=tilings[0].word("a", copy) == WORD_ELEMENTS,
            writes_words=ends_in_padding or tilings[along_y].word("d", copy) == WORD_ELEMENTS,
            writes_along_y=along_y,
        )
        params.fill_space(packed, tilings, copy)
        return Launch(
            Kernel("pack.cuh", "Pack"),
            bytes(packed),
            places=(origin, None, None, to),
            scalar=problem.scalar,
            scales=False,
            blocks=tilings[0].tiles * tilings[1].tiles,
            threads=_THREADS,
            shared_memory=_SHARED_MEMORY,
        )


def _directions(modes: Modes) -> tuple[Modes, Modes, bool]:
    """Share the modes, given in the copy's order, between X and Y. The flag says that writes run along Y."""
    by_source = by_stride(modes, "a")
    if by_source[0] == modes[0] and (modes[0].extent >= 2 * WORD_ELEMENTS or len(modes) == 1):
        x = contiguous_prefix(contiguous_prefix(modes, "a"), "d")
        return x, without(by_source, x), False
    # Each side takes the modes that lengthen its own runs, in turn, until its tile is full.
    x, y = (), ()
    while rest := without(modes, x + y):
        if size(y) <= size(x) and size(y) < _Y:
            y += rest[:1]
        else:
            x += by_stride(rest, "a")[:1]
    return x, y, True
