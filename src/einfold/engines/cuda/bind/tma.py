"""The parameters of a TMA producer, tma.cuh, and its tensor map."""

from math import prod
from typing import Any, NamedTuple

from einfold.core.rounding import ceil_div
from einfold.engines.cuda.decide.tiled.tma import CARRY, Boxes
from einfold.engines.cuda.gpu import VECTOR_BYTES
from einfold.engines.cuda.limits import RAGGED_BOX
from einfold.engines.cuda.runtime.launch import Place, TensorMap
from einfold.layout import Layout, zipped_divide
from einfold.layout.nested import leaves

from . import params
from .fields import divisor

_MOVE, _MOVES_ENDS = params.packer(params.Move), params.packer(params.MovesEnds)
_MOVES_AT, _MOVES_ENDS_AT = params.TmaParams.moves.offset, params.TmaParams.moves_ends.offset
_WRAP = 2**32 - 1  # a way back may pass 2^31, and the kernel's sums wrap too


class BoxShape(NamedTuple):
    """What `Boxes` has that no extent changes."""

    tiles: tuple[int, ...]  # in the map's dimensions: the contiguous span, those across the lines, the rest along them
    across: int
    slab_elements: int
    is_one_box: bool
    lines: int
    element_size: int
    is_ragged: bool  # whether its lines are ragged columns, of which only so many steps are loaded as a run needs

    @classmethod
    def of(cls, boxes: Boxes, is_ragged: bool = False) -> "BoxShape":
        tiles = tuple([span.tile for span in boxes.along[:1] + boxes.across + boxes.along[1:]])
        sizes = boxes.slab_elements, boxes.count == 1, boxes.lines, boxes.element_size
        return cls(tiles, len(boxes.across), *sizes, is_ragged)


class Cut(NamedTuple):
    """How a tile is cut into boxes, and where its producer's parameters lie among the kernel's."""

    box: tuple[int, ...]
    along: tuple[int, ...]  # the dimensions of the spans that a tile has several positions of
    across: tuple[int, ...]
    params_at: int
    is_ragged: bool


def write_boxes(packed: Any, params_at: int, shape: BoxShape, multicast: bool, tile_at: int) -> Cut:
    """Into a `TmaParams`, for a tile that lies so many bytes into each stage."""
    box, corners = _boxes(shape, multicast)
    packed.boxes, packed.multicast = len(corners), multicast
    packed.tile_bytes = (
        prod(box) * len(corners) * shape.element_size // (shape.lines // RAGGED_BOX if shape.is_ragged else 1)
    )
    packed.box_bits = (ceil_div(len(corners), 1 + multicast) - 1).bit_length()
    for index, (corner, shared_at) in enumerate(corners):
        packed.box[index] = corner, (tile_at + shared_at) // 16
    along, across = (0, *range(1 + shape.across, len(box))), tuple(range(1, 1 + shape.across))
    return Cut((*box, *[1] * (CARRY + 1 - len(box))), along, across, params_at, shape.is_ragged)


def _boxes(shape: BoxShape, multicast: bool) -> tuple[list[int], list[tuple[tuple[int, ...], int]]]:
    """The box's sizes, and each box's corner in the tile with its offset in shared memory."""
    box, width = [shape.slab_elements, *shape.tiles[1:]], shape.slab_elements * shape.element_size
    if not shape.is_one_box or (shape.is_ragged and shape.lines > RAGGED_BOX):
        box[1 + shape.across :] = [1] * (len(box) - 1 - shape.across)
        if shape.is_ragged:
            box[1] = RAGGED_BOX
        tile = Layout(list(shape.tiles))
        _, starts = zipped_divide(tile, box)
        corners = [tuple(leaves(tile.coordinate(start))) for start in starts.offsets()]
        if shape.is_ragged:
            corners.sort(key=lambda corner: (corner[:1:-1], corner[0], corner[1]))  # slab by slab
        lines = RAGGED_BOX if shape.is_ragged else shape.lines
        return box, [(corner, index * lines * width) for index, corner in enumerate(corners)]
    half_bytes = prod(box) * shape.element_size // 2
    if multicast and len(box) > 1 and box[-1] % 2 == 0 and half_bytes % (8 * width) == 0:
        box[-1] //= 2
        return box, [((), 0), ((*[0] * (len(box) - 1), box[-1]), half_bytes)]
    return box, [((), 0)]


def write_moves(packed: bytearray, boxes: Boxes, cut: Cut, place: Place, last_start: int = 0) -> TensorMap:
    """A move is a span's step through the map, less the way back for the span before it, which has just wrapped.

    The scheduler moves along ragged columns itself. It puts a ragged sum's start, up to `last_start`, in the carry.
    """
    size, (box, along, across, params_at, is_ragged) = boxes.element_size, cut
    extents, strides = [1] * (CARRY + 1), [VECTOR_BYTES] * (CARRY + 1)
    extents[CARRY] += last_start
    row_dimensions, k_dimensions = (across, along) if boxes.k_major else (along, across)
    moves, ends = 0, []
    for spans, dimensions in (boxes.rows, row_dimensions), (boxes.k, k_dimensions), (boxes.batch, ()):
        cuts, period, wrapped, way_back = 0, 1, 0, 0
        for extent, stride, tile in spans:
            if tile > 1:
                dimension, step, cuts = dimensions[cuts], tile, cuts + 1
                extents[dimension], strides[dimension] = extent, stride * size
            else:
                dimension, step = CARRY, stride * size // VECTOR_BYTES
                extents[CARRY] += (extent - 1) * step
            if (count := -(-extent // tile)) > 1 and not (is_ragged and dimension == 1):
                jump = [0] * (CARRY + 1)
                jump[wrapped] = -way_back & _WRAP
                jump[dimension] = jump[dimension] + step & _WRAP
                _MOVE.pack_into(packed, params_at + _MOVES_AT + moves * _MOVE.size, *divisor(period), *jump)
                moves, period, wrapped, way_back = moves + 1, period * count, dimension, step * count
        ends.append(moves)
    _MOVES_ENDS.pack_into(packed, params_at + _MOVES_ENDS_AT, *ends)
    promotion = 256 if boxes.run_elements * size >= 256 else 128
    return TensorMap(place, tuple(extents), tuple(strides[1:]), box, boxes.swizzle, promotion, params_at, size)
