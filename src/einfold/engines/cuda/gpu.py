"""What the planner knows of a GPU: its size and its rates."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from einfold.core.dtypes import is_inexact
from einfold.core.problem import Problem
from einfold.core.rounding import ceil_div

WARP = 32
VECTOR_BYTES = 16  # the most that a thread loads or stores at once
SECTOR_BYTES, LINE_BYTES = 32, 128  # of the caches
KEPT_IN_L1 = 64 * 1024  # a smaller input, in bytes, stays there
PAGE_BYTES = 2048  # of DRAM


class Rates(NamedTuple):
    """The cost model's constants, in cycles of one multiprocessor unless named otherwise.

    The defaults are an H100 SXM's. The peaks are measured. Most of the rest are fitted to the times of thousands of
    designs, and are not hardware figures. `einfold calibrate` fits them again.
    """

    # Peaks, in bytes and flops a second.
    bandwidth: float = 3.05e12
    peak_flops: tuple[float, ...] = (1600e12, 800e12, 137e12, 66e12)  # for real numbers of 1, 2, 4 and 8 bytes
    peak_tf32_flops: float = 412e12
    clock: float = 1.7e9

    launch_seconds: float = 4e-6
    extra_launch_seconds: float = 2.6e-6
    tiled_start_seconds: float = 1.5e-6
    cluster_seconds: float = 8e-7
    overlap: float = 3.7  # the norm that combines things that go on at once
    idle_share: float = 0.83  # of a last wave's idle time: the rest comes back as a higher clock

    # Between L2 and a multiprocessor.
    load_per_byte: float = 0.018
    tma_per_byte: float = 0.012
    per_tma_run: float = 1.6
    per_gathered_run: float = 2
    per_tma_straddle: float = 1.6
    per_gathered_straddle: float = 1
    store_per_byte: float = 0.042
    per_stored_run: float = 3
    per_store_request: float = 2
    per_part_sector: float = 5
    per_misaligned_run: float = 8
    load_latency: float = 940
    wgmma_hold: float = 0.5
    queue_latency: float = 1400  # while DRAM is busy reading, loads take longer and unevenly,
    multicast_latency: float = 190  # and blocks that share them also wait for each other's
    multicast_stall: float = 0.22
    across_latency: float = 255  # of a cluster along N, which lies across the order of the tiles
    bytes_per_fabric_cycle: float = 1.9  # that DRAM loses, as loads keep L2 busy

    # Instructions.
    per_box: float = 25
    per_box_line: float = 0.32
    per_cut_line: float = 7
    per_async_copy: float = 14
    per_narrow_copy: float = 9.7
    per_register_copy: float = 40
    per_conversion: float = 6
    per_store: float = 12
    per_chunk: float = 125
    per_staged_byte: float = 0.014
    per_located_mode: float = 150
    per_stage: float = 22
    least_per_stage: float = 250
    per_tile: float = 1350
    least_per_tile: float = 1400
    per_finished_vector: float = 1400  # a storer waits for the matrices once for each vector

    # Products. The four rates are real multiply-adds in a cycle.
    wgmma_per_instruction: float = 9.2
    wgmma_per_column: float = 0.505
    per_widened_element: float = 0.06
    per_late_factor: float = 0.5
    mma_f64_rate: float = 139
    mma_tf32_rate: float = 400
    mma_half_rate: float = 900
    fma_rate: float = 75
    mma_pace: float = 0.932

    # The share of something's time by which it slows the tensor cores, through power or shared memory.
    fabric_slowdown: float = 0.025
    wgmma_gather_slowdown: float = 1
    mma_gather_slowdown: float = 0.055
    mma_read_slowdown: float = 0.053
    widening_slowdown: float = 0.13
    promotion_slowdown: float = 0.15
    scattered_scale_slowdown: float = 0.12
    ragged_slowdown: float = 1.3  # ragged tiles run at another pace, so blocks drift apart and share less in L2
    small_l1_slowdown: float = 0.14  # of the whole time, if both operands are gathered in narrow vectors

    # Split-K: clearing the counters, and a block's storing or adding one tile of partial sums.
    memset_seconds: float = 9.9e-7
    per_partial_store: float = 1100
    partial_store_per_byte: float = 0.085
    per_add: float = 80
    add_per_byte: float = 0.038
    per_block: float = 1300
    second_pass_seconds: float = 1.6e-6  # of a parallel reduction, besides its bytes
    kept_in_l2: float = 2e7  # bytes
    l2_bandwidth: float = 3.4e12

    # DRAM takes this many bytes' time extra for each run, and more when the run is carried on only much later.
    row_run_bytes: float = 3.3
    k_run_bytes: float = 8.5
    store_run_bytes: float = 18
    late_load_run_bytes: float = 96
    late_store_run_bytes: float = 120
    lateness_power: float = 3
    copy_share: float = 0.92  # of the bandwidth
    copied_element_seconds: float = 9e-13  # more, where a copy cannot write vectors

    # The streaming kernels and the general one.
    streaming_efficiency: tuple[float, ...] = (0.4, 0.8, 0.97, 1, 1)  # of the bandwidth, for loads of 1 to 16 bytes
    instructions_per_cycle: float = 3.5  # of whole warps
    f64_instructions: float = 2  # the issue slots that one multiply-add in float64 takes
    streaming_latency_seconds: float = 1e-6
    reduce_batch_seconds: float = 8e-7  # for one batch of loads to arrive
    box_start_seconds: float = 1.4e-6  # more, for its tables and its two passes through shared memory
    per_box_term: float = 140  # a thread waits for each term of each step
    general_start_seconds: float = 1.3e-6
    general_steps_per_second: float = 5e9  # terms added, or modes located
    general_batch_seconds: float = 6e-7  # for one batch of loads to arrive

    # What the direct kernel and the pointwise one share. A wavefront is L1's work on one cache line.
    unit_overlap: float = 2.6  # the norm that combines a multiprocessor's units,
    memory_overlap: float = 2.3  # and the one that combines them with DRAM
    unwritten_share: float = 0.19  # of D, which is still in L2 when the kernel ends
    wasted_share: float = 0.55
    per_issued_instruction: float = 0.45
    per_wavefront: float = 0.44
    per_fetched_sector: float = 0.23
    per_fetched_line: float = 0.9
    per_stored_line: float = 2.4
    per_unused_sector: float = 0.37
    per_waited_instruction: float = 2.5  # by one warp alone
    per_waited_wavefront: float = 0.16

    shared_in_l1: float = 0.6  # of what another warp of the block loads too
    direct_start_seconds: float = 3e-7
    direct_start_instructions: float = 53
    direct_loop_instructions: float = 7.6
    direct_store_instructions: float = 17
    direct_later_waits: float = 1.4  # times as long as the first
    per_direct_tile: float = 740
    per_direct_k_tile: float = 530
    per_direct_store: float = 68
    per_team_member: float = 150
    per_waited_product: float = 4.4

    pointwise_start_seconds: float = 2e-7
    pointwise_start_instructions: float = 67
    pointwise_load_instructions: float = 1.7
    pointwise_store_instructions: float = 2.7
    pointwise_later_waits: float = 1.3
    per_pointwise_batch: float = 440

    def overlapped(self, *times: float, power: float | None = None) -> float:
        """Things that go on at once take as long as the longest, and a little more when another comes close."""
        power, total = power or self.overlap, 0.0
        for time in times:
            total += time**power
        return float(total ** (1 / power))

    def with_block_scales(self) -> "Rates":
        """Those kernels have a fit of their own. Their loads of the scales set a stage's least time."""
        return self._replace(
            least_per_stage=400, per_tile=500, overlap=5, second_pass_seconds=2.7e-6, fabric_slowdown=0.06
        )

    def peak_for_width(self, width: int) -> float:
        """For real numbers of this many bytes."""
        return self.peak_flops[width.bit_length() - 1]

    def peak_for(self, problem: Problem) -> float:
        width = max(element.dtype.part_size for element in (problem.a, problem.b) if element)
        return self.peak_tf32_flops if width == 4 and problem.tf32 else self.peak_for_width(width)

    def floor_seconds(self, problem: Problem) -> float:
        """The least time that a problem could take: to move its bytes, or to do its flops if that takes longer."""
        return max(problem.bytes / self.bandwidth, problem.flops / self.peak_for(problem))


