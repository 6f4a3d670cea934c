"""The instantiations of the tiled kernel, contraction.cuh: their names, and the structs of their parameters."""

from math import gcd
from typing import Any, NamedTuple

from einfold.core.dtypes import DType
from einfold.engines.cuda.decide.tiled.block_scales import SideScale
from einfold.engines.cuda.decide.tiled.loads_and_stores import Load
from einfold.engines.cuda.decide.tiled.mainloops import Family, SharedTile, WarpFamily, Wgmma
from einfold.engines.cuda.decide.tiled.tma import WIDEST_SWIZZLE
from einfold.engines.cuda.runtime.launch import Kernel

from . import params
from .params import template

DENSE = "DenseScheduler"


class Operand(NamedTuple):
    """How A or B gets into a stage."""

    tile: SharedTile
    source: DType  # in global memory
    gather_width: int  # the elements in a vector, or 0 for TMA

    @classmethod
    def of(cls, load: Load) -> "Operand":
        return cls(load.tile, load.source, 0 if load.boxes else load.vector_bytes // load.source.size)


class Instantiation(NamedTuple):
    """What picks a kernel. A stock kernel reads the operands' layouts, the lines and the reduction at run time."""

    family: Family
    a: Operand
    b: Operand
    output: str
    inputs: str
    chunk_columns: int
    lines_are_rows: bool
    reduction: str  # within the launch
    is_stock: bool
    scheduler: str = DENSE
    scales: tuple[SideScale, ...] = ()
    by_stmatrix: bool = False

    @property
    def gathers(self) -> tuple[bool, bool]:
        """Whether the kernel has a gather for A, and for B."""
        a, b = self.a.gather_width > 0, self.b.gather_width > 0
        return (a or b, a or b) if self.is_stock else (a, b)

    @property
    def takes_either_major(self) -> bool:
        return self.is_stock and not self.family.k_major_only

    @property
    def has_scales(self) -> bool:
        """In its stages."""
        return bool(self.scales or self.family.diagonal)

    @property
    def params_type(self) -> Any:
        ways = self.is_stock, self.takes_either_major, self.gathers, self.scheduler != DENSE, self.has_scales
        return params.contraction_params(self.family.has_tma, self.inputs == "staged_c", *ways)

    @property
    def kernel(self) -> Kernel:
        lines = "AT_RUN_TIME" if self.is_stock else "BY_STMATRIX" if self.by_stmatrix else self.lines_are_rows
        reduction = "stock" if self.is_stock and self.reduction != "serial" else self.reduction
        producers = map(self._producer_type, "AB", (self.a, self.b), self.gathers)
        epilogue = self.output, f"Inputs::{self.inputs}", self.chunk_columns, lines, f"Reduction::{reduction}"
        name = template("Contraction", self.scheduler, self._mainloop_type(), *producers, *epilogue)
        return Kernel("contraction.cuh", name)

    def _mainloop_type(self) -> str:
        family, tiles = self.family, [self._tile_type(operand.tile, is_gathered=False) for operand in (self.a, self.b)]
        if isinstance(family, WarpFamily):
            products = template("Fma", family.accumulator) if family.name == "fma" else family.products
            warp_columns = family.column_step(self.a.tile.rows, self.b.tile.rows) // 8
            diagonal, depth = family.diagonal, self.a.tile.depth
            scales = [template("Diagonal", diagonal.role.upper(), diagonal.dtype, depth)] if diagonal else []
            return template("WarpMainloop", products, *tiles, warp_columns, *scales)
        assert isinstance(family, Wgmma)
        sides = [template("SideScale", side.role.upper(), i == 0, *side[1:]) for i, side in enumerate(self.scales)]
        scales = [template("BlockScales", *sides)] if sides else []
        if family.widens:  # which reads A itself, and so must know its swizzle
            a = self.a.tile
            return template("WideningWgmma", template("SwizzledTile", a.form.dtype, *a[1:]), tiles[1], *scales)
        if family.promotes:
            return template("PromotingWgmma", family.accumulator, *tiles, 3 if family.splits_operands else 1, *scales)
        return template("Wgmma", family.accumulator, *tiles)

    def _producer_type(self, role: str, operand: Operand, gathers: bool) -> str:
        if not gathers:
            return "Tma"
        arguments = role, self._tile_type(operand.tile, is_gathered=True), operand.source
        if self.is_stock:
            return template("StockGather", *arguments, self.family.has_tma)
        return template("Gather", *arguments, operand.gather_width)

    def _tile_type(self, tile: SharedTile, is_gathered: bool) -> str:
        def laid(k_major: bool) -> str:
            arguments = tile.form.dtype, tile.rows, tile.depth, k_major
            if isinstance(self.family, WarpFamily):
                if width := self.family.swizzle_width(as_laid := tile._replace(k_major=k_major)):
                    return template("SwizzledTile", *arguments, width)
                return template("PaddedTile", *arguments, WarpFamily.pitch(as_laid))
            # The mainloop meets the swizzle only in its descriptors, so all widths share one kernel.
            line_bytes = (tile.depth if k_major else tile.rows) * tile.form.dtype.size
            return template("SwizzledTile", *arguments, gcd(line_bytes, WIDEST_SWIZZLE) if is_gathered else 0)

        return template("EitherMajor", laid(True), laid(False)) if self.takes_either_major else laid(tile.k_major)
