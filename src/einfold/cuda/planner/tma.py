"""Whether TMA can load an operand's tiles, and with what map."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, prod
from operator import sub
from typing import Any, NamedTuple

from ...layout import Layout, zipped_divide
from ...layout.nested import leaves
from ...problem import ROLES, Role, size
from ...rounding import ceil_div
from ..launch import Place, TensorMap
from ..swizzles import SWIZZLES
from . import params
from .tiling import WORD_BYTES, Tiling, contiguous_prefix

WIDEST_SWIZZLE, WIDEST_BOX = max(SWIZZLES), 256
# The last of a map's five dimensions has a stride of one word, and carries every mode that lies outside the tile.
CARRY = 4


class Span(NamedTuple):
    """An axis, or a piece of one, that is evenly spaced in the operand."""

    extent: int
    stride: int
    tile: int


Spans = tuple[Span, ...]


def spans_of(tiling: Tiling, role: Role) -> Spans | None:
    """The tiling as one operand sees it, or None if some tile is not a box there."""
    spans = []
    for modes, tile in tiling.axes:
        while modes:
            piece = contiguous_prefix(modes, role)
            modes = modes[len(piece) :]
            extent = size(piece)
            if not modes or extent % tile == 0:
                spans.append(Span(extent, piece[0].stride(role), tile))
                tile = 1
            elif tile % extent == 0:
                spans.append(Span(extent, piece[0].stride(role), extent))
                tile //= extent
            else:
                return None
    return tuple(spans)


@dataclass(frozen=True)
class Boxes:
    """An operand's tile as slabs: `lines` lines, each one swizzle wide, along K or along the rows."""

    rows: Spans
    k: Spans
    batch: Spans
    k_major: bool
    lines: int
    element_size: int

    @classmethod
    def find(
        cls, rows: Spans, k: Spans, batch: Spans, planes: Spans, shape: tuple[int, int], element_size: int
    ) -> "Boxes | None":
        """`shape` is the tile's rows and depth. Planes follow each other in shared memory, as slabs do."""
        k_major, word = bool(k) and k[0].stride == 1, WORD_BYTES // element_size
        line = k if k_major else rows
        if not line or line[0].stride != 1 or line[0].tile % word or prod(span.tile for span in k) != shape[1]:
            return None
        first, slab = line[0], gcd(line[0].tile, WIDEST_SWIZZLE // element_size)
        spare_dimensions = CARRY - sum(span.tile > 1 for span in rows + k + planes)
        if first.tile > slab and first.extent % slab == 0 and spare_dimensions > 0:
            # A dimension of its own for the slabs lets one box hold them all.
            line = (Span(slab, 1, slab), Span(first.extent // slab, slab, first.tile // slab), *line[1:])
        rows, k = (rows, line + planes) if k_major else (line + planes, k)
        spans = rows + k + batch
        others = [span for span in spans if span is not line[0]]
        boxes = cls(rows, k, batch, k_major, shape[0] if k_major else shape[1], element_size)
        fits = (
            spare_dimensions >= 0
            and all(
                span.stride % word == 0 and (span.tile > 1) <= span.stride < 2**40 // element_size for span in others
            )
            and all(span.tile <= WIDEST_BOX for span in others)
            and sum((span.extent - 1) * span.stride for span in spans if span.tile == 1) // word < params.MAX_INDEX
            and len(spans) <= params.MAX_MOVES
            and boxes.count <= params.MAX_BOXES
        )
        return boxes if fits else None

    @property
    def along(self) -> Spans:
        return tuple(span for span in (self.k if self.k_major else self.rows) if span.tile > 1)

    @property
    def across(self) -> Spans:
        return tuple(span for span in (self.rows if self.k_major else self.k) if span.tile > 1)

    @property
    def slab_elements(self) -> int:
        return gcd((self.k if self.k_major else self.rows)[0].tile, WIDEST_SWIZZLE // self.element_size)

    @property
    def run_elements(self) -> int:
        """The contiguous elements of a tile, over all its slabs."""
        run = 1
        for span in self.along:
            if span.stride != run:
                break
            run *= min(span.tile, span.extent)
        return run

    @property
    def width(self) -> int:
        return self.slab_elements * self.element_size

    @property
    def count(self) -> int:
        """One box can hold every slab if the slabs are full and the contiguous span is no wider than one."""
        along = self.along
        if along[0].tile == self.slab_elements and prod(span.tile for span in self.across) == self.lines:
            return 1
        return prod(span.tile for span in along) // self.slab_elements

    def encode(self, role: Role, multicast: bool, place: Place, tile_at: int) -> tuple[Any, TensorMap]:
        """For a tile that lies so many bytes into each stage."""
        dimensions = self.along[:1] + self.across + self.along[1:]
        box, corners = self._cut(dimensions, multicast)
        tile_bytes = prod(box) * len(corners) * self.element_size
        packed = params.TmaParams(
            role=ROLES.index(role), boxes=len(corners), tile_bytes=tile_bytes, multicast=multicast
        )
        packed.box_bits = (ceil_div(len(corners), 1 + multicast) - 1).bit_length()
        for index, (corner, shared_at) in enumerate(corners):
            packed.box[index] = params.Box(corner, (tile_at + shared_at) // 16)

        word = WORD_BYTES // self.element_size
        moves: list[Any] = []
        ends = []
        for spans in self.rows, self.k, self.batch:
            moves += _moves(spans, dimensions, word)
            ends.append(len(moves))
        packed.moves[: len(moves)] = moves
        packed.row_moves_end, packed.k_moves_end, packed.l_moves_end = ends

        untiled = [span for span in self.rows + self.k + self.batch if span.tile == 1]
        carried = sum((span.extent - 1) * span.stride for span in untiled) // word
        unused = (Span(1, word, 1),) * (CARRY - len(dimensions))
        dimensions += (*unused, Span(carried + 1, word, 1))
        return packed, TensorMap(
            place,
            extents=tuple(span.extent for span in dimensions),
            strides=tuple(span.stride * self.element_size for span in dimensions[1:]),
            box=(*box, *[1] * (len(dimensions) - len(box))),
            swizzle=self.width,
            promotion=256 if self.run_elements * self.element_size >= 256 else 128,
            element_size=self.element_size,
        )

    def _cut(self, dimensions: Spans, multicast: bool) -> tuple[list[int], list[tuple[tuple[int, ...], int]]]:
        """The box's sizes, and each box's corner in the tile with its offset in shared memory."""
        box = [self.slab_elements, *(span.tile for span in dimensions[1:])]
        if self.count > 1:
            box[1 + len(self.across) :] = [1] * (len(self.along) - 1)
            tile = Layout([span.tile for span in dimensions])
            _, boxes = zipped_divide(tile, box)
            corners = [tuple(leaves(tile.coordinate(start))) for start in boxes.offsets()]
            return box, [(corner, slab * self.lines * self.width) for slab, corner in enumerate(corners)]
        half_bytes = prod(box) * self.element_size // 2
        if multicast and len(box) > 1 and box[-1] % 2 == 0 and half_bytes % (8 * self.width) == 0:
            box[-1] //= 2
            return box, [((), 0), ((*[0] * (len(box) - 1), box[-1]), half_bytes)]
        return box, [((), 0)]


def _moves(spans: Spans, dimensions: Spans, word: int) -> Iterator[Any]:
    """Each span's step through the map, less the way back for the span before it, which has just wrapped."""
    period, way_back = 1, [0] * (CARRY + 1)
    for span in spans:
        if (count := ceil_div(span.extent, span.tile)) > 1:
            step = [span.tile * (span is dimension) for dimension in dimensions] + [0] * (CARRY - len(dimensions))
            step.append(span.stride // word if span.tile == 1 else 0)
            yield params.Move(params.divisor(period), tuple(map(sub, step, way_back)))
            period, way_back = period * count, [distance * count for distance in step]
