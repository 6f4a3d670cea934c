"""How a tile is loaded, by TMA or a gather and perhaps from a packed copy, how it is stored, and what each costs."""

from collections.abc import Iterable
from math import ceil, gcd, log2
from typing import NamedTuple

from einfold.core import dtypes
from einfold.core.dtypes import DType
from einfold.core.problem import UNIT_MODE, Problem, Role, by_stride, size
from einfold.engines.cuda.gpu import LINE_BYTES, PAGE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, Rates
from einfold.engines.cuda.limits import MAX_INDEX, MAX_ROW_DIGITS

from .mainloops import TF32, Family, Form, SharedTile
from .packing import MOST_ELEMENTS, Packing, copy_seconds
from .tiling import Tiling, contiguous_prefix
from .tma import WIDEST_SWIZZLE, Boxes, spans_of, trimmed

Tilings = tuple[Tiling, Tiling, Tiling]  # of one operand: its rows, K and the batch


class Load(NamedTuple):
    tile: SharedTile
    boxes: Boxes | None  # None for a gather
    source: DType  # in global memory
    vector_bytes: int
    fabric_cycles: float  # between L2 and the multiprocessor
    issue_cycles: float


class Fill(NamedTuple):
    """How C gets into the lines that are staged for D."""

    vector_width: int
    run_positions: int | None
    cycles: float


class Store(NamedTuple):
    lines_are_rows: bool
    staged_rows: Tiling
    vector_width: int
    run_positions: int | None  # where a line's short run carries on in the next line
    run_bytes: float
    alignment: int  # of the runs
    is_reordered: bool  # whether the rows change places in a staged line
    dram_factor: float
    cycles: float
    fill: Fill | None


def _fabric_cycles(total_bytes: float, run_bytes: float, vector_bytes: int, per_byte: float, per_run: float) -> float:
    """A run that may start anywhere touches part of one more sector."""
    is_aligned = vector_bytes >= VECTOR_BYTES and not run_bytes % SECTOR_BYTES
    touched = run_bytes if is_aligned else run_bytes + (SECTOR_BYTES - vector_bytes)
    return total_bytes / run_bytes * max(touched * per_byte, per_run)


def _alignment(run: float, strides: Iterable[int], element_size: int) -> int:
    """Of a tensor's runs, in bytes and up to a cache line, if the tensor starts on one."""
    return gcd(LINE_BYTES, element_size * gcd(round(run), *[stride for stride in strides if abs(stride) >= run]))


def _straddles(run_bytes: float, alignment: int) -> float:
    """The requests that a run needs beyond an aligned one's: for a part of a sector, and for one more cache line."""
    return (alignment < SECTOR_BYTES) + max(min(run_bytes, LINE_BYTES) - alignment, 0) / LINE_BYTES


def _strides(problem: Problem, role: Role) -> list[int]:
    return [getattr(mode, role) for mode in problem.kept + problem.k]


def _dram_factor(
    rates: Rates, first: Tiling, second: Tiling, role: Role, element_size: int, overhead: float, late_overhead: float
) -> float:
    """How many times as long DRAM takes because tiles cut the tensor's runs. L2 hides a cut if the rest comes soon."""
    coverage = first.coverage(role, first.size) | second.coverage(role, second.size)
    extra, stride = 0.0, 1
    while (along := coverage.get(stride)) and stride * element_size < PAGE_BYTES:
        if along.covered < along.extent:
            lateness = min(log2(along.lag) / 5, 1) ** rates.lateness_power
            extra, overhead = extra + (overhead + lateness * late_overhead) / (stride * along.covered), 0
        stride *= along.extent
    return 1 + (extra + overhead / stride) / element_size


def _tma_load(rates: Rates, form: Form, rows: Tiling, k: Tiling, boxes: Boxes) -> Load:
    run, each = boxes.run_elements, form.size
    request_bytes = min(run * form.dtype.size, boxes.width)
    # A line that is partly past the edge takes as long as a whole one.
    along, across = (k, rows) if boxes.k_major else (rows, k)
    lines = along.filled * across.used * each / boxes.width
    fabric = _fabric_cycles(lines * request_bytes, request_bytes, VECTOR_BYTES, rates.tma_per_byte, rates.per_tma_run)
    strides = (span.stride for span in boxes.rows + boxes.k + boxes.batch if span.extent > 1)
    alignment = gcd(request_bytes, _alignment(run, strides, boxes.element_size))
    fabric += lines * _straddles(request_bytes, alignment) * rates.per_tma_straddle
    issue = boxes.count * rates.per_box + rows.filled * k.filled * each / boxes.width * rates.per_box_line
    if boxes.along[0].extent % boxes.slab_elements:
        issue += across.used * form.planes / ceil(boxes.along[0].extent / boxes.along[0].tile) * rates.per_cut_line
    tile = SharedTile(form, rows.size, k.size, boxes.k_major, boxes.swizzle)
    return Load(tile, boxes, form.dtype, VECTOR_BYTES, fabric, issue)


