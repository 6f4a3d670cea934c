"""How one tile is loaded or stored, and what that costs a multiprocessor."""

from collections.abc import Iterable
from math import ceil, gcd, log2
from typing import NamedTuple

from ...dtypes import DType
from ...problem import Problem, Role, size
from ..gpu import LINE_BYTES, SECTOR_BYTES, WARP
from . import rates
from .family import Family, Form, SharedTile
from .params import MAX_ROW_DIGITS
from .tiling import WORD_BYTES, Tiling, contiguous_prefix
from .tma import WIDEST_SWIZZLE, Boxes

_PAGE_BYTES = 2048


class Load(NamedTuple):
    tile: SharedTile
    boxes: Boxes | None  # None for a gather
    source: DType  # in global memory
    word_bytes: int
    fabric_cycles: float  # between L2 and the multiprocessor
    issue_cycles: float


class Fill(NamedTuple):
    """How C gets into the lines that are staged for D."""

    word: int
    run_positions: int | None
    cycles: float


class Store(NamedTuple):
    lines_are_rows: bool
    staged_rows: Tiling
    word: int
    run_positions: int | None  # where a line's short run carries on in the next line
    run_bytes: float
    alignment: int  # of the runs
    is_reordered: bool  # whether the rows change places in a staged line
    dram_factor: float
    cycles: float
    fill: Fill | None


def _fabric_cycles(total_bytes: float, run_bytes: float, word_bytes: int, per_byte: float, per_run: float) -> float:
    """A run that may start anywhere touches part of one more sector."""
    touched = run_bytes + (SECTOR_BYTES - word_bytes if word_bytes < WORD_BYTES or run_bytes % SECTOR_BYTES else 0)
    return total_bytes / run_bytes * max(touched * per_byte, per_run)


def _alignment(run: float, strides: Iterable[int], element_size: int) -> int:
    """Of a tensor's runs, in bytes and up to a cache line, if the tensor starts on one."""
    return gcd(LINE_BYTES, element_size * gcd(round(run), *(stride for stride in strides if abs(stride) >= run)))


def _straddles(run_bytes: float, alignment: int) -> float:
    """The requests that a run needs beyond an aligned one's: for a part of a sector, and for one more cache line."""
    return (alignment < SECTOR_BYTES) + max(min(run_bytes, LINE_BYTES) - alignment, 0) / LINE_BYTES


def _strides(problem: Problem, role: Role) -> list[int]:
    return [mode.stride(role) for mode in problem.kept + problem.k]


def _dram_factor(
    first: Tiling, second: Tiling, role: Role, element_size: int, overhead: float, late_overhead: float
) -> float:
    """A tile's runs break off along the tensor's inner modes. L2 mends a break if the rest follows soon."""
    reaches = first.reaches(role, first.size) | second.reaches(role, second.size)
    extra, stride = 0.0, 1
    while (reach := reaches.get(stride)) and stride * element_size < _PAGE_BYTES:
        if reach.covered < reach.extent:
            lateness = min(log2(reach.lag) / 5, 1) ** rates.LATENESS_POWER
            extra, overhead = extra + (overhead + lateness * late_overhead) / (stride * reach.covered), 0
        stride *= reach.extent
    return 1 + (extra + overhead / stride) / element_size


def dram_load_factor(problem: Problem, role: Role, rows: Tiling, k: Tiling) -> float:
    # Other blocks carry on a run along the rows at the same time. Along K it waits for this block's next stage.
    overhead = rates.K_RUN_BYTES if 1 in k.reaches(role, k.size) else rates.ROW_RUN_BYTES
    return _dram_factor(rows, k, role, problem.dtype(role).size, overhead, rates.LATE_LOAD_RUN_BYTES)


def tma_load(form: Form, rows: Tiling, k: Tiling, boxes: Boxes) -> Load:
    run, each = boxes.run_elements, form.size
    request_bytes = min(run * form.dtype.size, boxes.width)
    # A line that is partly past the edge takes as long as a whole one.
    along, across = (k, rows) if boxes.k_major else (rows, k)
    lines = along.filled * across.used * each / boxes.width
    fabric = _fabric_cycles(lines * request_bytes, request_bytes, WORD_BYTES, rates.TMA_PER_BYTE, rates.PER_TMA_RUN)
    strides = (span.stride for span in boxes.rows + boxes.k + boxes.batch if span.extent > 1)
    alignment = gcd(request_bytes, _alignment(run, strides, boxes.element_size))
    fabric += lines * _straddles(request_bytes, alignment) * rates.PER_TMA_STRADDLE
    issue = boxes.count * rates.PER_BOX + rows.filled * k.filled * each / boxes.width * rates.PER_BOX_LINE
    if boxes.along[0].extent % boxes.slab_elements:
        issue += across.used * form.planes / ceil(boxes.along[0].extent / boxes.along[0].tile) * rates.PER_CUT_LINE
    tile = SharedTile(form, rows.size, k.size, boxes.k_major, boxes.width)
    return Load(tile, boxes, form.dtype, WORD_BYTES, fabric, issue)


