"""The cost model: a design's estimated time. It has only to put designs in the right order."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import gcd, sqrt
from typing import NamedTuple

from einfold.core.problem import Problem, size
from einfold.core.rounding import ceil_div
from einfold.engines.cuda.gpu import SECTOR_BYTES, VECTOR_BYTES, WARP, Gpu, Rates

from .design import Design
from .mainloops import Family, Tile
from .tiling_order import short_store_run

_LEAST_L1_FROM = 195 * 1024  # a block with more shared memory gets the largest carve-out, which leaves L1 28 KB


class _Loads(NamedTuple):
    """The cycles that it takes to fill one stage."""

    fabric: float  # between L2 and the multiprocessor
    boxes: float  # to issue TMA's boxes
    copies: float  # to issue a gather's copies


def seconds(design: Design) -> float:
    rates, split, loads = design.family.rates, design.split, _loads(design)
    total = rates.launch_seconds + rates.tiled_start_seconds + rates.cluster_seconds * (design.cluster_size > 1)
    total += design.a.packing_seconds + design.b.packing_seconds + split.seconds(rates, split.clusters_at_once)
    dram_cycles = _dram_cycles(design, loads)
    stage = _stage_cycles(design, loads, _dram_cycles_per_stage(design, dram_cycles))
    busy, tail = _cycles_on_chip(design, stage)
    # The stores of an unsplit tile are part of DRAM's work. Partial sums move once that is over, and so do the few
    # results of a product that streams its weights.
    during, after = (0, tail) if split.reduction or design.family.is_scaled else (tail, 0)
    return total + (rates.overlapped(busy + during, dram_cycles) * _l1_factor(design) + after) / rates.clock


def _l1_factor(design: Design) -> float:
    """Narrow vectors pass through L1, of which a tile that fills shared memory leaves too little."""
    if design.shared.total <= _LEAST_L1_FROM:
        return 1
    narrow = sum([each.dram_bytes for each in (design.a, design.b) if each.load.vector_bytes < VECTOR_BYTES])
    return 1 + design.family.rates.small_l1_slowdown * narrow / (design.a.dram_bytes + design.b.dram_bytes)


def head_start(design: Design) -> int:
    """The k-tiles that the first of two slices takes over from the second."""
    loads = _loads(design)
    dram_cycles = _dram_cycles_per_stage(design, _dram_cycles(design, loads))
    return round(design.split.partial_store_cycles / max(_stage_cycles(design, loads, dram_cycles), dram_cycles) / 2)


def _loads(design: Design) -> _Loads:
    fabric = boxes = copies = 0.0
    loads = (design.a.load, design.cluster[1]), (design.b.load, design.cluster[0])
    for load, sharers in loads[:1] if design.b_is_resident else loads:
        if load.boxes:
            fabric, boxes = fabric + load.fabric_cycles / sharers, boxes + load.issue_cycles / sharers
        else:
            fabric, copies = fabric + load.fabric_cycles, copies + load.issue_cycles
    return _Loads(fabric, boxes, copies)


def _dram_cycles(design: Design, loads: _Loads) -> float:
    rates, problem, split = design.family.rates, design.problem, design.split
    written = split.spilled_bytes if split.reduction == "parallel" else problem.bytes_of("d")
    dram_bytes = problem.bytes_of("c") + written * design.store.dram_factor + design.a.dram_bytes + design.b.dram_bytes
    dram_bytes += split.tiles * design.cluster_size * split.k_tiles * loads.fabric * rates.bytes_per_fabric_cycle
    return dram_bytes / rates.bandwidth * rates.clock


def _dram_cycles_per_stage(design: Design, dram_cycles: float) -> float:
    """The time that DRAM works while each block takes one stage."""
    split = design.split
    return dram_cycles * min(split.units, split.clusters_at_once) / (split.tiles * split.k_tiles)


@lru_cache(maxsize=1024)
def product_cycles(family: Family, rows: int, columns: int, depth: int) -> float:
    return family.cycles(rows, columns, depth)


def _stage_cycles(design: Design, loads: _Loads, dram_cycles: float) -> float:
    rates, family, problem = design.family.rates, design.family, design.problem
    fabric, boxes, copies = loads
    products = product_cycles(family, design.m.size, design.n.size, design.k.size) + rates.per_stage
    if family.is_scaled:
        products += _late_scales_cycles(design)
    if family.has_tma:
        products += rates.fabric_slowdown * fabric + rates.wgmma_gather_slowdown * copies
        if design.n.tiles > 1:
            ragged = 2 - design.m.used / design.m.filled - design.n.used / design.n.filled
            products += rates.ragged_slowdown * min(ragged, 0.05) * fabric
    else:
        products += rates.mma_gather_slowdown * copies
    # A stage is filled, waits, is used, and with wgmma is held until the next is under way.
    round_trip = rates.load_latency + fabric + products
    if family.has_tma:
        reading = min(dram_cycles / products, 1) * (1 - problem.bytes_of("d") / problem.bytes)
        multicast = reading**2 * (design.cluster_size > 1)
        round_trip += rates.wgmma_hold * products + rates.queue_latency * reading
        round_trip += rates.multicast_latency * multicast + rates.across_latency * (design.cluster[1] > 1)
        products *= 1 + rates.multicast_stall * multicast
    busy = rates.overlapped(products, fabric, boxes + copies, rates.least_per_stage)
    return max(busy, round_trip / design.shared.stages)


def _late_scales_cycles(design: Design) -> float:
    """Scales for each column are read and multiplied out while the tensor cores wait."""
    rows, columns = design.scales
    factors = (columns.share == 1) * columns.elements * (2 if rows.elements > 1 and rows.share == 1 else 1)
    return design.m.size // 64 * factors * design.family.rates.per_late_factor


def _cycles_on_chip(design: Design, stage: float) -> tuple[float, float]:
    """Until the last product, and after it."""
    rates = design.family.rates
    rows, columns, shared, store = design.m.size, design.n.size, design.shared, _store_cycles(design)
    staged_size = max(design.epilogue.staged_size, 2 if design.store.lines_are_rows else 4)
    staging = rows * columns * staged_size * rates.per_staged_byte * (1 + design.store.is_reordered)
    waiting = store * max(0, 1 - shared.chunks * shared.chunk_columns / columns)
    if not design.family.has_tma and design.store.cycles > rows * columns * rates.per_part_sector:
        waiting = store  # storing each element alone holds up the gather, which shares its path
    threads = design.storer_threads
    located = ceil_div(rows, threads) * design.m.changing_modes + ceil_div(columns, threads) * design.n.changing_modes
    storers = store + located * rates.per_located_mode
    if design.epilogue.inputs == "staged_c":
        filling, refilling = _fill_cycles(design)
        storers, staging, waiting = storers + filling, 2 * staging, waiting + refilling
    split, at_once = design.split, design.split.clusters_at_once
    leaving, storing = max(staging, waiting), split.partial_store_cycles / (1 + split.has_head_start)
    if not split.in_one_launch:
        tile = ceil_div(split.k_tiles, split.slices) * stage + rates.per_tile
        wave = rates.overlapped(tile + leaving, storers, rates.least_per_tile)
        return (_waves(rates, split.units, at_once) - 1) * wave + tile, leaving + store
    whole = rates.overlapped(split.k_tiles * stage + rates.per_tile + leaving, storers, rates.least_per_tile)
    share = ceil_div(split.shared * split.k_tiles, split.shares) * stage
    share += ceil_div(split.pieces, split.shares) * (rates.per_tile + storing)
    if split.reduction == "serial":  # each unit is a block of its own
        share += rates.per_block
    rereading = _reread_bytes(design) / rates.bandwidth * rates.clock
    shares = rates.overlapped(_waves(rates, split.shares, at_once) * share - storing, rereading)
    finished_earlier = (ceil_div(split.shared, at_once) - 1) * (leaving + split.add_cycles * split.slices)
    return (split.tiles - split.shared) / at_once * whole + shares + finished_earlier, storing + leaving + store


def _store_cycles(design: Design) -> float:
    """The storers' time to write one tile. Chunks may cut its runs short."""
    rates = design.family.rates
    store, each, chunk = design.store, design.problem.d.dtype.size, design.shared.chunk_columns
    cycles = store.cycles * design.epilogue.staged_size / each + design.n.size / chunk * rates.per_chunk
    if design.epilogue.inputs == "matrices":
        elements = design.m.size * design.n.size / design.storer_threads
        cycles += elements * design.epilogue.staged_size / VECTOR_BYTES * rates.per_finished_vector
    run_bytes, alignment = store.run_bytes, store.alignment
    if store.lines_are_rows and not store.run_positions and chunk * each < run_bytes:
        run_bytes, alignment = chunk * each, gcd(alignment, chunk * each)
    if alignment >= SECTOR_BYTES or design.split.reduction == "parallel":
        return cycles
    runs = design.m.used * design.n.used * each / run_bytes
    return cycles + runs * (1 - alignment / SECTOR_BYTES) * rates.per_misaligned_run


