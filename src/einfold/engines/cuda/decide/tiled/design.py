"""A launch of the tiled kernel, worked out: its tilings, producers, epilogue, shared memory and split of K."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from math import isqrt
from typing import TypeVar

from einfold.core.problem import Problem
from einfold.core.rounding import ceil_div, round_up
from einfold.engines.cuda import limits
from einfold.engines.cuda.decide.choice import Axes, Choice
from einfold.engines.cuda.decide.split_k import Split
from einfold.engines.cuda.gpu import VECTOR_BYTES, Gpu

from . import groups
from .block_scales import SCALE_BYTES, SideScale, side_scales
from .loads_and_stores import Producer, Store, fitted_producer, fitted_store
from .mainloops import Family, Tile
from .packing import WORKSPACE_ALIGNMENT
from .shared_memory import ENOUGH_STAGES, K_TABLE_ENTRIES, Epilogue, Footprint, SharedMemory, allocate
from .tiling import Tiling

_Item = TypeVar("_Item")


def swap_if(pair: Sequence[_Item], swapped: bool) -> tuple[_Item, _Item]:
    """Something of M and N, or of A and B, from the caller's order to the kernel's, or back."""
    return (pair[1], pair[0]) if swapped else (pair[0], pair[1])


def may_gather(family: Family, tile: Tile) -> bool:
    rows, columns, depth = tile
    return family.gathers and not family.is_wide(rows, columns) and depth <= K_TABLE_ENTRIES


def b_can_be_resident(n: Tiling, l: Tiling, split: Split) -> bool:
    """Whether every tile of D needs the same tiles of B. Fetching them again would crowd a few lines of L2."""
    return n.tiles == l.tiles == 1 and not (split.reduction or split.problem.grouping)


@dataclass(slots=True)  # the search makes many, and a frozen one is slow to make
class Dataflow:
    """How one tile is loaded, multiplied and stored. A `Design` adds how the tiles are shared among blocks."""

    family: Family
    gpu: Gpu
    problem: Problem  # with A and B exchanged if `swapped`
    swapped: bool
    is_stock: bool
    m: Tiling
    n: Tiling
    k: Tiling
    l: Tiling
    a: Producer
    b: Producer
    store: Store

    @property
    def callers_problem(self) -> Problem:
        return self.problem.swapped() if self.swapped else self.problem

    @property
    def packs(self) -> tuple[bool, bool]:
        return self.a.packing is not None, self.b.packing is not None

    @property
    def can_load(self) -> bool:
        by_tma = self.a.load.boxes and self.b.load.boxes
        return bool(by_tma) or may_gather(self.family, (self.m.size, self.n.size, self.k.size))

    @property
    def axes(self) -> tuple[Axes, Axes, Axes]:
        problem = self.problem
        return self.m.axes_among(problem.m), self.n.axes_among(problem.n), self.k.axes_among(problem.k)

    @property
    def scales(self) -> tuple[SideScale, ...]:
        """Of the rows and of the columns, if any vary along K."""
        return side_scales(self.problem, self.swapped, self.m, self.n) if self.family.is_scaled else ()

    def may_form(self, cluster: tuple[int, int]) -> bool:
        """Never along ragged columns. In a ragged sum, a tile past the last of several modes could read anywhere."""
        if not self.problem.grouping or cluster == (1, 1):
            return True
        if not self.problem.sums_runs:
            return cluster[1] == 1
        paired = self.m if cluster[0] > 1 else self.n
        return paired.tiles % 2 == 0 or paired.changing_modes == 1

    def unsplit(self, cluster: tuple[int, int]) -> Split:
        """Of a grouped product, it has only the tiles and k-tiles that even runs would make."""
        m, n, (along_m, along_n), n_tiles, k_tiles = self.m, self.n, cluster, self.n.tiles, self.k.tiles
        if self.problem.sums_runs:
            k_tiles = ceil_div(k_tiles, self.problem.group_mode.extent)
        elif self.problem.grouping:
            n_tiles = ceil_div(n_tiles, self.problem.group_mode.extent)
        tiles = ceil_div(m.tiles, along_m) * ceil_div(n_tiles, along_n) * self.l.tiles
        sizes = tiles, k_tiles, m.size * n.size, along_m * along_n
        return Split(self.problem, self.gpu, self.family.accumulator, *sizes)

    def design(
        self, cluster: tuple[int, int], split: Split, stages: int | None = None, *, may_fill: bool = False
    ) -> "Design | None":
        """None if it does not fit in shared memory. See `allocate` for the last two."""
        a, b, store, accumulator = self.a.load, self.b.load, self.store, self.family.accumulator
        is_partial, scale_bytes = split.reduction == "parallel", self._scale_bytes
        # Groups may give a block more tiles than even runs would, and a closing dot's chunk is not made to be shared.
        overlays = split.has_a_cluster_for_each_piece and not (self.problem.grouping or self.problem.dot_block)
        epilogue = Epilogue("none", accumulator.size) if is_partial else Epilogue.of(self.problem, accumulator)
        gathers, through_l1 = (not a.boxes, not b.boxes), min(a.vector_bytes, b.vector_bytes) < VECTOR_BYTES
        lines = store.lines_are_rows, store.run_positions
        needs = Footprint(a.tile, b.tile, gathers, through_l1, *lines, epilogue, overlays, self.is_stock, scale_bytes)
        capacity, may_fill = self.gpu.shared_memory, may_fill or self.is_stock
        if not (shared := allocate(self.family, capacity, needs, stages, may_fill)):
            return None
        if shared.stages == ENOUGH_STAGES and not stages and self._wants_a_fourth_stage:
            shared = allocate(self.family, capacity, needs, ENOUGH_STAGES + 1, may_fill) or shared
        if not (stages or shared.overlays) and b_can_be_resident(self.n, self.l, split):
            shared = shared.with_stages_for(self.k.tiles)
        parts = self.family, self.gpu, self.problem, self.swapped, self.is_stock, self.m, self.n, self.k, self.l
        return Design(*parts, self.a, self.b, store, epilogue, shared, cluster, split)

    @property
    def _scale_bytes(self) -> int:
        """In each stage."""
        if diagonal := self.family.diagonal:
            return self.k.size * diagonal.dtype.size
        return sum([side.elements for side in self.scales]) * SCALE_BYTES

    @property
    def _wants_a_fourth_stage(self) -> bool:
        return self.problem.keeps_runs and self.family.is_wide(self.m.size, self.n.size)

    def fitted_to(self, problem: Problem, axes: tuple[Axes, Axes, Axes]) -> "Dataflow | None":
        """The same for a problem with as many modes in each group, if it can be loaded alike. `axes` are its own."""
        family, problem = self.family, problem.swapped() if self.swapped else problem
        m = Tiling.among(problem.m, axes[0], self.m.size)
        n = Tiling.among(problem.n, axes[1], self.n.size)
        k = Tiling.among(problem.k, axes[2], self.k.size)
        l = Tiling.of_batch(problem)
        a = fitted_producer(self.a, problem, family, "a", (m, k, l))
        b = fitted_producer(self.b, problem, family, "b", (n, k, l))
        if not (a and b):
            return None
        store = fitted_store(self.store, family.rates, problem, m, n)
        return Dataflow(family, self.gpu, problem, self.swapped, self.is_stock, m, n, k, l, a, b, store)


@dataclass(slots=True)
class Design(Dataflow):
    epilogue: Epilogue
    shared: SharedMemory
    cluster: tuple[int, int]
    split: Split
    wanted_raster_height: int = 0  # 0 leaves it to `raster_height`

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def grid(self) -> tuple[int, int]:
        """The clusters along M and N."""
        return ceil_div(self.m.tiles, self.cluster[0]), ceil_div(self.n.tiles, self.cluster[1])

    @property
    def raster_height(self) -> int:
        """In clusters. Those that run at once read the least when they cover a square of D.

        A D of half that width or less goes row by row, so that neighbouring blocks share the larger operand's tile.
        """
        rows, columns = self.grid
        height, width = self.m.size * self.cluster[0], self.n.size * self.cluster[1]
        square = min(rows, isqrt(self.split.clusters_at_once * width // height))
        wanted = self.wanted_raster_height or (1 if 2 * columns * width <= square * height else square)
        return max(1, min(rows, wanted, limits.MAX_INDEX // columns))

    @property
    def units_per_run(self) -> int:
        """Of a grouped product: the clusters that each run in its table takes."""
        (rows, columns), batch = self.grid, self.l.tiles // self.problem.group_mode.extent
        return rows * batch * (columns if self.problem.sums_runs else 1)

    @property
    def most_units(self) -> int:
        if not self.problem.grouping:
            return self.split.units
        return self.units_per_run * groups.most_runs(self.problem, self.n.size)

    @property
    def fits_indices(self) -> bool:
        return self.split.fits_indices and max(self.most_units, self.k.tiles) <= limits.MAX_INDEX // 2

    @property
    def may_stage_by_stmatrix(self) -> bool:
        """Unless its rows are reordered. Otherwise columns of 16-bit results take a store for each."""
        is_open = self.family.has_tma and not (self.is_stock or self.store.lines_are_rows)
        is_plain = self.epilogue.inputs in ("none", "broadcasts") and self.epilogue.staged_size == 2
        return is_open and is_plain and self.shared.chunk_columns % 16 == 0

    @property
    def b_is_resident(self) -> bool:
        return b_can_be_resident(self.n, self.l, self.split) and self.shared.stages % self.k.tiles == 0

    @property
    def storer_threads(self) -> int:
        return self.family.storer_threads(self.m.size, self.n.size)

    @property
    def workspace_offsets(self) -> tuple[int, int, int]:
        """Of the packed A, the packed B and the partial sums."""
        b_at = round_up(self.a.packed_bytes, WORKSPACE_ALIGNMENT)
        return 0, b_at, b_at + round_up(self.b.packed_bytes, WORKSPACE_ALIGNMENT)

    @property
    def workspace_size(self) -> int:
        if self.problem.grouping:
            return groups.table_bytes(self.problem, self.n.size)
        return self.workspace_offsets[2] + self.split.bytes

    def choice(self, axes: tuple[Axes, Axes, Axes], copies_result: bool) -> Choice:
        """`axes` are its own."""
        swapped, split = self.swapped, self.split
        return Choice(
            self.family.name,
            (*swap_if((self.m.size, self.n.size), swapped), self.k.size),
            swap_if(self.cluster, swapped),
            self.shared.stages,
            split.slices,
            split.reduction,
            (split.shared, split.shares) if split.is_stream_k else (),
            "".join(compress("ABD", (*swap_if(self.packs, swapped), copies_result))),
            swapped,
            (*swap_if(axes, swapped), axes[2]),
            self.raster_height,
            stock=self.is_stock,
            widens=self.family.widens,
        )
