"""The wgmma family: Hopper's own tensor core instructions."""

from dataclasses import dataclass
from typing import Any

from ... import dtypes
from ...dtypes import DType
from ...layout import SwizzledLayout
from ...problem import Problem, size
from ...rounding import round_up
from ..gpu import Gpu
from ..swizzles import swizzled_tile
from . import params, rates
from .family import TF32, Family, Form, SharedTile, common_half
from .params import template
from .tiling import WORD_BYTES

_STEP_BYTES = 32  # of K, in one instruction
_SWIZZLE_CODES = (0, 3, 2, 1)  # in a descriptor, by the swizzle's bits
_NARROW = (128, 96, 64, 48, 32, 24, 16, 8)
_SHAPES = (
    *((128, columns) for columns in (256, 224, 192, 160, *_NARROW)),
    *((256, columns) for columns in _NARROW),
    *((512, columns) for columns in _NARROW if columns <= 32),
)
_DEPTH_BYTES = (128, 64, 96, 32, 192, 256)
_FP8 = {dtypes.float8_e4m3fn, dtypes.float8_e5m2}
# With fewer real terms than this, a plain f32 sum has less error than the tensor cores' truncation.
_FEWEST_TERMS_TO_SPLIT = 128


@dataclass(frozen=True)
class Wgmma(Family):
    promotes: bool = False

    def is_wide(self, rows: int, columns: int) -> bool:
        return columns > 192 or (rows // 128 + self.promotes) * columns * self.sum.parts // 2 > 128

    def column_step(self, rows: int, columns: int) -> int:
        return 8

    def cycles(self, rows: int, columns: int, depth: int) -> float:
        columns *= self.sum.parts
        products = depth * self.a.dtype.size // _STEP_BYTES * self.sum.parts * (6 if self.splits_operands else 1)
        each = rates.WGMMA_PER_INSTRUCTION + columns * rates.WGMMA_PER_COLUMN
        return rows // 64 * (products * each + self.promotes * columns * rates.PROMOTION_DRAG)

    def tile_bytes(self, tile: SharedTile) -> int:
        return round_up(_plane_bytes(tile) * tile.form.planes, 1024)

    def tile_type(self, tile: SharedTile) -> str:
        return template("SwizzledTile", tile.form.dtype, tile.rows, tile.depth, tile.k_major, tile.width)

    def mainloop(self, a: SharedTile, b: SharedTile) -> tuple[str, Any]:
        # The mainloop meets the swizzle only in its descriptors, so all widths share one kernel.
        types = self.sum, self.tile_type(a._replace(width=0)), self.tile_type(b._replace(width=0))
        pieces = 3 if self.splits_operands else 1
        name = template("PromotingWgmma", *types, pieces) if self.promotes else template("Wgmma", *types)
        return name, params.WgmmaParams(_matrix(a, 0), _matrix(b, self.tile_bytes(a)))


def _layout(tile: SharedTile) -> SwizzledLayout:
    return swizzled_tile(tile.rows, tile.depth, tile.k_major, tile.width, tile.form.dtype.size)


def _plane_bytes(tile: SharedTile) -> int:
    return _layout(tile).layout.cosize * tile.form.dtype.size


def _matrix(tile: SharedTile, start: int) -> Any:
    """The descriptor of the PTX ISA's "Matrix Descriptor Format", and the distances to move it by."""
    layout, size = _layout(tile), tile.form.dtype.size

    def words_to(row: int, k: int) -> int:
        """A descriptor counts as if there were no swizzle, which the hardware then applies to each address."""
        return layout.layout(row, k) * size // WORD_BYTES

    if tile.k_major:
        leading, stride = words_to(0, WORD_BYTES // size), words_to(8, 0)
    else:
        next_slab, eight_lines = words_to(tile.width // size, 0), words_to(0, 8)
        leading, stride = (next_slab, eight_lines) if layout.swizzle.bits else (eight_lines, next_slab)
    steps = range(0, tile.depth, _STEP_BYTES // size)
    low = tuple(start // WORD_BYTES + words_to(0, k) | leading << 16 for k in steps)
    high = stride | _SWIZZLE_CODES[layout.swizzle.bits] << 30
    return params.Matrix(words_to(64, 0), _plane_bytes(tile) // WORD_BYTES, high, low)


def family_for(problem: Problem, gpu: Gpu) -> Wgmma | None:
    a, b, accumulator = problem.dtype("a"), problem.dtype("b"), problem.accumulator
    if not gpu.is_hopper:
        return None
    if {a, b} <= {dtypes.int8, dtypes.uint8} and accumulator == dtypes.int32:
        return _plain(dtypes.int32, a, b)
    if {a, b} <= _FP8 and accumulator == dtypes.float32:
        shapes = tuple((rows, columns) for rows, columns in _SHAPES if columns <= 192 and rows <= 256)
        forms = Form(a), Form(b)
        return Wgmma(
            "wgmma", accumulator, *forms, shapes, (128, 64, 32), has_tma=True, k_major_only=True, promotes=True
        )
    if (half := common_half(a, b)) and accumulator == dtypes.float32:
        return _plain(accumulator, half, half)
    if a == b == accumulator == dtypes.float32 and problem.tf32:
        return _plain(accumulator, TF32, TF32)
    if a == b == accumulator == dtypes.float32 and size(problem.k) >= _FEWEST_TERMS_TO_SPLIT:
        return _split(accumulator, (3, 3), ((128, 128), (128, 96), (128, 64)), depth=32)
    if a == b == accumulator == dtypes.complex64 and 2 * size(problem.k) >= _FEWEST_TERMS_TO_SPLIT:
        return _split(accumulator, (6, 9), ((128, 64), (128, 32)), depth=16)
    return None


def _plain(sum_type: DType, a: DType, b: DType) -> Wgmma:
    depths = tuple(depth // a.size for depth in _DEPTH_BYTES)
    # TMA rounds f32 to TF32 as it loads, and cp.async would not.
    return Wgmma(
        "wgmma", sum_type, Form(a), Form(b), _SHAPES, depths, has_tma=True, gathers=a != TF32, k_major_only=a.size != 2
    )


def _split(sum_type: DType, planes: tuple[int, int], shapes: tuple[tuple[int, int], ...], depth: int) -> Wgmma:
    a, b = (Form(dtypes.bfloat16, count) for count in planes)
    return Wgmma("wgmma", sum_type, a, b, shapes, (depth,), has_tma=True, gathers=False, promotes=True)
