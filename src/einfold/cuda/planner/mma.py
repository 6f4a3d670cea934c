"""The families that multiply from registers: mma.sync on tensor cores, and fma on ordinary ones."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Any

from ... import dtypes
from ...dtypes import DType, is_exact
from ...problem import Problem
from ...rounding import round_up
from ..gpu import Gpu
from . import params, rates
from .family import Family, Form, SharedTile, common_half
from .params import template
from .tiling import WORD_BYTES

_SHAPES = (
    *((128, columns) for columns in (128, 112, 104, 96, 80, 72, 64, 56, 48, 40, 32, 24, 16, 8)),
    *((256, columns) for columns in (64, 56, 48, 32, 24, 16, 8)),
    *((64, columns) for columns in (128, 96, 64, 32, 16)),
)
_REAL_SHAPES = ((96, 96),)  # complex fragments of A would not fit the registers
# A coupled-cluster program has dozens of contractions, which would otherwise compile a kernel each.
_F64_STOCK = (128, 128, 16), (128, 96, 16), (64, 32, 32)
_F64_SHAPES = (96, 128), (160, 64), (192, 80), (32, 32)  # for numbers of orbitals, which are seldom round
# Real multiply-adds in a cycle of an H100's multiprocessor.
_F64_RATE, _TF32_RATE, _HALF_RATE, _FMA_RATE = 139, 400, 900, 75


@dataclass(frozen=True)
class WarpFamily(Family):
    products: str = ""  # the type that a WarpMainloop takes
    rate: float = 1

    def column_step(self, rows: int, columns: int) -> int:
        """Two columns of warps read the least, but then complex fragments of A would not fit the registers."""
        wanted = 16 if rows <= (64 if self.sum.kind == "complex" else 128) and columns % 16 == 0 else 8
        return max(wanted, 8 * 128 // gcd(rows, 128))  # each row of warps must have whole blocks

    def cycles(self, rows: int, columns: int, depth: int) -> float:
        warp_columns = self.column_step(rows, columns) // 8
        real_products = self.a.dtype.parts * self.b.dtype.parts
        read_a, read_b = rows * warp_columns, columns * 8 // warp_columns
        shared_reads = (read_a * self.a.dtype.size + read_b * self.b.dtype.size) / 128
        cycles = max(
            rows * columns * real_products / self.rate * rates.MMA_PACE + rates.MMA_READ_DRAG * shared_reads,
            shared_reads,
        )
        if self.rate == _F64_RATE:  # a multiprocessor widens 16 numbers to f64 in a cycle
            narrow_a, narrow_b = (_NARROW_PARTS.get(form.dtype, 1) for form in (self.a, self.b))
            cycles += rates.WIDENING_DRAG * (read_a * narrow_a + read_b * narrow_b) / 16
        return depth * cycles

    @staticmethod
    def _pitch(tile: SharedTile) -> int:
        """A warp reads a little of several lines at once, and those must fall on different banks."""
        size = tile.form.dtype.size
        if tile.k_major:
            return tile.depth + max(4, WORD_BYTES // size)
        rows_at_once = (2 * WORD_BYTES if size >= 4 else WORD_BYTES) // size
        return round_up(tile.rows - rows_at_once, 2 * rows_at_once) + rows_at_once

    def tile_bytes(self, tile: SharedTile) -> int:
        return round_up((tile.rows if tile.k_major else tile.depth) * self._pitch(tile) * tile.form.dtype.size, 128)

    def tile_type(self, tile: SharedTile) -> str:
        return template("PaddedTile", tile.form.dtype, tile.rows, tile.depth, tile.k_major, self._pitch(tile))

    def mainloop(self, a: SharedTile, b: SharedTile) -> tuple[str, Any]:
        warp_columns = self.column_step(a.rows, b.rows) // 8
        name = template("WarpMainloop", self.products, self.tile_type(a), self.tile_type(b), warp_columns)
        return name, params.WarpParams(self.tile_bytes(a))


_NARROW_PARTS = {dtypes.float64: 0, dtypes.complex128: 0, dtypes.complex64: 2}


def mma_family_for(problem: Problem, gpu: Gpu) -> WarpFamily | None:
    a, b, accumulator = problem.dtype("a"), problem.dtype("b"), problem.accumulator
    if is_exact(accumulator):
        return None
    is_complex, is_single = "complex" in (a.kind, b.kind), accumulator in (dtypes.float32, dtypes.complex64)
    if (half := common_half(a, b)) and accumulator == dtypes.float32:
        return _family("mma.sync", "HalfMma", _HALF_RATE, accumulator, half, half, (64, 32), gpu)
    if is_single and problem.tf32:
        sum_type = dtypes.complex64 if is_complex else dtypes.float32
        return _family("mma.sync", "Mma<tf32>", _TF32_RATE, sum_type, a, b, (32, 16), gpu)
    if gpu.has_fast_f64 or not is_single:
        sum_type = dtypes.complex128 if is_complex else dtypes.float64
        return _family("mma.sync", "Mma<double>", _F64_RATE, sum_type, a, b, (16, 32), gpu)
    return None


def fma_family_for(problem: Problem, gpu: Gpu) -> WarpFamily | None:
    sum_type = problem.accumulator
    if sum_type in (dtypes.bool_, dtypes.float64, dtypes.complex128):
        return None
    a, b, rate = problem.dtype("a"), problem.dtype("b"), _FMA_RATE / (4 if sum_type.name.endswith("int64") else 1)
    return _family("fma", template("Fma", sum_type), rate, sum_type, a, b, (16, 32), gpu)


def _family(
    name: str, products: str, rate: float, sum_type: DType, a: DType, b: DType, depths: tuple[int, ...], gpu: Gpu
) -> WarpFamily:
    # Only Hopper lets the consumers take registers from the other warps.
    most_sum_bytes = 2**17 if gpu.is_hopper and name != "fma" else 2**16
    if products == "HalfMma" and gpu.capability >= (10, 0):  # where ptxas would spill from the largest tiles
        most_sum_bytes -= 2**14
    shapes = tuple(
        (rows, columns)
        for rows, columns in _SHAPES + _REAL_SHAPES * (sum_type.kind != "complex")
        if rows * (columns + 8 * (rows == 256 and sum_type == dtypes.complex128)) * sum_type.size <= most_sum_bytes
    )
    if products == "HalfMma" and not gpu.is_hopper:  # ptxas spills from a wide tile with one column of warps
        shapes = tuple((rows, columns) for rows, columns in shapes if columns <= 64 or columns % 16 == 0)
    family = WarpFamily(name, sum_type, Form(a), Form(b), shapes, depths, products=products, rate=rate)
    if a == b == sum_type == dtypes.float64 and gpu.is_hopper:
        return replace(family, shapes=shapes + _F64_SHAPES, depths=(*depths, 64), stock=_F64_STOCK)
    return family