class Peaks(NamedTuple):
    """What sets one model apart from another, in bytes, flops and cycles a second. The defaults are an H100 SXM's."""

    bandwidth: float = Rates().bandwidth
    half_flops: float = Rates().peak_for_width(2)
    tf32_flops: float = Rates().peak_tf32_flops
    single_flops: float = 66e12  # without tensor cores
    double_flops: float = Rates().peak_for_width(8)
    clock: float = Rates().clock
    l2_bytes: float = 50 * 2**20


H100_RATES, H100_PEAKS, H100_MULTIPROCESSORS = Rates(), Peaks(), 132


@lru_cache(maxsize=16)
def _scaled_rates(peaks: Peaks, multiprocessors: int, is_hopper: bool) -> Rates:
    """An H100's, scaled to these peaks. No kernel is taken to do more in a cycle than it does there."""
    h100, cycles = H100_RATES, multiprocessors * peaks.clock
    gain = Peaks._make(own / theirs for own, theirs in zip(peaks, H100_PEAKS, strict=True))
    cycles_gain = cycles / (H100_MULTIPROCESSORS * h100.clock)
    half, single, double = (
        min(each / cycles_gain, 1) for each in (gain.half_flops, gain.single_flops, gain.double_flops)
    )
    in_pieces = h100.peak_for_width(4) * gain.half_flops * is_hopper
    float32_flops = max(in_pieces, peaks.single_flops, peaks.double_flops)
    return h100._replace(
        bandwidth=peaks.bandwidth,
        peak_flops=(2 * peaks.half_flops, peaks.half_flops, float32_flops, peaks.double_flops),
        peak_tf32_flops=peaks.tf32_flops,
        clock=peaks.clock,
        wgmma_per_column=h100.wgmma_per_column / half,
        mma_half_rate=min(h100.mma_half_rate, peaks.half_flops / 2 / cycles),
        mma_tf32_rate=min(h100.mma_tf32_rate, peaks.tf32_flops / 2 / cycles),
        mma_f64_rate=h100.mma_f64_rate * double,
        fma_rate=h100.fma_rate * single,
        kept_in_l2=h100.kept_in_l2 * gain.l2_bytes,
        l2_bandwidth=max(h100.l2_bandwidth * cycles_gain, peaks.bandwidth),
        f64_instructions=max(h100.f64_instructions, 1 / double),  # an H100's tensor cores do one in a slot's time
        general_steps_per_second=h100.general_steps_per_second * gain.clock,
    )


