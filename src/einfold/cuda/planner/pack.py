"""Copying an operand into the workspace, in a layout that loads well."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd

from ...problem import Element, Mode, Modes, Problem, Role, size
from ..launch import Kernel, Launch, Place
from . import params
from .tiling import WORD_BYTES, Axis, Tiling, by_stride, contiguous_prefix, round_up, without
from .tma import WIDEST_SWIZZLE_ELEMENTS, Span, Spans

_THREADS = 256
_TILES = {2: (64, 128), 4: (64, 64), 8: (32, 64), 16: (32, 32)}  # X and Y, by the size of an element


@dataclass(frozen=True)
class Packing:
    """A dense layout in which every axis is contiguous. The innermost axis is padded to whole sectors."""

    role: Role
    element_size: int
    rows: Tiling
    k: Tiling
    batch: Tiling
    k_major: bool

    @staticmethod
    def suits_k_major(role: Role, rows: Tiling, k: Tiling) -> bool:
        """For TMA the widest swizzle wins, and then the way that the operand already runs."""

        def merit(line: Tiling) -> tuple[int, bool]:
            if not line.axes:
                return 0, False
            return gcd(line.axes[0].tile, WIDEST_SWIZZLE_ELEMENTS), line.axes[0].modes[0].stride(role) == 1

        return merit(k) >= merit(rows)

    @cached_property
    def _placed(self) -> list[tuple[Axis, int]]:
        """Each axis with its stride, innermost first. The last is a stand-in whose stride is the whole size."""
        first, second = (self.k, self.rows) if self.k_major else (self.rows, self.k)
        placed, stride = [], 1
        for axis in first.axes + second.axes + self.batch.axes + (Axis((), 1),):
            placed.append((axis, stride))
            stride *= axis.extent
            if len(placed) == 1:
                line_bytes = stride * self.element_size
                stride = round_up(line_bytes, 128 if line_bytes >= 512 else 32) // self.element_size
        return placed

    @property
    def bytes(self) -> int:
        return self._placed[-1][1] * self.element_size

    def spans(self) -> tuple[Spans, Spans, Spans]:
        spans = tuple(Span(axis.extent, stride, axis.tile) for axis, stride in self._placed[:-1])
        rows, k = len(self.rows.axes), len(self.k.axes)
        if self.k_major:
            return spans[k : k + rows], spans[:k], spans[k + rows :]
        return spans[:rows], spans[rows : rows + k], spans[rows + k :]

    def strides(self) -> dict[Mode, int]:
        """Each mode's stride in the copy, innermost first."""
        strides = {}
        for axis, stride in self._placed:
            for mode in axis.modes:
                strides[mode] = stride
                stride *= mode.extent
        return strides

    def launch(self, problem: Problem, origin: Place, to: Place) -> Launch:
        modes = [Mode(mode.label, mode.extent, a=mode.stride(self.role), d=d) for mode, d in self.strides().items()]
        word, (x_size, y_size) = WORD_BYTES // self.element_size, _TILES[self.element_size]
        source = problem.element(self.role)
        assert source is not None
        copy = replace(problem, m=tuple(modes), n=(), k=(), l=(), a=source, b=None, c=None, d=Element(source.dtype))
        x, y, along_y = _directions(copy.m, word, y_size)
        tilings = Tiling.of(x_size, (x, x_size)), Tiling.of(y_size, (y, y_size))
        ends_in_padding = (y if along_y else x) == copy.m[: len(self._placed[0][0].modes)]
        packed = params.PackParams(
            x_tiles=params.divisor(tilings[0].tiles),
            reads_words=tilings[0].word("a", copy) == word,
            writes_words=ends_in_padding or tilings[along_y].word("d", copy) == word,
            writes_along_y=along_y,
        )
        params.fill_space(packed, tilings, copy)
        return Launch(
            Kernel("pack.cuh", params.template("Pack", self.element_size, x_size, y_size)),
            bytes(packed),
            places=(origin, None, None, to),
            scalar=problem.scalar,
            scales=False,
            blocks=tilings[0].tiles * tilings[1].tiles,
            threads=_THREADS,
            shared_memory=x_size * y_size * self.element_size + 2 * (x_size + y_size) * 8,
        )


def _directions(modes: Modes, word: int, y_size: int) -> tuple[Modes, Modes, bool]:
    """Share the modes, given in the copy's order, between X and Y. The flag says that writes run along Y."""
    by_source = by_stride(modes, "a")
    if by_source[0] == modes[0] and (modes[0].extent >= 2 * word or len(modes) == 1):
        x = contiguous_prefix(contiguous_prefix(modes, "a"), "d")
        return x, without(by_source, x), False
    # Each side takes the modes that lengthen its own runs, in turn, until its tile is full.
    x = y = modes[:0]
    while rest := without(modes, x + y):
        if size(y) <= size(x) and size(y) < y_size:
            y += rest[:1]
        else:
            x += by_stride(rest, "a")[:1]
    return x, y, True
