"""The tiles of the block-sparse kernel. They are few, since each is a compile in someone's first call."""

from typing import NamedTuple

from einfold.core.dtypes import DType
from einfold.core.rounding import ceil_div, round_up
from einfold.engines.cuda.gpu import LINE_BYTES, WARP, Gpu
from einfold.engines.cuda.limits import MAX_INDEX

_MOST_RANK = 15  # a thread keeps a position and its strides in registers
_RESERVED_SHARED_MEMORY = 1024  # for each block, by the driver


class Tiling(NamedTuple):
    """The template arguments of sparse_tiled.cuh."""

    rows: int
    columns: int
    warps_m: int
    warps_n: int
    stages: int
    resident: int  # blocks on a multiprocessor

    @property
    def has_producers(self) -> bool:
        return self.stages > 2

    @property
    def threads(self) -> int:
        return WARP * (self.warps_m * self.warps_n + 4 * self.has_producers)

    def shared_memory(self, dtype: DType, rank: int, depth: int = MAX_INDEX) -> int:
        """A short sum uses fewer stages."""
        lines, terms = self.rows + self.columns, stage_depth(dtype)
        positions = lines + 4 * (4 * WARP if self.has_producers else 2 * terms) + 1
        head = round_up(4 * (rank + 1) * positions + 4 * lines + 32 + 16 * self.stages, LINE_BYTES)
        ring = min(self.stages, ceil_div(depth, terms)) * lines * terms
        return head + max(ring, self.rows * (self.columns + 1)) * dtype.size


_REAL = Tiling(128, 128, 2, 4, 4, 1), Tiling(64, 64, 2, 2, 2, 4), Tiling(128, 16, 4, 1, 2, 6)
_COMPLEX = Tiling(128, 64, 4, 2, 4, 1), Tiling(64, 32, 2, 2, 2, 4), Tiling(128, 16, 4, 1, 2, 4)


def stage_depth(dtype: DType) -> int:
    return 8 if dtype.size == 16 else 16


def tilings(dtype: DType, rank: int, gpu: Gpu) -> list[Tiling]:
    """Those that this GPU can run, with no more resident blocks than it has shared memory for."""
    found = []
    for tiling in (_COMPLEX if dtype.kind == "complex" else _REAL) if rank <= _MOST_RANK else ():
        if tiling.shared_memory(dtype, rank) <= gpu.shared_memory and (gpu.is_hopper or not tiling.has_producers):
            least = tiling.shared_memory(dtype, rank, 1) + _RESERVED_SHARED_MEMORY
            resident = min(tiling.resident, (gpu.shared_memory + _RESERVED_SHARED_MEMORY) // least)
            found.append(tiling._replace(resident=resident))
    return found


def uses_mma(dtype: DType, gpu: Gpu) -> bool:
    return dtype.part_size == 8 or gpu.has_fast_f64