def _gather_load(
    rates: Rates,
    form: Form,
    source: DType,
    rows: Tiling,
    k: Tiling,
    k_major: bool,
    vector_width: int,
    run: float,
    straddles: float = 0,
) -> Load:
    """`run` is the contiguous elements that a warp reads at once."""
    vector_bytes, total_bytes = vector_width * source.size, rows.used * k.used * source.size
    width = gcd((k if k_major else rows).size * form.dtype.size, WIDEST_SWIZZLE)
    fabric = _fabric_cycles(total_bytes, run * source.size, vector_bytes, rates.load_per_byte, rates.per_gathered_run)
    fabric += straddles * rates.per_gathered_straddle
    if source != form.dtype or vector_bytes < 4:
        per_copy = rates.per_register_copy + (source != form.dtype) * vector_width * rates.per_conversion
    else:
        per_copy = rates.per_async_copy if vector_bytes == VECTOR_BYTES else rates.per_narrow_copy
    issue = rows.size * k.size / vector_width / WARP * per_copy
    return Load(SharedTile(form, rows.size, k.size, k_major, width), None, source, vector_bytes, fabric, issue)


def _fill(rates: Rates, problem: Problem, line: Tiling, across: Tiling, run_positions: int | None) -> Fill:
    each, vector_width, run = problem.dtype("c").size, line.vector_width("c", problem), line.run("c", line.size)
    if any(mode.c != mode.d for mode in problem.m + problem.n):
        run_positions = 1 if run == 1 else None  # C may run across the lines instead
    if run_positions:
        run *= across.run("c", 8, stride=run_positions)
    total_bytes = line.used * across.used * each
    fabric = _fabric_cycles(total_bytes, run * each, vector_width * each, rates.load_per_byte, rates.per_gathered_run)
    per_copy = rates.per_store if vector_width * each >= 4 else rates.per_register_copy
    return Fill(vector_width, run_positions, max(fabric, line.size * across.size / vector_width / WARP * per_copy))


def runs_along(problem: Problem, line: Tiling, across: Tiling, lines_are_rows: bool) -> tuple[int, int | None, float]:
    """Of D along the staged lines: a `Store`'s vector width and run positions, and the elements in a run."""
    vector_width, run = line.vector_width("d", problem), line.run("d", line.size)
    if line.axes and line.axes[0].modes[0].d == 1:
        whole = size(contiguous_prefix(line.axes[0].modes, "d"))
        # Columns are staged a chunk at a time, and chunks must not cut the runs.
        is_uncut = line.axes[0].tile % whole == 0 and not (lines_are_rows and line.size % whole)
        # Only the very next line is stored with it. One further on would find the sectors half written.
        if run == whole <= WARP * vector_width and is_uncut and across.run("d", 2, whole) > 1:
            return vector_width, whole, whole * across.run("d", across.size, whole)
    return vector_width, None, run


