"""How one tile is loaded or stored, and what that costs a multiprocessor."""

from math import gcd, prod
from typing import NamedTuple

from ...problem import Problem, Role
from .families import Family, SharedTile
from .params import MAX_ROW_DIGITS
from .tiling import WORD_BYTES, Tiling, contiguous_prefix
from .tma import Boxes

WARP, SECTOR_BYTES = 32, 32

# Cycles, fitted to timings on an H100.
LOAD_PER_BYTE, LOAD_PER_RUN = 1 / 45, 1.5
STORE_PER_BYTE, STORE_PER_RUN, PER_PART_SECTOR = 1 / 24, 3.0, 6.0
PER_BOX, PER_ASYNC_COPY, PER_REGISTER_COPY, PER_STORE = 40, 10, 40, 16


class Load(NamedTuple):
    tile: SharedTile
    boxes: Boxes | None  # None for a gather
    word_bytes: int
    run_bytes: float
    fabric_cycles: float  # between L2 and the multiprocessor
    issue_cycles: float


class Store(NamedTuple):
    lines_are_rows: bool
    staged_rows: Tiling
    word: int
    run_positions: int | None  # where a line's short run carries on in the next line
    run_bytes: float
    cycles: float


def _fabric_cycles(total_bytes: float, run_bytes: float, word_bytes: int, per_byte: float, per_run: float) -> float:
    """A run that may start anywhere touches part of one more sector."""
    touched = run_bytes + (SECTOR_BYTES - word_bytes if word_bytes < WORD_BYTES or run_bytes % SECTOR_BYTES else 0)
    return total_bytes / run_bytes * max(touched * per_byte, per_run)


def tma_load(problem: Problem, role: Role, rows: Tiling, k: Tiling, boxes: Boxes) -> Load:
    dtype = problem.dtype(role)
    run_bytes = boxes.run_elements * dtype.size
    request_bytes = min(run_bytes, boxes.width)
    fabric = _fabric_cycles(rows.used * k.used * dtype.size, request_bytes, WORD_BYTES, LOAD_PER_BYTE, LOAD_PER_RUN)
    tile = SharedTile(dtype, rows.size, k.size, boxes.k_major, boxes.width)
    return Load(tile, boxes, WORD_BYTES, run_bytes, fabric, boxes.count * PER_BOX)


def gather_load(problem: Problem, role: Role, rows: Tiling, k: Tiling, family: Family) -> Load:
    dtype = problem.dtype(role)

    def along(line: Tiling, k_major: bool) -> Load:
        word = line.word(role, problem)
        word_bytes, request_bytes = word * dtype.size, line.run(role, WARP * word) * dtype.size
        width = gcd(line.size * dtype.size, 128) if family.has_tma else 0
        total_bytes = rows.used * k.used * dtype.size
        return Load(
            SharedTile(dtype, rows.size, k.size, k_major, width),
            None,
            word_bytes,
            line.run(role, line.size) * dtype.size,
            _fabric_cycles(total_bytes, request_bytes, word_bytes, LOAD_PER_BYTE, LOAD_PER_RUN),
            rows.size * k.size / word / WARP * (PER_ASYNC_COPY if word_bytes >= 4 else PER_REGISTER_COPY),
        )

    return min(along(k, True), along(rows, False), key=lambda load: load.fabric_cycles + load.issue_cycles)


def packed_gather_load(problem: Problem, role: Role, rows: Tiling, k: Tiling) -> Load:
    """From a copy that is contiguous along the rows, in whole words."""
    dtype, first = problem.dtype(role), rows.axes[0]
    run_bytes, tile = min(first.tile, first.extent) * dtype.size, SharedTile(dtype, rows.size, k.size, False, 0)
    fabric = _fabric_cycles(rows.used * k.used * dtype.size, run_bytes, WORD_BYTES, LOAD_PER_BYTE, LOAD_PER_RUN)
    copies = rows.size * k.size * dtype.size / WORD_BYTES / WARP
    return Load(tile, None, WORD_BYTES, run_bytes, fabric, copies * PER_ASYNC_COPY)


def store(problem: Problem, m: Tiling, n: Tiling, lines_are_rows: bool | None = None) -> Store:
    """The cheaper way to stage and store a tile, unless `lines_are_rows` says which."""
    size = problem.d.dtype.size

    def along(line: Tiling, across: Tiling, lines_are_rows: bool) -> Store:
        word, run, run_positions = line.word("d", problem), line.run("d", line.size), None
        if line.axes and line.axes[0].modes[0].d == 1:
            first = line.axes[0]
            whole = prod(mode.extent for mode in contiguous_prefix(first.modes, "d"))
            onward = across.run("d", across.size, stride=whole)
            if run == whole <= WARP * word and first.tile % whole == 0 and onward > 1:
                run, run_positions = run * onward, whole
        fabric = _fabric_cycles(m.used * n.used * size, run * size, word * size, STORE_PER_BYTE, STORE_PER_RUN)
        if run * size % SECTOR_BYTES:
            fabric += m.used * n.used / run * PER_PART_SECTOR
        issue = m.size * n.size / word / WARP * PER_STORE
        return Store(lines_are_rows, m if lines_are_rows else line, word, run_positions, run * size, max(fabric, issue))

    reordered = m.in_order_of("d") if sum(axis.tile > 1 for axis in m.axes) <= MAX_ROW_DIGITS else m
    ways = along(n, m, True), along(reordered, n, False)
    return min((way for way in ways if lines_are_rows in (None, way.lines_are_rows)), key=lambda store: store.cycles)
