"""How one tile is loaded or stored, and what that costs a multiprocessor."""

from math import gcd, prod
from typing import NamedTuple

from ...dtypes import DType
from ...problem import Problem, Role
from .family import Family, Form, SharedTile
from .params import MAX_ROW_DIGITS
from .tiling import WORD_BYTES, Tiling, contiguous_prefix
from .tma import WIDEST_SWIZZLE, Boxes

WARP, SECTOR_BYTES = 32, 32

# Cycles, fitted to timings on an H100.
LOAD_PER_BYTE, LOAD_PER_RUN = 1 / 45, 1.5
STORE_PER_BYTE, STORE_PER_RUN, PER_PART_SECTOR = 1 / 24, 3.0, 6.0
PER_BOX, PER_ASYNC_COPY, PER_REGISTER_COPY, PER_CONVERSION, PER_STORE = 40, 10, 40, 6, 16


class Load(NamedTuple):
    tile: SharedTile
    boxes: Boxes | None  # None for a gather
    source: DType  # in global memory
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


def tma_load(form: Form, rows: Tiling, k: Tiling, boxes: Boxes) -> Load:
    run_bytes, total_bytes = boxes.run_elements * form.dtype.size, rows.used * k.used * form.dtype.size * form.planes
    fabric = _fabric_cycles(total_bytes, min(run_bytes, boxes.width), WORD_BYTES, LOAD_PER_BYTE, LOAD_PER_RUN)
    tile = SharedTile(form, rows.size, k.size, boxes.k_major, boxes.width)
    return Load(tile, boxes, form.dtype, WORD_BYTES, run_bytes, fabric, boxes.count * PER_BOX)


def gather_load(problem: Problem, role: Role, rows: Tiling, k: Tiling, family: Family) -> Load:
    source, form = problem.dtype(role), family.form(role)

    def along(line: Tiling, k_major: bool) -> Load:
        word = gcd(line.word(role, problem), line.size, WORD_BYTES // form.dtype.size)
        runs = line.run(role, WARP * word), line.run(role, line.size)
        return _gather(form, source, rows, k, k_major, word, *runs)

    ways = [along(k, True)] if family.k_major_only else [along(k, True), along(rows, False)]
    return min(ways, key=lambda load: load.fabric_cycles + load.issue_cycles)


def packed_gather_load(form: Form, rows: Tiling, k: Tiling) -> Load:
    """From a copy that is contiguous along the rows, in whole words."""
    run = min(rows.axes[0].tile, rows.axes[0].extent)
    return _gather(form, form.dtype, rows, k, False, WORD_BYTES // form.dtype.size, run, run)


def _gather(
    form: Form, source: DType, rows: Tiling, k: Tiling, k_major: bool, word: int, run_in_warp: float, run: float
) -> Load:
    size = source.size
    tile = SharedTile(
        form, rows.size, k.size, k_major, gcd((k if k_major else rows).size * form.dtype.size, WIDEST_SWIZZLE)
    )
    fabric = _fabric_cycles(rows.used * k.used * size, run_in_warp * size, word * size, LOAD_PER_BYTE, LOAD_PER_RUN)
    if source != form.dtype:
        per_copy = PER_REGISTER_COPY + word * PER_CONVERSION
    else:
        per_copy = PER_ASYNC_COPY if word * size >= 4 else PER_REGISTER_COPY
    return Load(tile, None, source, word * size, run * size, fabric, rows.size * k.size / word / WARP * per_copy)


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
