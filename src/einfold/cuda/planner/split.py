"""How K is cut among blocks, and what that needs of the workspace. See scheduler.cuh and reduction.cuh."""

from dataclasses import replace
from math import gcd
from typing import NamedTuple

from ...config import Config, Reduction
from ...dtypes import DType
from ...problem import Element, Mode, Problem, partial_modes, size
from ...rounding import ceil_div, round_up
from ..choice import Choice
from ..gpu import BANDWIDTH, Gpu
from . import params, rates
from .tiling import WORD_BYTES, by_stride

_MAX_SLICES = 2**16
_COUNTER_BYTES = 4


class Split(NamedTuple):
    """A kernel's tiles of D. The k-tiles of the last `shared` of them are laid end to end and cut into `shares`."""

    problem: Problem
    sum: DType
    tiles: int  # one for each cluster
    k_tiles: int
    tile_sums: int  # that one block holds
    cluster_size: int = 1
    reduction: Reduction | None = None
    shared: int = 0
    shares: int = 0

    def in_slices(self, slices: int, reduction: Reduction) -> "Split":
        """Split-K: every tile is cut alike."""
        slices = min(slices, self.k_tiles, _MAX_SLICES)
        return self._replace(reduction=reduction, shared=self.tiles, shares=self.tiles * slices) if slices > 1 else self

    def in_shares(self, shared: int, shares: int) -> "Split":
        """Stream-K: the last tiles are shared out evenly, wherever the cuts fall."""
        return self._replace(reduction="stream", shared=shared, shares=shares)

    def obeys(self, config: Config) -> bool:
        """A reduction that the caller asks for should have something to add, unless one slice is asked for too."""
        return config.reduction in (None, self.reduction) or config.split_k == 1

    @property
    def units(self) -> int:
        return self.tiles - self.shared + self.shares

    @property
    def groups(self) -> int:
        """The runs of shared tiles that begin and end with a share."""
        return gcd(self.shared, self.shares)

    @property
    def is_aligned(self) -> bool:
        """Whether all shared tiles are cut at the same places."""
        return self.groups == self.shared

    @property
    def pieces(self) -> int:
        """Of all the shared tiles together."""
        return self.shares + self.shared - self.groups

    @property
    def slices(self) -> int:
        """The pieces of a shared tile, give or take one."""
        return ceil_div(self.pieces, self.shared) if self.shared else 1

    @property
    def in_one_launch(self) -> bool:
        return self.reduction in ("serial", "stream")

    def clusters(self, gpu: Gpu) -> int:
        """In the launch. They go round the units, unless each is to have a ticket."""
        return self.units if self.reduction == "serial" else min(self.units, gpu.clusters(self.cluster_size))

    def has_a_cluster_for_each_piece(self, gpu: Gpu) -> bool:
        return self.is_aligned and self.units == self.clusters(gpu)

    def has_head_start(self, gpu: Gpu) -> bool:
        """Of two slices that run side by side, the second is cut short, to put its sums down before the first ends."""
        return self.reduction == "stream" and self.shares == 2 * self.shared <= gpu.clusters(self.cluster_size)

    @property
    def fits_indices(self) -> bool:
        most = max(
            self.units, self.k_tiles, self.pieces * self.cluster_size, self.k_tiles * self.shared // max(self.groups, 1)
        )
        return most <= params.MAX_INDEX // 2

    @property
    def kernel_argument(self) -> str:
        return f"Reduction::{self.reduction if self.in_one_launch else 'none'}"

    @property
    def is_stream_k(self) -> bool:
        return bool(self.shared) and not (self.shared == self.tiles and self.is_aligned)

    def added_to(self, choice: Choice) -> Choice:
        stream_k = (self.shared, self.shares) if self.is_stream_k else ()
        return replace(choice, split_k=self.slices, reduction=self.reduction, stream_k=stream_k)

    def __str__(self) -> str:
        if self.is_stream_k:
            return f"stream-K: the last {self.shared} of {self.tiles} tiles in {self.shares} shares"
        return f"split-K {self.slices}" + (f" {self.reduction}" if self.reduction else "")

    def remarks(self, config: Config) -> tuple[str, ...]:
        is_clamped = config.split_k and config.split_k > self.slices
        return (f"split_k={config.split_k} is clamped to {self.slices}",) if is_clamped else ()

    # The workspace holds the partial sums, then the counters.

    @property
    def slot_bytes(self) -> int:
        return self.tile_sums * self.sum.size

    @property
    def slice_bytes(self) -> int:
        """Of one partial result. Only the parallel reduction has them."""
        return round_up(size(self.problem.kept) * self.sum.size, WORD_BYTES) if self.reduction == "parallel" else 0

    @property
    def partial_bytes(self) -> int:
        if not self.in_one_launch:
            return self.slices * self.slice_bytes
        slots = self.shared if self.reduction == "serial" else self.pieces
        return round_up(slots * self.cluster_size * self.slot_bytes, WORD_BYTES)

    @property
    def spilled_bytes(self) -> float:
        """Of the partial sums, from L2 to DRAM."""
        return max(self.partial_bytes - rates.KEPT_IN_L2, 0)

    @property
    def counter_bytes(self) -> int:
        return round_up((1 + self.shared * self.cluster_size) * _COUNTER_BYTES, WORD_BYTES) * self.in_one_launch

    @property
    def bytes(self) -> int:
        return self.partial_bytes + self.counter_bytes if self.reduction else 0

    def seconds(self, at_once: int) -> float:
        """From the end of the last product until the sums are whole, when so many clusters run at once."""
        if self.reduction is None:
            return 0
        if self.reduction == "parallel":
            moved = self.partial_bytes + self.problem.bytes_of("d")
            return rates.SECOND_PASS_SECONDS + max(moved / rates.L2_BANDWIDTH, self.spilled_bytes / BANDWIDTH)
        put, add = (cycles / rates.CLOCK for cycles in (self.put_cycles, self.add_cycles))
        if self.reduction == "serial":
            return rates.FILL_SECONDS + min(self.slices - 1, ceil_div(at_once, self.tiles)) * (put + add)
        return rates.FILL_SECONDS + (self.slices - (self.slices == 2)) * add

    @property
    def put_cycles(self) -> float:
        return rates.PER_PUT + self.slot_bytes * rates.PUT_PER_BYTE

    @property
    def add_cycles(self) -> float:
        return rates.PER_ADD + self.slot_bytes * rates.ADD_PER_BYTE

    # The parallel reduction is two problems. Its partial results are dense and in D's order, so both are coalesced.

    def partial_modes(self) -> dict[Mode, Mode]:
        return partial_modes(by_stride(self.problem.kept, "d"), self.problem.k)

    def first_pass(self) -> Problem:
        if self.reduction != "parallel":
            return self.problem
        return self.problem.with_modes(self.partial_modes()).plain(Element(self.sum), self.sum)

    def second_pass(self) -> Problem:
        slices = Mode("", self.slices, a=self.slice_bytes // self.sum.size)
        return self.problem.sum_of_slices(self.partial_modes(), slices, self.sum).fused()
