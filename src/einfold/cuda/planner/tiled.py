"""From a design to its launches: packing passes, the tiled kernel, and the sum over slices of K."""

from ctypes import c_uint32
from dataclasses import replace
from math import isqrt
from typing import Any

from ...problem import Problem, Role
from ..gpu import Gpu
from ..launch import Kernel, Launch, Place, Schedule
from . import general, params, shared_memory, traffic
from .design import Design, Feed
from .params import divisor, template
from .tiling import WORD_BYTES, Tiling, ceil_div

_CONSUMER_THREADS = 256


def schedule(design: Design, gpu: Gpu) -> Schedule:
    callers: dict[Role, Role] = {"a": "b", "b": "a"} if design.swapped else {"a": "a", "b": "b"}
    a_at, b_at, partials_at = design.workspace_offsets
    launches, operands, notes = [], [], []
    for role, feed, offset in zip(callers, (design.a, design.b), (a_at, b_at), strict=True):
        place = Place(callers[role])
        if feed.packing:
            source, place = place, Place("workspace", offset)
            launches.append(feed.packing.launch(design.problem, source, place))
        operands.append(place)
        notes.append(f"{callers[role].upper()}: {_describe_feed(feed)}")

    a, b = operands
    design = _reading_copies(design)
    c = Place("c") if design.problem.c else None
    if split := design.split:
        partials = Place("workspace", partials_at)
        launches.append(_contraction(_writing_partials(design), gpu, (a, b, None, partials), split.slice_bytes))
        launches.append(general.launch(split.second_pass(), gpu, (partials, None, c, Place("d")), scales=True))
    else:
        launches.append(_contraction(design, gpu, (a, b, c, Place("d")), 0))
    return Schedule(tuple(launches), design.workspace_size, (*_describe(design), " | ".join(sorted(notes))))


def _describe(design: Design) -> tuple[str, ...]:
    order = slice(None, None, -1 if design.swapped else 1)
    (m, n), cluster, k = (design.m, design.n)[order], design.cluster[order], design.k
    copies = sum(feed.packing is not None for feed in (design.a, design.b))
    return (
        f"kernel {design.family.name}, summing in {design.family.sum}",
        f"tile {m.size}x{n.size}x{k.size} = {m} x {n} x {k}",
        f"cluster {cluster[0]}x{cluster[1]} | stages {design.shared.stages} | split-K {design.slices} | copies {copies}",
    )


def _describe_feed(feed: Feed) -> str:
    load = feed.load
    producer = "TMA" if load.boxes else f"gather of {load.word_bytes}-byte words"
    packed = f"packed ({feed.packed_bytes:,} bytes), then " if feed.packing else ""
    return f"{packed}{producer}, {'K' if load.tile.k_major else 'MN'}-major"


def _reading_copies(design: Design) -> Design:
    """The design with each packed operand's strides changed to its copy's."""
    problem = design.problem
    modes = {mode: mode for mode in problem.kept + problem.k}
    for feed in design.a, design.b:
        if packing := feed.packing:
            for mode, stride in packing.strides().items():
                modes[mode] = modes[mode].with_stride(packing.role, stride)
    m, n, k, l = (tiling.with_modes(modes) for tiling in (design.m, design.n, design.k, design.l))
    store = design.store._replace(staged_rows=design.store.staged_rows.with_modes(modes))
    return replace(design, problem=problem.with_modes(modes), m=m, n=n, k=k, l=l, store=store)


def _writing_partials(design: Design) -> Design:
    assert design.split is not None
    problem, modes = design.split.first_pass(), design.split.partial_modes()
    m, n, l = (tiling.with_modes(modes) for tiling in (design.m, design.n, design.l))
    return replace(
        design, problem=problem, m=m, n=n, l=l, store=traffic.store(problem, m, n, design.store.lines_are_rows)
    )


