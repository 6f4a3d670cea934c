"""The cost model: a design's time on an H100. It has only to put designs in the right order."""

from math import gcd, sqrt
from typing import NamedTuple

from ...problem import Problem, Role, size
from ...rounding import ceil_div
from ..gpu import BANDWIDTH, SECTOR_BYTES, Gpu
from . import copying, rates
from .design import Design
from .family import Family


def overlapped(*times: float) -> float:
    """Things that go on at once take as long as the longest, and a little more when another comes close."""
    total: float = sum([time**rates.OVERLAP for time in times]) ** (1 / rates.OVERLAP)
    return total


class _Loads(NamedTuple):
    """The cycles that it takes to fill one stage."""

    fabric: float
    boxes: float
    copies: float


def seconds(design: Design, gpu: Gpu) -> float:
    problem, split, loads = design.problem, design.split, _loads(design)
    total = rates.LAUNCH_SECONDS + rates.TILED_START_SECONDS + rates.CLUSTER_SECONDS * (design.cluster_size > 1)
    total += design.a.packing_seconds + design.b.packing_seconds + split.seconds(gpu.clusters(design.cluster_size))
    dram_cycles = _dram_cycles(design, loads)
    stage = _stage_cycles(design, loads, _dram_cycles_per_stage(design, gpu, dram_cycles))
    busy, tail = _cycles_on_chip(design, gpu, stage)
    # The stores of an unsplit tile are part of DRAM's work. Partial sums move once that is over.
    cycles = overlapped(busy, dram_cycles) + tail if split.reduction else overlapped(busy + tail, dram_cycles)
    total += cycles / rates.CLOCK
    total = _with_novelty(total, problem, design.family, design.m.size, design.n.size, design.k.size)
    if design.family.stock and design.m.size == design.n.size and not design.store.lines_are_rows:
        total *= 1.003  # a tie between a square tile and its mirror image always goes the same way
    return total


def head_start(design: Design, gpu: Gpu) -> int:
    """The k-tiles that the first of two slices takes over from the second."""
    loads = _loads(design)
    dram_cycles = _dram_cycles_per_stage(design, gpu, _dram_cycles(design, loads))
    return round(design.split.put_cycles / max(_stage_cycles(design, loads, dram_cycles), dram_cycles) / 2)


def _loads(design: Design) -> _Loads:
    fabric = boxes = copies = 0.0
    loads = [(design.a.load, design.cluster[1])] + ([] if design.b_stays else [(design.b.load, design.cluster[0])])
    for load, sharers in loads:
        if load.boxes:
            fabric, boxes = fabric + load.fabric_cycles / sharers, boxes + load.issue_cycles / sharers
        else:
            fabric, copies = fabric + load.fabric_cycles, copies + load.issue_cycles
    return _Loads(fabric, boxes, copies)


def _dram_cycles(design: Design, loads: _Loads) -> float:
    problem, split = design.problem, design.split
    written = split.spilled_bytes if split.reduction == "parallel" else problem.bytes_of("d")
    dram_bytes = problem.bytes_of("c") + written * design.store.dram_factor + design.a.dram_bytes + design.b.dram_bytes
    dram_bytes += split.tiles * design.cluster_size * split.k_tiles * loads.fabric * rates.BYTES_PER_FABRIC_CYCLE
    return dram_bytes / BANDWIDTH * rates.CLOCK


def _dram_cycles_per_stage(design: Design, gpu: Gpu, dram_cycles: float) -> float:
    """The time that DRAM works while each block takes one stage."""
    split = design.split
    return dram_cycles * min(split.units, gpu.clusters(design.cluster_size)) / (split.tiles * split.k_tiles)


