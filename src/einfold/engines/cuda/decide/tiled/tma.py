"""Whether TMA can load an operand's tiles, and in what boxes."""

from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

from einfold.core.problem import Role, size
from einfold.core.rounding import round_up
from einfold.engines.cuda import limits
from einfold.engines.cuda.gpu import SECTOR_BYTES, VECTOR_BYTES

from .mainloops import SWIZZLES
from .tiling import Tiling, contiguous_prefix

WIDEST_SWIZZLE, WIDEST_BOX = max(SWIZZLES), 256
# The last of a map's five dimensions has a stride of one vector, and carries every mode that lies outside the tile.
CARRY = 4
_LINES_IN_SWIZZLE = 8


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
        if len(modes) == 1:
            spans.append(Span(modes[0].extent, getattr(modes[0], role), tile))
            continue
        while modes:
            piece = contiguous_prefix(modes, role)
            modes = modes[len(piece) :]
            extent = size(piece)
            if not modes or extent % tile == 0:
                spans.append(Span(extent, getattr(piece[0], role), tile))
                tile = 1
            elif tile % extent == 0:
                spans.append(Span(extent, getattr(piece[0], role), extent))
                tile //= extent
            else:
                return None
    return tuple(spans)


def trimmed(lines: Spans) -> Spans:
    """With no more lines than one tile needs. TMA takes several times as long to fill one with zeros as to load it."""
    last = max((index for index, span in enumerate(lines) if span.tile > 1), default=None)
    if last is None or (needed := round_up(lines[last].extent, _LINES_IN_SWIZZLE)) >= lines[last].tile:
        return lines
    return *lines[:last], lines[last]._replace(tile=needed), *lines[last + 1 :]


def suits_tma(tiling: Tiling, role: Role, element_size: int) -> bool:
    """Whether TMA could take this group so, whatever the other group does."""
    spans = spans_of(tiling, role)
    if spans and any(span.stride == 1 for span in spans):
        first = spans[0]
        is_one_vector = first.extent == first.tile == VECTOR_BYTES // element_size  # such lines may be joined
        return first.stride == 1 and (is_one_vector or first.tile * element_size % SECTOR_BYTES == 0)
    return spans is not None


@dataclass(slots=True)
class Boxes:
    """An operand's tile as slabs: `lines` lines, each one swizzle wide, along K or along the rows.

    Lines of one vector have no swizzle. If they follow each other in the operand, several are *joined* into one.
    """

    rows: Spans
    k: Spans
    batch: Spans
    k_major: bool
    lines: int
    element_size: int
    along: Spans  # those of a line that a tile has several positions of
    across: Spans  # and the same of the other group
    slab_elements: int
    count: int
    swizzle: int  # its width in bytes

    @classmethod
    def find(
        cls,
        rows: Spans,
        k: Spans,
        batch: Spans,
        planes: Spans,
        shape: tuple[int, int],
        element_size: int,
        *,
        may_join: bool = False,
    ) -> "Boxes | None":
        """`shape` is the tile's rows and depth. Planes follow each other in shared memory, as slabs do."""
        k_major, vector = bool(k) and k[0].stride == 1, VECTOR_BYTES // element_size
        line, others, lines = (k, rows, shape[0]) if k_major else (rows, k, shape[1])
        if not line or line[0].stride != 1 or line[0].tile % vector or _positions(k) != shape[1]:
            return None
        first, slab = line[0], gcd(line[0].tile, WIDEST_SWIZZLE // element_size)
        swizzle = slab * element_size
        if may_join and first.extent == first.tile == vector and others and others[0].stride == vector:
            extent, _, tile = others[0]
            joined = gcd(extent, tile, WIDEST_SWIZZLE // VECTOR_BYTES)
            slab, lines = vector * joined, lines // joined
            first = Span(slab, 1, slab)
            line, others = (first, *line[1:]), (Span(extent // joined, slab, tile // joined), *others[1:])
        line += planes
        along, across = _cut(line), _cut(others)
        spare_dimensions = CARRY - len(along) - len(across)
        if first.tile > slab and first.extent % slab == 0 and spare_dimensions > 0:
            # A dimension of its own for the slabs lets one box hold them all.
            slabs = Span(slab, 1, slab), Span(first.extent // slab, slab, first.tile // slab)
            line, along = slabs + line[1:], slabs + along[1:]
        # One box can hold every slab if the slabs are full and the contiguous span is no wider than one.
        count = 1 if along[0].tile == slab and _positions(across) == lines else _positions(along) // slab
        outer, carried = line[1:] + others + batch, 0
        for extent, stride, tile in outer:
            if stride % vector or tile > WIDEST_BOX or not (tile > 1) <= stride < 2**40 // element_size:
                return None
            carried += (extent - 1) * stride * (tile == 1)
        fits = len(outer) < limits.MAX_MOVES and count <= limits.MAX_BOXES and carried // vector < limits.MAX_INDEX
        if spare_dimensions < 0 or not fits:
            return None
        rows, k = (others, line) if k_major else (line, others)
        return cls(rows, k, batch, k_major, lines, element_size, along, across, slab, count, swizzle)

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


def _cut(spans: Spans) -> Spans:
    return tuple([span for span in spans if span.tile > 1])


def _positions(spans: Spans) -> int:
    return prod([span.tile for span in spans])