def term_instructions(problem: Problem, rates: Rates) -> float:
    """The issue slots that one term of a sum takes. Integers multiply at half rate."""
    accumulator = problem.accumulator
    if not is_inexact(accumulator):
        return 1 if problem.b is None else 6 if accumulator.size == 8 else 2
    each = rates.f64_instructions if accumulator.part_size == 8 else 1
    return accumulator.parts * max(each / 2, 1) if problem.b is None else accumulator.parts**2 * each


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # bytes that one block may have
    rates: Rates = H100_RATES
    peaks: Peaks = H100_PEAKS

    def __hash__(self) -> int:
        return hash(self.name)  # it is in the key of every decision, and the rates are many

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    @property
    def has_fast_f64(self) -> bool:
        """Whether its f64 tensor cores keep up with its f32 cores. They are 32 or 64 times slower on most models."""
        return 3 * self.peaks.double_flops >= self.peaks.single_flops

    @property
    def peak_rates(self) -> Rates:
        """What its peaks alone imply, with no fit. The floors that a user sees are by these."""
        return _scaled_rates(self.peaks, self.multiprocessors, self.is_hopper)

    def with_peaks(self, peaks: Peaks) -> "Gpu":
        return replace(self, peaks=peaks, rates=_scaled_rates(peaks, self.multiprocessors, self.is_hopper))

    @property
    def architecture(self) -> str:
        return "sm_90a" if self.is_hopper else "sm_{}{}".format(*self.capability)

    def streaming_seconds(
        self,
        traffic: float,
        vector_bytes: int,
        units: int,
        instructions: float,
        wavefronts: float,
        in_flight: int = 1,
        waiting: float = 0,
    ) -> float:
        """A streaming kernel's time: the longest of moving the bytes and issuing the instructions, and the latency.

        The work comes in `units`, each with so many instructions and so many wavefronts of L1 and shared memory.
        A multiprocessor needs `in_flight` of them at once to get its share of the bandwidth. A thread is `waiting`
        so many seconds for its loads, after the first.
        """
        rates = self.rates
        efficiency = rates.streaming_efficiency[vector_bytes.bit_length() - 1]  # narrow loads keep too little in flight
        memory = traffic / (rates.bandwidth * efficiency) * max(in_flight * self.multiprocessors / units, 1)
        turn = ceil_div(units, self.multiprocessors) / rates.clock
        busy = rates.overlapped(memory, turn * instructions / rates.instructions_per_cycle, turn * wavefronts, waiting)
        return rates.launch_seconds + rates.streaming_latency_seconds + busy


H100 = Gpu("H100", (9, 0), H100_MULTIPROCESSORS, 232448)
_A100_PEAKS = Peaks(1.86e12, 312e12, 156e12, 19.5e12, 19.5e12, 1.41e9, 40 * 2**20)  # the SXM with 80 GB
KNOWN = {"h100": H100, "a100": Gpu("A100", (8, 0), 108, 166912).with_peaks(_A100_PEAKS)}