def _stage_cycles(design: Design, loads: _Loads, dram_cycles: float) -> float:
    (fabric, boxes, copies), family, problem = loads, design.family, design.problem
    products = family.cycles(design.m.size, design.n.size, design.k.size) + rates.PER_STAGE
    if family.has_tma:
        products += rates.FABRIC_DRAG * fabric + rates.WGMMA_GATHER_DRAG * copies
        if design.n.tiles > 1:
            ragged = 2 - design.m.used / design.m.filled - design.n.used / design.n.filled
            products += rates.RAGGED_DRAG * min(ragged, 0.05) * fabric
    else:
        products += rates.MMA_GATHER_DRAG * copies
    # A stage is filled, waits, is used, and with wgmma is held until the next is under way.
    round_trip = rates.LOAD_LATENCY + fabric + products
    if family.has_tma:
        reading = min(dram_cycles / products, 1) * (1 - problem.bytes_of("d") / problem.bytes)
        multicast = reading**2 * (design.cluster_size > 1)
        round_trip += rates.WGMMA_HOLD * products + rates.QUEUE_LATENCY * reading
        round_trip += rates.MULTICAST_LATENCY * multicast + rates.ACROSS_LATENCY * (design.cluster[1] > 1)
        products *= 1 + rates.MULTICAST_STALL * multicast
    return max(overlapped(products, fabric, boxes + copies, rates.LEAST_PER_STAGE), round_trip / design.shared.stages)


def _cycles_on_chip(design: Design, gpu: Gpu, stage: float) -> tuple[float, float]:
    """Until the last product, and after it."""
    rows, columns, shared, store = design.m.size, design.n.size, design.shared, _store_cycles(design)
    staged_size = max(design.epilogue.staged_size, 2 if design.store.lines_are_rows else 4)
    staging = rows * columns * staged_size * rates.PER_STAGED_BYTE * (1 + design.store.is_reordered)
    waiting = store * max(0, 1 - shared.chunks * shared.chunk_columns / columns)
    if not design.family.has_tma and design.store.cycles > rows * columns * rates.PER_PART_SECTOR:
        waiting = store  # storing each element alone holds up the gather, which shares its path
    located = sum([ceil_div(each.size, design.storer_threads) * each.changing_modes for each in (design.m, design.n)])
    storers = store + located * rates.PER_LOCATED_MODE
    if design.epilogue.inputs == "staged_c":
        filling, refilling = _fill_cycles(design)
        storers, staging, waiting = storers + filling, 2 * staging, waiting + refilling
    split, at_once = design.split, gpu.clusters(design.cluster_size)
    leaving, put = max(staging, waiting), split.put_cycles / (1 + split.has_head_start(gpu))
    if not split.in_one_launch:
        tile = ceil_div(split.k_tiles, split.slices) * stage + rates.PER_TILE
        earlier = (_waves(split.units, at_once) - 1) * overlapped(tile + leaving, storers, rates.LEAST_PER_TILE)
        return earlier + tile, leaving + store
    whole = overlapped(split.k_tiles * stage + rates.PER_TILE + leaving, storers, rates.LEAST_PER_TILE)
    share = ceil_div(split.shared * split.k_tiles, split.shares) * stage
    share += ceil_div(split.pieces, split.shares) * (rates.PER_TILE + put)
    if split.reduction == "serial":  # each unit is a block of its own
        share += rates.PER_BLOCK
    shares = overlapped(_waves(split.shares, at_once) * share - put, _reread_bytes(design) / BANDWIDTH * rates.CLOCK)
    finished_earlier = (ceil_div(split.shared, at_once) - 1) * (leaving + split.add_cycles * split.slices)
    return (split.tiles - split.shared) / at_once * whole + shares + finished_earlier, put + leaving + store


def _store_cycles(design: Design) -> float:
    """The storers' time to write one tile. Chunks may cut its runs short."""
    store, each, chunk = design.store, design.problem.d.dtype.size, design.shared.chunk_columns
    cycles = store.cycles * design.epilogue.staged_size / each + design.n.size / chunk * rates.PER_CHUNK
    cycles += design.epilogue.finishing_cycles(design.m.size * design.n.size / design.storer_threads)
    run_bytes, alignment = store.run_bytes, store.alignment
    if store.lines_are_rows and not store.run_positions and chunk * each < run_bytes:
        run_bytes, alignment = chunk * each, gcd(alignment, chunk * each)
    if alignment >= SECTOR_BYTES or design.split.reduction == "parallel":
        return cycles
    runs = design.m.used * design.n.used * each / run_bytes
    return cycles + runs * (1 - alignment / SECTOR_BYTES) * rates.PER_MISALIGNED_RUN