def _fill_cycles(design: Design) -> tuple[float, float]:
    """What a staged C takes of the storers' time, and how much of that the consumers wait for."""
    rates = design.family.rates
    assert design.store.fill is not None
    shared, copies = design.shared, design.store.fill.cycles * sqrt(128 / design.storer_threads)
    rounds = max(design.n.size / (shared.chunks * shared.chunk_columns), 1)
    return copies + rounds * rates.load_latency, (rounds - 1) * (copies / rounds + rates.load_latency)


def _waves(rates: Rates, units: int, at_once: int) -> float:
    waves = units / at_once
    return max(waves + rates.idle_share * (-waves % 1), 1)


def _reread_bytes(design: Design) -> float:
    """Shares that start at different k need an operand's tile at different times, and L2 may not keep it so long."""
    split, (rows, columns) = design.split, design.grid
    if split.is_aligned:
        return 0
    tiles = min(split.shared, rows * columns)  # of one batch
    height = max(min(rows, sqrt(tiles)), tiles / columns)
    depth = split.k_tiles * design.k.size * split.shared / tiles
    a = design.m.size * design.cluster[0] * design.family.a.size * depth * (tiles > height)
    b = design.n.size * design.cluster[1] * design.family.b.size * depth * (height > 1)
    distinct = a * height + b * tiles / height
    return tiles * (a + b) * max(1 - design.family.rates.kept_in_l2 / max(distinct, 1), 0)