def best_store(rates: Rates, problem: Problem, m: Tiling, n: Tiling, lines_are_rows: bool | None = None) -> Store:
    """The cheaper way to stage and store a tile, unless `lines_are_rows` says which."""
    each, strides = problem.d.dtype.size, _strides(problem, "d")
    factor = _dram_factor(rates, m, n, "d", each, rates.store_run_bytes, rates.late_store_run_bytes)

    def along(line: Tiling, across: Tiling, lines_are_rows: bool) -> Store:
        vector_width, run_positions, run = runs_along(problem, line, across, lines_are_rows)
        run_bytes, total_bytes = run * each, m.used * n.used * each
        fabric = _fabric_cycles(total_bytes, run_bytes, vector_width * each, rates.store_per_byte, rates.per_stored_run)
        if run_bytes % SECTOR_BYTES:
            fabric += total_bytes / run_bytes * rates.per_part_sector
        # Neighbours in D that lie further apart in the line than a warp reaches take a request each.
        requests = 0 if run_positions else m.used * n.used / line.run("d", WARP * vector_width)
        cycles = max(
            fabric, requests * rates.per_store_request, m.size * n.size / vector_width / WARP * rates.per_store
        )
        fill = _fill(rates, problem, line, across, run_positions) if problem.c else None
        alignment, rows = _alignment(run, strides, each), m if lines_are_rows else line
        is_reordered = rows is not m and rows.cut_axes != m.cut_axes
        return Store(
            lines_are_rows, rows, vector_width, run_positions, run_bytes, alignment, is_reordered, factor, cycles, fill
        )

    if lines_are_rows is None and (m.run("d", m.size) > 1) != (n.run("d", n.size) > 1):
        lines_are_rows = n.run("d", n.size) > 1
    ways = [along(n, m, True)] if lines_are_rows is not False else []
    ways += [along(_staged_rows(m), n, False)] if not lines_are_rows else []
    return min(ways, key=lambda store: store.cycles)


def fitted_store(like: Store, rates: Rates, problem: Problem, m: Tiling, n: Tiling) -> Store:
    """One that is staged the same way. Its costs may still be those of the other problem."""
    rows = m if like.lines_are_rows else _staged_rows(m)
    line = n if like.lines_are_rows else rows
    if like.fill or (like.run_positions and like.run_positions != size(contiguous_prefix(line.axes[0].modes, "d"))):
        return best_store(rates, problem, m, n, like.lines_are_rows)
    return Store(like.lines_are_rows, rows, line.vector_width("d", problem), *like[3:])


def _staged_rows(m: Tiling) -> Tiling:
    """For lines that are columns."""
    return m.in_order_of("d") if len(m.cut_axes) <= MAX_ROW_DIGITS else m


class Producer(NamedTuple):
    """How an operand reaches shared memory."""

    load: Load
    dram_bytes: float  # scaled up where DRAM falls short of its full rate
    packing: Packing | None = None
    packed_bytes: int = 0
    packing_seconds: float = 0


def producer_for(problem: Problem, family: Family, role: Role, tilings: Tilings, packed: bool) -> Producer:
    """It is packed only if that is asked for and can be done."""
    (rows, k, _), rates = tilings, family.rates
    if packed and (found := _packed(family, role, tilings)):
        load, packing = found
        seconds = copy_seconds(rates, packing.modes, problem.dtype(role), packing.form, packing.padded_modes)
        return Producer(load, packing.bytes, packing, packing.bytes, seconds)
    boxes = _boxes(problem, family, role, tilings)
    load = _tma_load(rates, family.form(role), rows, k, boxes) if boxes else _gathered(problem, family, role, rows, k)
    # Other blocks carry on a run along the rows at the same time. Along K it waits for this block's next stage.
    overhead = rates.k_run_bytes if 1 in k.coverage(role, k.size) else rates.row_run_bytes
    factor = _dram_factor(rates, rows, k, role, problem.dtype(role).size, overhead, rates.late_load_run_bytes)
    return Producer(load, problem.bytes_of(role) * factor)


def fitted_producer(like: Producer, problem: Problem, family: Family, role: Role, tilings: Tilings) -> Producer | None:
    """One that fills the same tile in the same way, or None. Its costs are still those of the other problem."""
    (rows, k, _), (tile, boxes, source, vector_bytes, fabric_cycles, issue_cycles) = tilings, like.load
    if like.packing:
        load, packing = _packed(family, role, tilings) or (like.load, None)
        if not packing or load.tile != tile:
            return None
        return Producer(load, packing.bytes, packing, packing.bytes, like.packing_seconds)
    if not boxes:
        vector_bytes = _gather_width(problem, tile.form, role, k if tile.k_major else rows) * source.size
    elif not (boxes := _boxes(problem, family, role, tilings)) or (boxes.k_major, boxes.swizzle) != tile[3:]:
        return None
    return Producer(Load(tile, boxes, source, vector_bytes, fabric_cycles, issue_cycles), like.dram_bytes)


def may_use_tma(problem: Problem, family: Family, role: Role) -> bool:
    """Whether the operand's type and strides leave any tiling a chance."""
    return _has_tma_elements(problem, family, role) and has_whole_vectors(problem, role)