def _fill_cycles(design: Design) -> tuple[float, float]:
    """What a staged C takes of the storers' time, and how much of that the consumers wait for."""
    assert design.store.fill is not None
    shared, copies = design.shared, design.store.fill.cycles * sqrt(128 / design.storer_threads)
    laps = max(design.n.size / (shared.chunks * shared.chunk_columns), 1)
    return copies + laps * rates.LOAD_LATENCY, (laps - 1) * (copies / laps + rates.LOAD_LATENCY)


def _waves(units: int, at_once: int) -> float:
    waves = units / at_once
    return max(waves + rates.IDLE_SHARE * (-waves % 1), 1)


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
    return tiles * (a + b) * max(1 - rates.KEPT_IN_L2 / max(distinct, 1), 0)


def copy_bytes(problem: Problem, role: Role, family: Family) -> int:
    """Of an operand's packed copy, without padding."""
    return problem.bytes_of(role) // problem.dtype(role).size * family.form(role).size


def pack_seconds(problem: Problem, role: Role, family: Family) -> float:
    return copying.ideal_seconds(problem.bytes_of(role) + copy_bytes(problem, role, family))


def _with_novelty(seconds: float, problem: Problem, family: Family, rows: int, columns: int, depth: int) -> float:
    """An unusual tile must earn its compile, so that like problems share a kernel."""
    if (rows, columns, depth) in family.stock:
        return seconds
    odd_width = columns & (columns - 1) and size(problem.n) > 4 * columns  # and not to fit a short group
    odd_depth = depth != family.depths[0] and size(problem.k) > 256
    seconds *= (1.02 if odd_width else 1) * (1.01 if odd_depth else 1)
    return seconds + min(8e-6, 0.15 * seconds) if family.stock else seconds  # 8 us repay a compile in 100,000 calls


def hope(problem: Problem, family: Family, rows: int, columns: int, gpu: Gpu) -> float:
    """About the time that tiles of this shape would take if the strides were ideal. It orders the search."""
    depth = family.depths[0]
    stage_bytes = (rows * family.a.size + columns * family.b.size) * depth
    products = family.cycles(rows, columns, depth) + rates.PER_STAGE
    stage = overlapped(products, 0.7 * stage_bytes * rates.LOAD_PER_BYTE, rates.LEAST_PER_STAGE)
    tiles = ceil_div(size(problem.m), rows) * ceil_div(size(problem.n), columns) * size(problem.l)
    k_tiles = size(problem.k) / depth
    threads = family.storer_threads(rows, columns)
    located = ceil_div(rows, threads) * len(problem.m) + ceil_div(columns, threads) * len(problem.n)
    storers = rows * columns * problem.d.dtype.size * rates.STORE_PER_BYTE + located * rates.PER_LOCATED_MODE
    tile = max(k_tiles * stage + rates.PER_TILE, storers, rates.LEAST_PER_TILE)

    def taking(waves: float) -> float:
        return overlapped(waves * tile / rates.CLOCK, problem.bytes / BANDWIDTH)

    total = taking(waves := max(tiles / gpu.multiprocessors, min(1, 8 / k_tiles)))
    if waves < 1:
        total = min(total + rates.SECOND_PASS_SECONDS, taking(1))
    total += rates.LAUNCH_SECONDS + rates.TILED_START_SECONDS
    usual_depth = next((tile[2] for tile in family.stock if tile[:2] == (rows, columns)), depth)
    return _with_novelty(total, problem, family, rows, columns, usual_depth)