def gather_load(problem: Problem, role: Role, rows: Tiling, k: Tiling, family: Family) -> Load:
    source, form, strides = problem.dtype(role), family.form(role), _strides(problem, role)

    def along(line: Tiling, k_major: bool) -> Load:
        word = gcd(line.word(role, problem), line.size, WORD_BYTES // form.dtype.size)
        run = line.run(role, WARP * word)
        straddles = _straddles(run * source.size, _alignment(run, strides, source.size))
        return _gather(form, source, rows, k, k_major, word, run, straddles)

    ways = [along(k, True)] if family.k_major_only else [along(k, True), along(rows, False)]
    return min(ways, key=lambda load: load.fabric_cycles + load.issue_cycles)


def packed_gather_load(form: Form, rows: Tiling, k: Tiling) -> Load:
    """From a copy that is contiguous along the rows, in whole words."""
    run = min(rows.axes[0].tile, rows.axes[0].extent)
    return _gather(form, form.dtype, rows, k, False, WORD_BYTES // form.dtype.size, run)


def _gather(
    form: Form,
    source: DType,
    rows: Tiling,
    k: Tiling,
    k_major: bool,
    word: int,
    run_in_warp: float,
    straddles: float = 0,
) -> Load:
    word_bytes, total_bytes = word * source.size, rows.used * k.used * source.size
    width = gcd((k if k_major else rows).size * form.dtype.size, WIDEST_SWIZZLE)
    fabric = _fabric_cycles(
        total_bytes, run_in_warp * source.size, word_bytes, rates.LOAD_PER_BYTE, rates.PER_GATHERED_RUN
    )
    fabric += rows.used * k.used / run_in_warp * straddles * rates.PER_GATHERED_STRADDLE
    if source != form.dtype or word_bytes < 4:
        per_copy = rates.PER_REGISTER_COPY + (source != form.dtype) * word * rates.PER_CONVERSION
    else:
        per_copy = rates.PER_ASYNC_COPY if word_bytes == WORD_BYTES else rates.PER_NARROW_COPY
    tile, issue = SharedTile(form, rows.size, k.size, k_major, width), rows.size * k.size / word / WARP * per_copy
    return Load(tile, None, source, word_bytes, fabric, issue)


def _fill(problem: Problem, line: Tiling, across: Tiling, run_positions: int | None) -> Fill:
    each, word, run = problem.dtype("c").size, line.word("c", problem), line.run("c", line.size)
    if any(mode.c != mode.d for mode in problem.m + problem.n):
        run_positions = 1 if run == 1 else None  # C may run across the lines instead
    if run_positions:
        run *= across.run("c", 8, stride=run_positions)
    total_bytes = line.used * across.used * each
    fabric = _fabric_cycles(total_bytes, run * each, word * each, rates.LOAD_PER_BYTE, rates.PER_GATHERED_RUN)
    per_copy = rates.PER_STORE if word * each >= 4 else rates.PER_REGISTER_COPY
    return Fill(word, run_positions, max(fabric, line.size * across.size / word / WARP * per_copy))


def store(problem: Problem, m: Tiling, n: Tiling, lines_are_rows: bool | None = None) -> Store:
    """The cheaper way to stage and store a tile, unless `lines_are_rows` says which."""
    each, strides = problem.d.dtype.size, _strides(problem, "d")
    factor = _dram_factor(m, n, "d", each, rates.STORE_RUN_BYTES, rates.LATE_STORE_RUN_BYTES)

    def along(line: Tiling, across: Tiling, lines_are_rows: bool) -> Store:
        word, run, run_positions = line.word("d", problem), line.run("d", line.size), None
        if line.axes and line.axes[0].modes[0].d == 1:
            whole = size(contiguous_prefix(line.axes[0].modes, "d"))
            onward = across.run("d", across.size, stride=whole)
            # Columns are staged a chunk at a time, and chunks must not cut the runs.
            is_uncut = line.axes[0].tile % whole == 0 and not (lines_are_rows and line.size % whole)
            if run == whole <= WARP * word and is_uncut and onward > 1:
                run, run_positions = whole * onward, whole
        run_bytes, total_bytes = run * each, m.used * n.used * each
        fabric = _fabric_cycles(total_bytes, run_bytes, word * each, rates.STORE_PER_BYTE, rates.PER_STORED_RUN)
        if run_bytes % SECTOR_BYTES:
            fabric += total_bytes / run_bytes * rates.PER_PART_SECTOR
        cycles = max(fabric, m.size * n.size / word / WARP * rates.PER_STORE)
        fill = _fill(problem, line, across, run_positions) if problem.c else None
        alignment, rows = _alignment(run, strides, each), m if lines_are_rows else line
        is_reordered = rows.cut_axes != m.cut_axes
        return Store(
            lines_are_rows, rows, word, run_positions, run_bytes, alignment, is_reordered, factor, cycles, fill
        )

    reordered = m.in_order_of("d") if len(m.cut_axes) <= MAX_ROW_DIGITS else m
    ways = along(n, m, True), along(reordered, n, False)
    return min((way for way in ways if lines_are_rows in (None, way.lines_are_rows)), key=lambda store: store.cycles)
