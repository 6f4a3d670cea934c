"""What sets the two tiled kernel families apart: their types, tile shapes, rates and layouts in shared memory."""

from typing import Any, NamedTuple, Protocol

from ... import dtypes
from ...dtypes import DType
from ...problem import Problem
from ..gpu import Gpu
from . import params
from .params import template
from .tiling import round_up


class SharedTile(NamedTuple):
    """One operand's part of a stage. `width` is the bytes in a line of the swizzle, where there is one."""

    dtype: DType
    rows: int
    depth: int
    k_major: bool
    width: int


class Family(Protocol):
    name: str
    sum: DType
    shapes: list[tuple[int, int]]
    depths: tuple[int, ...]
    has_tma: bool

    def column_step(self, rows: int, columns: int) -> int:
        """The columns of a tile that the warps hold between them in one block of sums."""

    def cycles(self, rows: int, columns: int, depth: int) -> float:
        """The time for one stage's products."""

    def tile_bytes(self, tile: SharedTile) -> int: ...

    def tile_type(self, tile: SharedTile) -> str: ...

    def mainloop(self, a: SharedTile, b: SharedTile) -> tuple[str, Any]:
        """The mainloop's type and parameters."""


class Wgmma:
    name = "wgmma"
    sum = dtypes.float32
    depths: tuple[int, ...] = (64, 32, 48, 16, 96, 128)
    has_tma = True

    def __init__(self) -> None:
        narrow = (128, 96, 64, 48, 32, 24, 16, 8)
        self.shapes = [(128, columns) for columns in (256, 224, 192, 160, *narrow)]
        self.shapes += [(256, columns) for columns in narrow]

    def column_step(self, rows: int, columns: int) -> int:
        return 8

    def cycles(self, rows: int, columns: int, depth: int) -> float:
        arithmetic, shared_reads = columns / 2, (64 + columns) / 4
        return rows // 64 * depth // 16 * max(arithmetic + 0.15 * shared_reads, shared_reads) / 1.09

    def tile_bytes(self, tile: SharedTile) -> int:
        rows = tile.rows if tile.k_major else round_up(tile.rows, tile.width // tile.dtype.size)
        return round_up(rows * tile.depth * tile.dtype.size, 1024)

    def tile_type(self, tile: SharedTile) -> str:
        return template("SwizzledTile", *tile)

    def mainloop(self, a: SharedTile, b: SharedTile) -> tuple[str, Any]:
        name = template("Wgmma", a.dtype, a.rows, b.rows, a.depth, a.k_major, b.k_major)
        return name, params.WgmmaParams(self._matrix(a, 0), self._matrix(b, self.tile_bytes(a)))

    @staticmethod
    def _matrix(tile: SharedTile, start: int) -> Any:
        """The descriptor of the PTX ISA's "Matrix Descriptor Format", and the distances to move it by."""
        width, steps = tile.width, range(tile.depth // 16)
        slab, eight_lines = (tile.rows if tile.k_major else tile.depth) * width, 8 * width
        if tile.k_major:
            leading, stride = slab if width == 16 else 16, eight_lines
            next_64_rows, offsets = 64 * width, [32 * step // width * slab + 32 * step % width for step in steps]
        else:
            leading, stride = (eight_lines, slab) if width == 16 else (slab, eight_lines)
            next_64_rows, offsets = 128 // width * slab, [16 * step * width for step in steps]
        swizzle = {16: 0, 128: 1, 64: 2, 32: 3}[width]
        descriptor = start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | swizzle << 62
        return params.Matrix(descriptor, next_64_rows >> 4, tuple(offset >> 4 for offset in offsets))


class Mma:
    name = "mma.sync"
    depths: tuple[int, ...] = (16, 32)
    has_tma = False

    def __init__(self, complex_operands: int) -> None:
        self.sum = dtypes.complex128 if complex_operands else dtypes.float64
        self._products = 2**complex_operands
        shapes = [(128, columns) for columns in (128, 112, 96, 80, 64, 56, 48, 32, 24, 16, 8)]
        shapes += [(256, columns) for columns in (64, 56, 48, 32, 24, 16, 8)]
        shapes += [(64, columns) for columns in (128, 96, 64, 32, 16)]
        self.shapes = [(rows, columns) for rows, columns in shapes if rows * columns * self.sum.size <= 2**17]

    def column_step(self, rows: int, columns: int) -> int:
        return 16 if rows <= 128 and columns % 16 == 0 else 8

    def cycles(self, rows: int, columns: int, depth: int) -> float:
        warp_columns = self.column_step(rows, columns) // 8
        shared_reads = (rows * warp_columns + columns * 8 / warp_columns) * self.sum.size / 128
        return depth * (rows * columns * self._products / 128 + 0.1 * shared_reads) * 0.92

    @staticmethod
    def _pitch(tile: SharedTile) -> int:
        """A fragment reads 4 k of as many rows as fill the banks: those must fall on different ones."""
        if tile.k_major:
            return tile.depth + 4
        rows_at_once = 32 // tile.dtype.size
        return round_up(tile.rows - rows_at_once, 2 * rows_at_once) + rows_at_once

    def tile_bytes(self, tile: SharedTile) -> int:
        return round_up((tile.rows if tile.k_major else tile.depth) * self._pitch(tile) * tile.dtype.size, 128)

    def tile_type(self, tile: SharedTile) -> str:
        return template("PaddedTile", tile.dtype, tile.rows, tile.depth, tile.k_major, self._pitch(tile))

    def mainloop(self, a: SharedTile, b: SharedTile) -> tuple[str, Any]:
        name = template("Mma", self.tile_type(a), self.tile_type(b), self.column_step(a.rows, b.rows) // 8)
        return name, params.MmaParams(self.tile_bytes(a))


def family_for(problem: Problem, gpu: Gpu) -> Family | None:
    if problem.b is None or not gpu.is_hopper:
        return None
    a, b = problem.a.dtype, problem.b.dtype
    if a == b and a in (dtypes.float16, dtypes.bfloat16) and problem.accumulator == dtypes.float32:
        return Wgmma()
    if all(dtype.kind in ("float", "complex") and dtype.size >= 4 for dtype in (a, b, problem.accumulator)):
        return Mma(complex_operands=(a.kind == "complex") + (b.kind == "complex"))
    return None
