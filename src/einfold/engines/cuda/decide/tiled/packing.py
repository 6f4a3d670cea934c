"""Copies through the workspace: of an operand into a layout that loads well, and of the result."""

from dataclasses import dataclass, replace
from math import gcd, inf

from einfold.core.dtypes import DType
from einfold.core.forks import cached_property
from einfold.core.problem import Element, Mode, Modes, Problem, Role, by_stride, size
from einfold.core.rounding import round_up
from einfold.core.values import quick_dataclass
from einfold.engines.cuda import limits
from einfold.engines.cuda.gpu import VECTOR_BYTES, Rates
from einfold.layout.nested import column_major

from .mainloops import Form
from .tiling import Axis, Tiling, contiguous_prefix, without
from .tma import WIDEST_SWIZZLE, Span, Spans

WORKSPACE_ALIGNMENT = 256  # of each part, from the workspace's start
_COPY_TILES = {1: (128, 128), 2: (64, 128), 4: (64, 64), 8: (32, 64), 16: (32, 32)}  # X and Y, by the source's size
MOST_ELEMENTS = limits.MAX_INDEX - 128


@quick_dataclass
class Packing:
    """A dense layout in which every axis is contiguous. The innermost axis is padded to whole sectors."""

    role: Role
    form: Form
    rows: Tiling
    k: Tiling
    batch: Tiling
    k_major: bool

    @staticmethod
    def suits_k_major(role: Role, rows: Tiling, k: Tiling) -> bool:
        """For 16-bit types the widest swizzle wins, and then the way that the operand already runs."""

        def merit(line: Tiling) -> tuple[int, bool]:
            if not line.axes:
                return 0, False
            return gcd(line.axes[0].tile, WIDEST_SWIZZLE // 2), line.axes[0].modes[0].stride(role) == 1

        return merit(k) >= merit(rows)

    @cached_property
    def _placed(self) -> list[tuple[Axis, int]]:
        """Each axis with its stride, innermost first. An empty axis comes last, and its stride is the whole size."""
        first, second = (self.k, self.rows) if self.k_major else (self.rows, self.k)
        axes = first.axes + second.axes + self.batch.axes + (Axis((), 1),)
        line_bytes = axes[0].extent * self.form.dtype.size
        line = round_up(line_bytes, 128 if line_bytes >= 512 else 32) // self.form.dtype.size
        return list(zip(axes, column_major([line, *(axis.extent for axis in axes[1:])]), strict=False))

    @property
    def elements(self) -> int:
        """In one plane."""
        return self._placed[-1][1]

    @property
    def bytes(self) -> int:
        return self.elements * self.form.size

    @property
    def padded_modes(self) -> Modes:
        """Those of `modes` that make up the padded axis."""
        return self.modes[: len(self._placed[0][0].modes)]

    def spans(self) -> tuple[Spans, Spans, Spans, Spans]:
        """Of the rows, K, the batch and the planes."""
        spans = tuple(Span(axis.extent, stride, axis.tile) for axis, stride in self._placed[:-1])
        rows, k, count = len(self.rows.axes), len(self.k.axes), self.form.planes
        planes = (Span(count, self.elements, count),) if count > 1 else ()
        if self.k_major:
            return spans[k : k + rows], spans[:k], spans[k + rows :], planes
        return spans[:rows], spans[rows : rows + k], spans[rows + k :], planes

    def strides(self) -> dict[Mode, int]:
        """Each mode's stride in the copy, innermost first."""
        strides = {}
        for axis, stride in self._placed:
            for mode in axis.modes:
                strides[mode] = stride
                stride *= mode.extent
        return strides

    @cached_property
    def modes(self) -> Modes:
        """With the operand's strides as A's and the copy's as D's."""
        return tuple(Mode(mode.label, mode.extent, a=mode.stride(self.role), d=d) for mode, d in self.strides().items())


@dataclass(frozen=True)
class ResultCopy:
    """The result goes to the workspace in a layout that the tiles suit, and is copied from there.

    A tile holds one element of each batch mode, so where one is innermost in D, every store would be alone. And where
    D and an operand have different innermost modes in one group, a tile cannot give both of them long runs.
    """

    staged: Problem  # with the copy as its D, and not yet fused again
    modes: Modes  # of the copy, as A, and the caller's D
    d: Element
    bytes: int
    moves_batch: bool  # whether that is the reason for it

    @classmethod
    def of(cls, problem: Problem) -> "ResultCopy | None":
        """None if it would gain nothing, and for a problem with groups, scales on its terms or a closing dot."""
        if problem.grouping or problem.term_scales or problem.dot_block:
            return None
        order = by_stride(problem.kept, "d")
        if not (order and size(order) <= MOST_ELEMENTS and (staged_order := _staged_order(problem, order))):
            return None
        modes, stride = {mode: mode for mode in problem.k}, 1
        for mode in staged_order:
            modes[mode], stride = mode._replace(d=stride), stride * mode.extent
        staged = replace(problem.with_modes(modes), d=Element(problem.d.dtype))
        unpacked = tuple(Mode(mode.label, mode.extent, a=modes[mode].d, d=mode.d) for mode in order)
        needed = round_up(problem.bytes_of("d"), WORKSPACE_ALIGNMENT)
        return cls(staged, unpacked, problem.d, needed, order[0] in problem.l)

    def seconds(self, rates: Rates) -> float:
        return copy_seconds(rates, self.modes, self.d.dtype, Form(self.d.dtype))

    def workspace_left(self, limit: float) -> float:
        """For the staged problem. It is negative if the copy does not fit."""
        return limit if limit == inf else (limit - self.bytes) // WORKSPACE_ALIGNMENT * WORKSPACE_ALIGNMENT


def _staged_order(problem: Problem, order: Modes) -> Modes:
    """Of the result's copy, given D's. Both start with the innermost mode. It is empty if D's own is as good."""
    if order[0] in problem.l:
        return tuple(sorted(order, key=lambda mode: mode in problem.l))
    m, n = by_stride(problem.m, "a"), by_stride(problem.n, "b")
    inner, outer = (m, n) if order[0] in m else (n, m)
    return inner + outer + problem.l if inner[0] != order[0] else ()


def ideal_copy_seconds(rates: Rates, bytes_moved: float) -> float:
    return rates.extra_launch_seconds + bytes_moved / (rates.copy_share * rates.bandwidth)


def copy_seconds(rates: Rates, modes: Modes, source: DType, form: Form, padded: Modes = ()) -> float:
    """A block that is mostly past the edges takes about a third as long as a full one."""
    x, y, along_y = copy_tilings(by_stride(modes, "d"), source, form, padded)
    elements = max(size(modes), x.tiles * x.size * y.tiles * y.size / 3)
    seconds = ideal_copy_seconds(rates, elements * (source.size + form.size))
    line = next(iter((y if along_y else x).axes), Axis((), 1)).modes
    if line == padded or _has_whole_vectors(line, form):
        return seconds
    return seconds + size(modes) * form.planes * rates.copied_element_seconds


def copy_tilings(modes: Modes, source: DType, form: Form, padded: Modes = ()) -> tuple[Tiling, Tiling, bool]:
    """The X and Y of pack.cuh's tiles, and whether it writes along Y.

    A line of the `padded` modes has space for its last vector, so it is written in vectors if it is an axis by itself.
    """
    x_size, y_size = (64, 64) if form.planes > 1 else _COPY_TILES[source.size]
    x, y, along_y = _directions(modes, VECTOR_BYTES // form.dtype.size, y_size)
    written, other, other_size = (y, x, x_size) if along_y else (x, y, y_size)
    if len(written) < len(padded) and not _has_whole_vectors(written, form):
        rest = without(other + written, padded)
        if 2 * size(rest) > other_size and not (along_y and x[0] in padded):  # or the reads would lose their runs
            x, y = (rest, padded) if along_y else (padded, rest)
    if 2 * size(x) <= x_size:
        y, x = _lend(y, x, y_size)
    elif 2 * size(y) <= y_size:
        x, y = _lend(x, y, x_size)
    if along_y:
        return Tiling.of(x_size, (x, x_size)), _written_tiling(y, y_size, form, padded), True
    return _written_tiling(x, x_size, form, padded), Tiling.of(y_size, (y, y_size)), False


def _written_tiling(written: Modes, positions: int, form: Form, padded: Modes) -> Tiling:
    line, outer = written[: len(padded)], written[len(padded) :]
    if not (padded and line == padded and outer) or _has_whole_vectors(written, form):
        return Tiling.of(positions, (written, positions))
    tile = min(max(1 << (size(line) - 1).bit_length(), VECTOR_BYTES // form.dtype.size), positions)
    return Tiling.of(positions, (line, tile), (outer, positions // tile))


def _has_whole_vectors(written: Modes, form: Form) -> bool:
    return size(contiguous_prefix(written, "d")) * form.dtype.size % VECTOR_BYTES == 0


def _lend(long: Modes, short: Modes, tile: int) -> tuple[Modes, Modes]:
    """Move what the long side has beyond a whole number of tiles to the short side, to fill its tiles."""
    for index, mode in enumerate(long):
        before = size(long[:index])
        kept = tile // gcd(before, tile)
        if mode.extent > kept and mode.extent % kept == 0:
            outer = Mode(mode.label, mode.extent // kept, a=mode.a * kept, d=mode.d * kept)
            inner = (mode._replace(extent=kept),) if kept > 1 else ()
            return long[:index] + inner, (*short, outer, *long[index + 1 :])
        if before >= 2 * tile:
            return long[:index], short + long[index:]
    return long, short


def _directions(modes: Modes, vector: int, y_size: int) -> tuple[Modes, Modes, bool]:
    """Share the modes, given in the copy's order, between X and Y. The flag says that writes run along Y."""
    if not modes:
        return (), (), False
    by_source = by_stride(modes, "a")
    if by_source[0] == modes[0] and (modes[0].extent >= 2 * vector or len(modes) == 1):
        x = contiguous_prefix(contiguous_prefix(modes, "a"), "d")
        return x, without(by_source, x), False
    # Each side takes the modes that lengthen its own runs, in turn, until its tile is full.
    x = y = modes[:0]
    for_x, for_y, in_x, in_y = list(by_source), list(modes), 1, 1
    while for_y and in_y < y_size:
        if in_y <= in_x:
            for_x.remove(mode := for_y.pop(0))
            y, in_y = (*y, mode), in_y * mode.extent
        else:
            for_y.remove(mode := for_x.pop(0))
            x, in_x = (*x, mode), in_x * mode.extent
    # X goes on as long as the source is contiguous, and then in the copy's order.
    x = max(x, contiguous_prefix((*x, *for_x), "a"), key=len)
    return x + without(modes, x + y), y, True