def _contraction(
    design: Design, gpu: Gpu, places: tuple[Place, Place, Place | None, Place], slice_bytes: int
) -> Launch:
    family, problem, shared = design.family, design.problem, design.shared
    tensors = params.Tensors(conjugate=params.conjugates(problem))
    params.fill_space(tensors, (design.m, design.n, design.k, design.l), problem)
    mainloop, mainloop_params = family.mainloop(design.a.load.tile, design.b.load.tile)
    members = [
        tensors,
        _scheduler(design, gpu),
        params.RingPlace(shared.stages, shared.stage_bytes, 0, shared.stage_barriers_at),
        c_uint32(family.tile_bytes(design.a.load.tile)),
        mainloop_params,
        _epilogue(design, slice_bytes),
    ]

    producers, maps = [], {}
    tables_at = shared.tables_at + shared_memory.epilogue_table_bytes(design.m.size, design.n.size, bool(problem.c))
    for role, load, place, sharers in zip(
        "AB", (design.a.load, design.b.load), places, design.cluster[::-1], strict=False
    ):
        if load.boxes:
            assert place is not None
            member, maps[len(members)] = load.boxes.encode(sharers > 1, place)
            producers.append(template("Tma", role))
        else:
            member = params.GatherParams(tables_at)
            tables_at += shared_memory.gather_table_bytes(load.tile.rows)
            producers.append(template("Gather", role, family.tile_type(load.tile), load.word_bytes))
        members.append(member)

    data, offsets = params.lay_out(members)
    epilogue = params.output_type(problem), shared.chunk_columns, design.store.lines_are_rows
    return Launch(
        Kernel("contraction.cuh", template("Contraction", mainloop, *producers, *epilogue)),
        data,
        places,
        problem.scalar,
        scales=design.slices == 1,
        blocks=min(design.units, max(gpu.multiprocessors // design.cluster_size, 1)) * design.cluster_size,
        threads=_CONSUMER_THREADS + 2 * design.storer_threads,
        shared_memory=shared.total,
        cluster=design.cluster_size,
        maps=tuple(replace(tensor_map, params_offset=offsets[member]) for member, tensor_map in maps.items()),
    )


def _scheduler(design: Design, gpu: Gpu) -> Any:
    rows, columns = design.grid
    # The clusters that run at once read the least when they cover a square of D.
    height_m, width_n = design.m.size * design.cluster[0], design.n.size * design.cluster[1]
    square = isqrt(gpu.multiprocessors // design.cluster_size * width_n // height_m)
    height = max(1, min(rows, square, params.MAX_INDEX // columns))
    bands = ceil_div(rows, height)
    return params.Scheduler(
        design.units,
        *design.cluster,
        *map(divisor, (rows * columns, design.slices, height * columns, height, rows - (bands - 1) * height)),
        bands - 1,
        columns,
        *divmod(design.k.tiles, design.slices),
    )


def _epilogue(design: Design, slice_bytes: int) -> Any:
    store, shared, problem = design.store, design.shared, design.problem
    word = min(store.word, 8, WORD_BYTES // _widest_element(problem, design))
    line = shared.chunk_columns if store.lines_are_rows else design.m.size
    threads, run_words = design.storer_threads, min(store.run_positions or line, line) // word
    while run_words > threads:
        run_words = ceil_div(run_words, 2)
    # A short run that carries on in the next line goes down a few lines, and the other threads take other runs.
    runs = max(min(line // word // run_words, threads // (8 * run_words)), 1)
    lines = threads // (run_words * runs)
    return params.EpilogueParams(
        params.RingPlace(shared.chunks, shared.chunk_bytes, shared.chunks_at, shared.chunk_barriers_at),
        shared.tables_at,
        word,
        divisor(run_words),
        divisor(lines if runs == 1 else 1 << lines.bit_length() - 1),
        runs,
        slice_bytes,
        _row_digits(design.m, store.staged_rows),
    )


def _widest_element(problem: Problem, design: Design) -> int:
    return max(problem.d.dtype.size, design.family.sum.size if problem.c else 1)


def _row_digits(rows: Tiling, staged: Tiling) -> tuple[Any, ...]:
    weights, weight = {}, 1
    for axis in staged.axes:
        weights[axis] = weight
        weight *= axis.tile
    digits = [(axis.tile, weights[axis]) for axis in rows.axes if axis.tile > 1] if staged.axes != rows.axes else []
    digits += [(1, 0)] * (params.MAX_ROW_DIGITS - len(digits))
    return tuple(params.RowDigit(divisor(count), weight) for count, weight in digits)