def floor(problem: Problem, gpu: Gpu) -> float:
    """Seconds that no design beats by much."""
    rates = gpu.rates
    one_tile = (rates.per_tile + rates.load_latency) / rates.clock
    return rates.launch_seconds + rates.tiled_start_seconds + max(rates.floor_seconds(problem), one_tile)


def lower_bounds(problem: Problem, family: Family, tiles: Iterable[Tile], gpu: Gpu) -> Iterator[float]:
    """Roughly the time that each tile would take if the strides were ideal. It is flat, to be quick."""
    rates, m, n, k, l = family.rates, size(problem.m), size(problem.n), size(problem.k), size(problem.l)
    power, at_once, m_modes, n_modes = rates.overlap, gpu.multiprocessors, len(problem.m), len(problem.n)
    memory, result_size = (problem.bytes / rates.bandwidth * rates.clock) ** power, problem.d.dtype.size
    slice_cycles = m * n * l * family.accumulator.size / rates.l2_bandwidth * rates.clock
    m_run, n_run = short_store_run(problem.m, result_size), short_store_run(problem.n, result_size)
    for tile in tiles:
        rows, columns, depth = tile
        stage, per_row_mode, per_column_mode = least_cycles(family, tile)
        filled_rows, filled_columns = rows - rows % m_run or rows, columns - columns % n_run or columns
        count, k_tiles = -(-m // filled_rows) * -(-n // filled_columns) * l, -(-k // depth)
        storing = min(rows, m) * min(columns, n) * result_size * rates.store_per_byte
        staging = rows * columns * result_size * rates.per_staged_byte
        multiplying = k_tiles * stage + rates.per_tile
        wave = max(multiplying + staging, storing + per_row_mode * m_modes + per_column_mode * n_modes)
        waves, tail = count / at_once, staging + storing
        busy = multiplying + tail + (waves + rates.idle_share * (-waves % 1) - 1) * wave * (waves > 1)
        if k_tiles >= 8:  # stream-K evens out the last wave
            busy = min(busy, max(waves, 0.5) * wave + tail + rates.per_tile + 2 * rates.per_partial_store)
        cycles = (busy**power + memory) ** (1 / power)
        if (slices := min(at_once // count, k_tiles // 2)) > 1:
            busy = -(-k_tiles // slices) * stage + rates.per_tile
            reducing = tail + slices * slice_cycles + rates.second_pass_seconds * rates.clock
            cycles = min(cycles, (busy**power + memory) ** (1 / power) + reducing)
        yield rates.launch_seconds + rates.tiled_start_seconds + cycles / rates.clock


@lru_cache(maxsize=4096)
def least_cycles(family: Family, tile: Tile) -> tuple[float, float, float]:
    """For a stage, and for the storers to locate a mode of the rows and one of the columns."""
    (rows, columns, depth), rates = tile, family.rates
    a_bytes, b_bytes = rows * depth * family.a.size, columns * depth * family.b.size
    products, threads = family.cycles(rows, columns, depth) + rates.per_stage, family.storer_threads(rows, columns)
    if family.has_tma:  # two blocks may share the larger operand
        fabric, copies = (a_bytes + b_bytes - max(a_bytes, b_bytes) / 2) * rates.tma_per_byte, 0.0
    else:
        fabric = (a_bytes + b_bytes) * rates.load_per_byte
        copies = (a_bytes + b_bytes) / VECTOR_BYTES / WARP * rates.per_async_copy
    stage = rates.overlapped(products + rates.mma_gather_slowdown * copies, fabric, copies, rates.least_per_stage)
    return stage, ceil_div(rows, threads) * rates.per_located_mode, ceil_div(columns, threads) * rates.per_located_mode