def has_whole_vectors(problem: Problem, role: Role) -> bool:
    """Whether the operand is contiguous along its rows or along K, in lines that start on a vector."""
    element, vector = getattr(problem, role), VECTOR_BYTES // problem.dtype(role).size
    first, *outer = by_stride(problem.kept + problem.k, role) or (UNIT_MODE,)
    if first.stride(role) != 1 or first in problem.l or element.alignment < VECTOR_BYTES:
        return False
    line = contiguous_prefix((first, *(mode for mode in outer if (mode in problem.k) == (first in problem.k))), role)
    return all(mode.stride(role) % vector == 0 for mode in outer if mode not in line)


def _has_tma_elements(problem: Problem, family: Family, role: Role) -> bool:
    element, dtype = getattr(problem, role), family.form(role).dtype
    stored = dtypes.float32 if dtype == TF32 else dtype
    if problem.grouping and role in problem.grouping.gathered:
        return False
    return family.has_tma and element.dtype == stored and bool(element.alignment >= VECTOR_BYTES)


def _boxes(problem: Problem, family: Family, role: Role, tilings: Tilings) -> Boxes | None:
    if not _has_tma_elements(problem, family, role):
        return None
    rows, k, batch = [spans_of(tiling, role) for tiling in tilings]
    if rows is None or k is None or batch is None:
        return None
    if k and k[0].stride == 1 and not (problem.keeps_runs and role == "b"):
        rows = trimmed(rows)
    shape = tilings[0].size, tilings[1].size
    boxes = Boxes.find(rows, k, batch, (), shape, problem.dtype(role).size, may_join=not problem.grouping)
    if problem.sums_runs:  # the map's last dimension then carries a run's start too
        reach = sum([(span.extent - 1) * span.stride for span in rows + k + batch]) * problem.dtype(role).size
        boxes = boxes if reach // VECTOR_BYTES < MAX_INDEX else None
    return boxes if boxes and (boxes.k_major or not family.k_major_only) else None


def _gather_width(problem: Problem, form: Form, role: Role, line: Tiling) -> int:
    return gcd(line.vector_width(role, problem), line.size, VECTOR_BYTES // form.dtype.size)


def _gathered(problem: Problem, family: Family, role: Role, rows: Tiling, k: Tiling) -> Load:
    """Along K or along the rows, whichever is cheaper."""
    rates, source, form, strides = family.rates, problem.dtype(role), family.form(role), _strides(problem, role)
    lines = [k] if family.k_major_only else [line for line in (k, rows) if line.run(role, WARP) > 1] or [k, rows]
    ways = []
    for line in lines:
        vector_width = _gather_width(problem, form, role, line)
        run = line.run(role, WARP * vector_width)
        straddles = rows.used * k.used / run * _straddles(run * source.size, _alignment(run, strides, source.size))
        ways.append(_gather_load(rates, form, source, rows, k, line is k, vector_width, run, straddles))
    return min(ways, key=lambda load: load.fabric_cycles + load.issue_cycles)


def _packed(family: Family, role: Role, tilings: Tilings) -> tuple[Load, Packing] | None:
    (rows, k, batch), form = tilings, family.form(role)
    # A gather would read the padding at the end of a line, which is harmless in a row but not in K.
    k_major = family.has_tma and (family.k_major_only or Packing.suits_k_major(role, rows, k))
    packing = Packing(role, form, rows, k, batch, k_major)
    if packing.elements > MOST_ELEMENTS:
        return None
    if not family.has_tma:  # the copy is contiguous along the rows, and is gathered in whole vectors
        vector_width = VECTOR_BYTES // form.dtype.size
        if not rows.axes or rows.axes[0].tile % vector_width:
            return None
        run = min(rows.axes[0].tile, rows.axes[0].extent)
        return _gather_load(family.rates, form, form.dtype, rows, k, False, vector_width, run), packing
    boxes = Boxes.find(*packing.spans(), (rows.size, k.size), form.dtype.size)
    if not boxes or (family.k_major_only and not boxes.k_major):
        return None
    if form.planes > 1 and not boxes.k_major and rows.filled < rows.size:  # planes would not be a tile apart
        return None
    if role == "b" and family.accumulator.kind == "complex" and boxes.k_major and boxes.slab_elements < k.size:
        return None  # the rows of one plane must run on into the next
    return _tma_load(family.rates, form, rows, k, boxes), packing
