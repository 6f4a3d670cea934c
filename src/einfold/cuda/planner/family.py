"""What a family of tiled kernels tells the search: its types, tile shapes, rates and layouts in shared memory."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from ... import dtypes
from ...dtypes import DType
from ...problem import Role

TF32 = DType("tf32", "float", 4)


class Form(NamedTuple):
    """How an operand lies in shared memory: its type, and how many planes each element is split over."""

    dtype: DType
    planes: int = 1

    @property
    def size(self) -> int:
        return self.dtype.size * self.planes


class SharedTile(NamedTuple):
    """One operand's part of a stage. `width` is the bytes in a line of the swizzle, where there is one."""

    form: Form
    rows: int
    depth: int
    k_major: bool
    width: int


@dataclass(frozen=True)
class Family(ABC):
    name: str
    sum: DType
    a: Form
    b: Form
    shapes: tuple[tuple[int, int], ...]
    depths: tuple[int, ...]  # the likeliest first
    has_tma: bool = False
    gathers: bool = True
    k_major_only: bool = False
    stock: tuple[tuple[int, int, int], ...] = ()  # tiles that are used unless another is clearly quicker

    def form(self, role: Role) -> Form:
        return self.a if role == "a" else self.b

    @property
    def splits_operands(self) -> bool:
        return self.a.planes > 1

    def is_wide(self, rows: int, columns: int) -> bool:
        """Whether the sums leave no registers for a warpgroup of producers. See WIDE in contraction.cuh."""
        return False

    def storer_threads(self, rows: int, columns: int) -> int:
        return 64 if self.is_wide(rows, columns) else 128

    @abstractmethod
    def column_step(self, rows: int, columns: int) -> int:
        """The columns of a tile that the warps hold between them in one block of sums."""

    @abstractmethod
    def cycles(self, rows: int, columns: int, depth: int) -> float:
        """The time for one stage's products."""

    @abstractmethod
    def tile_bytes(self, tile: SharedTile) -> int: ...

    @abstractmethod
    def tile_type(self, tile: SharedTile) -> str: ...

    @abstractmethod
    def mainloop(self, a: SharedTile, b: SharedTile) -> tuple[str, Any]:
        """The mainloop's type and parameters."""


def common_half(a: DType, b: DType) -> DType | None:
    """The 16-bit float that holds every value of both types, if there is one. Either holds any 8-bit type's."""
    wide = {dtype for dtype in (a, b) if dtype.size > 1} or {dtypes.float16}
    return wide.pop() if wide in ({dtypes.float16}, {dtypes.bfloat16}) else None
