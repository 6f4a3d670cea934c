"""The cost model: a design's time on an H100. It has only to put designs in the right order."""

from math import sqrt

from ...problem import Problem, Role, size
from ...rounding import ceil_div
from ..gpu import BANDWIDTH, Gpu
from . import copying, rates
from .design import Design
from .family import Family


def overlapped(*times: float) -> float:
    """Things that go on at once take as long as the longest, and a little more when another comes close."""
    total: float = sum([time**rates.OVERLAP for time in times]) ** (1 / rates.OVERLAP)
    return total


def seconds(design: Design, gpu: Gpu) -> float:
    problem, split, dram_cycles = design.problem, design.split, _dram_cycles(design)
    total = rates.LAUNCH_SECONDS + rates.TILED_START_SECONDS + design.a.packing_seconds + design.b.packing_seconds
    total += split.seconds(gpu.clusters(design.cluster_size))
    busy, tail = _cycles_on_chip(design, gpu, dram_cycles)
    # The stores of an unsplit tile are part of DRAM's work. Partial sums move once that is over.
    cycles = overlapped(busy, dram_cycles) + tail if split.reduction else overlapped(busy + tail, dram_cycles)
    total += cycles / rates.CLOCK
    total = _with_novelty(total, problem, design.family, design.m.size, design.n.size, design.k.size)
    if design.family.stock and design.m.size == design.n.size and not design.store.lines_are_rows:
        total *= 1.003  # a tie between a square tile and its mirror image always goes the same way
    return total * (1.005 if design.cluster_size > 1 else 1)  # a tie goes to the simpler launch


def head_start(design: Design, gpu: Gpu) -> int:
    """The k-tiles that the first of two slices takes over from the second."""
    dram_cycles = _dram_cycles_per_stage(design, gpu, _dram_cycles(design))
    return round(design.split.put_cycles / max(_stage_cycles(design, dram_cycles), dram_cycles) / 2)


def _dram_cycles(design: Design) -> float:
    problem, split = design.problem, design.split
    written = split.spilled_bytes if split.reduction == "parallel" else problem.bytes_of("d")
    dram_bytes = problem.bytes_of("c") + written * design.store.dram_factor + design.a.dram_bytes + design.b.dram_bytes
    return dram_bytes / BANDWIDTH * rates.CLOCK


def _dram_cycles_per_stage(design: Design, gpu: Gpu, dram_cycles: float) -> float:
    """The time that DRAM works while each block takes one stage."""
    split = design.split
    return dram_cycles * min(split.units, gpu.clusters(design.cluster_size)) / (split.tiles * split.k_tiles)


def _stage_cycles(design: Design, dram_cycles: float) -> float:
    fabric = boxes = copies = 0.0
    loads = [(design.a.load, design.cluster[1])] + ([] if design.b_stays else [(design.b.load, design.cluster[0])])
    for load, sharers in loads:
        if load.boxes:
            merged = 1 + rates.MERGED_SHARE * (load is design.b.load and sharers == 1 < design.m.tiles)
            fabric, boxes = fabric + load.fabric_cycles / sharers / merged, boxes + load.issue_cycles / sharers
        else:
            fabric, copies = fabric + load.fabric_cycles, copies + load.issue_cycles
    products = design.family.cycles(design.m.size, design.n.size, design.k.size) + rates.PER_STAGE
    products += rates.FABRIC_DRAG * fabric + copies * (
        rates.WGMMA_GATHER_DRAG if design.family.has_tma else rates.MMA_GATHER_DRAG
    )
    if design.family.has_tma and design.n.tiles > 1:
        ragged = 2 - design.m.used / design.m.filled - design.n.used / design.n.filled
        products += rates.RAGGED_DRAG * min(ragged, 0.05) * fabric
    dram_load = min(dram_cycles / products, 1)
    multicast = dram_load * (design.cluster_size > 1)
    # A stage is filled, waits, is used, and with wgmma is held until the next is under way.
    round_trip = rates.LOAD_LATENCY + fabric + products
    if design.family.has_tma:
        round_trip += rates.WGMMA_HOLD * products + rates.QUEUE_LATENCY * dram_load
        round_trip += rates.MULTICAST_LATENCY * multicast + rates.ACROSS_LATENCY * (design.cluster[1] > 1)
    products *= 1 + rates.MULTICAST_STALL * multicast
    return max(overlapped(products, fabric, boxes + copies, rates.LEAST_PER_STAGE), round_trip / design.shared.stages)


def _cycles_on_chip(design: Design, gpu: Gpu, dram_cycles: float) -> tuple[float, float]:
    """Until the last product, and after it."""
    rows, columns, staged_size, shared = design.m.size, design.n.size, design.epilogue.staged_size, design.shared
    store: float = (
        design.store.cycles * staged_size / design.problem.d.dtype.size
        + columns / shared.chunk_columns * rates.PER_CHUNK
    )
    store *= sqrt(128 / design.storer_threads)
    store += design.epilogue.finishing_cycles(rows * columns / design.storer_threads)
    staging = rows * columns * max(staged_size, 2 if design.store.lines_are_rows else 4) * rates.PER_STAGED_BYTE
    waiting = store * max(0, 1 - shared.chunks * shared.chunk_columns / columns)
    if not design.family.has_tma and design.store.cycles > rows * columns * rates.PER_PART_SECTOR:
        waiting = store  # storing each element alone holds up the gather, which shares its path
    storers = store
    if design.epilogue.inputs == "staged_c":
        filling, refilling = _fill_cycles(design)
        storers, staging, waiting = store + filling, 2 * staging, waiting + refilling
    split, at_once = design.split, gpu.clusters(design.cluster_size)
    stage = _stage_cycles(design, _dram_cycles_per_stage(design, gpu, dram_cycles))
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
    tile = max(k_tiles * stage + rates.PER_TILE, rates.LEAST_PER_TILE)

    def taking(waves: float) -> float:
        return overlapped(waves * tile / rates.CLOCK, problem.bytes / BANDWIDTH)

    total = taking(waves := max(tiles / gpu.multiprocessors, min(1, 8 / k_tiles)))
    if waves < 1:
        total = min(total + rates.SECOND_PASS_SECONDS, taking(1))
    total += rates.LAUNCH_SECONDS + rates.TILED_START_SECONDS
    usual_depth = next((tile[2] for tile in family.stock if tile[:2] == (rows, columns)), depth)
    return _with_novelty(total, problem, family, rows, columns, usual_depth)
