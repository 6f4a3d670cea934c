"""A design: every choice for one run of the tiled kernel."""

from dataclasses import dataclass
from typing import NamedTuple

from ...problem import Problem
from .families import Family
from .pack import Packing
from .shared_memory import SharedMemory
from .split import Split
from .tiling import Tiling, ceil_div, round_up
from .traffic import Load, Store

WORKSPACE_ALIGNMENT = 256  # of each part, from the workspace's start
WIDEST_WITH_GATHER = 192  # columns; a wider tile leaves no registers for a warpgroup of producers


class Feed(NamedTuple):
    """How an operand reaches shared memory, perhaps by way of a packed copy."""

    load: Load
    packing: Packing | None = None
    packed_bytes: int = 0


@dataclass(frozen=True)
class Design:
    family: Family
    problem: Problem  # with A and B exchanged if `swapped`
    swapped: bool
    m: Tiling
    n: Tiling
    k: Tiling
    l: Tiling
    a: Feed
    b: Feed
    store: Store
    shared: SharedMemory
    cluster: tuple[int, int]
    slices: int

    @property
    def split(self) -> Split | None:
        return Split(self.problem, self.slices, self.family.sum) if self.slices > 1 else None

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def grid(self) -> tuple[int, int]:
        """The clusters along M and N."""
        return ceil_div(self.m.tiles, self.cluster[0]), ceil_div(self.n.tiles, self.cluster[1])

    @property
    def units(self) -> int:
        rows, columns = self.grid
        return rows * columns * self.l.tiles * self.slices

    @property
    def storer_threads(self) -> int:
        return 64 if self.n.size > WIDEST_WITH_GATHER else 128

    @property
    def workspace_offsets(self) -> tuple[int, int, int]:
        """Of the packed A, the packed B and the partial sums."""
        b_at = round_up(self.a.packed_bytes, WORKSPACE_ALIGNMENT)
        return 0, b_at, b_at + round_up(self.b.packed_bytes, WORKSPACE_ALIGNMENT)

    @property
    def workspace_size(self) -> int:
        split = self.split
        return self.workspace_offsets[2] + (split.bytes if split else 0)
