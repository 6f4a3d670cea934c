"""The cost model: a design's time on an H100. It has only to put designs in the right order."""

from ...problem import Problem, Role, size
from ..gpu import BANDWIDTH, Gpu
from . import copying
from .design import Design
from .family import Family
from .feeds import Feed
from .tiling import ceil_div
from .traffic import LOAD_PER_BYTE

CLOCK = 1.7e9
LAUNCH_SECONDS, EXTRA_LAUNCH_SECONDS = 2.5e-6, 2e-6

# Cycles, fitted to timings on an H100.
PER_STAGE, LEAST_PER_STAGE, LOAD_LATENCY = 20, 250, 1500
PER_TILE, LEAST_PER_TILE = 300, 1200

# A run this much shorter than it is would reach DRAM's full rate.
LOAD_RUN_OVERHEAD, STORE_RUN_OVERHEAD = 8, 12


def overlapped(*times: float) -> float:
    """Things that go on at once take as long as the longest, and a little more when another comes close."""
    total: float = sum(time**4 for time in times) ** 0.25
    return total


def seconds(design: Design, gpu: Gpu) -> float:
    problem, a, b = design.problem, design.a.load, design.b.load
    rows, columns, slices = design.m.size, design.n.size, design.slices
    staged_size = design.epilogue.staged_size

    if design.b_stays:
        b = b._replace(fabric_cycles=0, issue_cycles=0)
    fabric = a.fabric_cycles / design.cluster[1] + b.fabric_cycles / design.cluster[0]
    issue = max(a.issue_cycles, b.issue_cycles) if a.boxes and b.boxes else a.issue_cycles + b.issue_cycles
    products = design.family.cycles(rows, columns, design.k.size) + PER_STAGE
    round_trip = (LOAD_LATENCY + fabric + products * (1.3 if design.family.has_tma else 1)) / design.shared.stages
    stage = max(overlapped(products, fabric, issue, LEAST_PER_STAGE), round_trip)

    store = design.store.cycles * staged_size / problem.d.dtype.size * (128 / design.storer_threads) ** 0.5
    staging = rows * columns * max(staged_size, 2 if design.store.lines_are_rows else 4) / 100
    held = min(1, design.shared.chunks * design.shared.chunk_columns / columns)
    mainloop = ceil_div(design.k.tiles, slices) * stage + PER_TILE + max(staging, (1 - held) * store)
    tile = overlapped(mainloop, store, LEAST_PER_TILE)
    waves = ceil_div(design.units, max(gpu.multiprocessors // design.cluster_size, 1))
    on_chip = ((waves - 1) * tile + mainloop + store + LOAD_LATENCY) / CLOCK

    result_bytes = size(problem.kept) * staged_size * slices if slices > 1 else problem.bytes_of("d")
    memory = problem.bytes_of("c") + result_bytes * (1 + STORE_RUN_OVERHEAD / design.store.run_bytes)
    memory += (design.a.packed_bytes or problem.bytes_of("a")) * (1 + LOAD_RUN_OVERHEAD / a.run_bytes)
    memory += (design.b.packed_bytes or problem.bytes_of("b")) * (1 + LOAD_RUN_OVERHEAD / b.run_bytes)

    total = (
        LAUNCH_SECONDS
        + overlapped(on_chip, memory / BANDWIDTH)
        + _packing(problem, design.a)
        + _packing(problem, design.b)
    )
    if slices > 1:
        total += EXTRA_LAUNCH_SECONDS + (result_bytes + problem.bytes_of("d")) / (0.6 * BANDWIDTH)
    return total * (1.005 if design.cluster_size > 1 else 1)


def _packing(problem: Problem, feed: Feed) -> float:
    return copying.seconds(problem.bytes_of(feed.packing.role) + feed.packed_bytes) if feed.packing else 0


def pack_seconds(problem: Problem, role: Role, family: Family) -> float:
    form = family.form(role)
    return copying.seconds(problem.bytes_of(role) * (1 + form.dtype.size * form.planes / problem.dtype(role).size))


def hope(problem: Problem, family: Family, rows: int, columns: int, gpu: Gpu) -> float:
    """About the time that tiles of this shape would take if the strides were ideal. It orders the search."""
    depth = family.depths[0]
    fabric = (
        (rows * family.a.dtype.size * family.a.planes + columns * family.b.dtype.size * family.b.planes)
        * depth
        * LOAD_PER_BYTE
    )
    stage = overlapped(family.cycles(rows, columns, depth) + PER_STAGE, fabric * 0.7, LEAST_PER_STAGE)
    tiles = ceil_div(size(problem.m), rows) * ceil_div(size(problem.n), columns) * size(problem.l)
    k_tiles = size(problem.k) / depth
    tile = max(k_tiles * stage + PER_TILE, LEAST_PER_TILE)
    share = max(tiles / gpu.multiprocessors, min(1, 8 / k_tiles))
    return LAUNCH_SECONDS + overlapped(share * tile / CLOCK, problem.bytes / BANDWIDTH)
