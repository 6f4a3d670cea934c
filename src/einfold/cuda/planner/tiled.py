"""From a design to its launches: packing passes, the tiled kernel, and the reduction of split K."""

from ctypes import c_uint32
from dataclasses import replace
from functools import partial
from typing import Any

from ...config import Config
from ...problem import ROLES
from ...rounding import ceil_div
from ..gpu import Gpu
from ..launch import Kernel, Launch, Place, Places, Schedule, callers_places
from . import cost, params, reduction, shared_memory, traffic
from .design import Design
from .feeds import Feed
from .params import divisor, template

_CONSUMER_THREADS = 256


def schedule(design: Design, gpu: Gpu, config: Config, gate: Place | None = None) -> Schedule:
    """With a gate, packing sets it on meeting an element that it cannot split, and then the rest does nothing."""
    places = dict(callers_places(design.problem, design.swapped))
    *offsets, partials_at = design.workspace_offsets
    packs, notes = [], []
    for role, feed, offset in zip(ROLES, (design.a, design.b), offsets, strict=False):
        source = places[role]
        if feed.packing and (element := design.problem.element(role)):
            copy = places[role] = Place("workspace", offset)
            ends: Places = {"a": source, "c": gate or copy, "d": copy}
            packs.append(feed.packing.launch(element, ends, is_gathered=not feed.load.boxes))
        notes.append(f"{source.base.upper()}: {_describe_feed(feed)}")

    choice, design = design.choice(gpu), _reading_copies(design)
    multiply = partial(_contraction, _writing_partials(design), gpu)
    products = reduction.schedule(design.split, multiply, places, gpu, partials_at)
    launches = [launch.behind(gate, 0) for launch in products.launches] if gate else products.launches
    summary = *_describe(design), " | ".join(sorted(notes)), *design.split.remarks(config)
    return replace(products, launches=(*packs, *launches), summary=summary, choice=choice)


def _describe(design: Design) -> tuple[str, ...]:
    m, n, k, cluster = design.m, design.n, design.k, design.cluster
    if design.swapped:
        m, n, cluster = n, m, cluster[::-1]
    stages, copies = design.shared.stages, sum(design.packs)
    return (
        f"kernel {design.family.name}, summing in {design.family.sum}",
        f"tile {m.size}x{n.size}x{k.size} = {m} x {n} x {k}",
        f"cluster {cluster[0]}x{cluster[1]} | stages {stages} | {design.split} | copies {copies}",
    )


def _describe_feed(feed: Feed) -> str:
    load = feed.load
    producer = "TMA" if load.boxes else f"gather of {load.word_bytes}-byte words"
    pieces = " as three bfloat16 pieces" if load.tile.form.planes > 1 else ""
    packed = f"packed{pieces} ({feed.packed_bytes:,} bytes), then " if feed.packing else ""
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
    a, b = (
        replace(each, dtype=feed.load.source) for each, feed in ((problem.a, design.a), (problem.b, design.b)) if each
    )
    problem = replace(problem.with_modes(modes), a=a, b=b)
    return replace(
        design, problem=problem, m=m, n=n, k=k, l=l, store=store, split=design.split._replace(problem=problem)
    )


def _writing_partials(design: Design) -> Design:
    if design.split.reduction != "parallel":
        return design
    problem, modes = design.split.first_pass(), design.split.partial_modes()
    m, n, l = (tiling.with_modes(modes) for tiling in (design.m, design.n, design.l))
    return replace(
        design, problem=problem, m=m, n=n, l=l, store=traffic.store(problem, m, n, design.store.lines_are_rows)
    )


def _contraction(design: Design, gpu: Gpu, places: Places) -> Launch:
    family, problem, shared, split = design.family, design.problem, design.shared, design.split
    tensors = params.Tensors(operands=params.operands(problem))
    params.fill_space(tensors, (design.m, design.n, design.k, design.l), problem)
    mainloop, mainloop_params = family.mainloop(design.a.load.tile, design.b.load.tile)
    members = [
        tensors,
        _scheduler(design, gpu),
        params.RingPlace(shared.stages, shared.stage_bytes, 0, shared.stage_barriers_at),
        c_uint32(shared.ticket_at),
        mainloop_params,
        design.epilogue.encode(
            problem, design.m, design.n, design.store, shared, design.storer_threads, split.slice_bytes
        ),
    ]

    producers, maps = [], {}
    tables_at = shared.tables_at + design.epilogue.table_bytes(design.m.size, design.n.size)
    for role, (load, *_), sharers in zip(ROLES, (design.a, design.b), design.cluster[::-1], strict=False):
        tile_at = family.tile_bytes(design.a.load.tile) if role == "b" else 0
        if load.boxes:
            member, maps[len(members)] = load.boxes.encode(role, sharers > 1, places[role], tile_at)
            producers.append("Tma")
        else:
            member, width = params.GatherParams(tables_at, tile_at), load.word_bytes // load.source.size
            tables_at += shared_memory.gather_table_bytes(load.tile.rows)
            producers.append(template("Gather", role.upper(), family.tile_type(load.tile), load.source, width))
        member.stays = role == "b" and design.b_stays
        members.append(member)

    data, offsets = params.lay_out(members)
    epilogue = (
        params.output_type(problem),
        f"Inputs::{design.epilogue.inputs}",
        shared.chunk_columns,
        design.store.lines_are_rows,
    )
    return Launch(
        Kernel("contraction.cuh", template("Contraction", mainloop, *producers, *epilogue, split.kernel_argument)),
        data,
        places,
        problem.scalar,
        scales=split.reduction != "parallel",
        blocks=_clusters(design, gpu) * design.cluster_size,
        threads=_CONSUMER_THREADS + 2 * design.storer_threads,
        shared_memory=shared.total,
        cluster=design.cluster_size,
        maps=tuple(replace(tensor_map, params_offset=offsets[member]) for member, tensor_map in maps.items()),
    )


def _clusters(design: Design, gpu: Gpu) -> int:
    """wgmma's pace is set by power, so it gains from the fewest clusters that need no more waves."""
    split, most = design.split, design.split.clusters(gpu)
    is_evened = design.family.has_tma and not split.in_one_launch
    return ceil_div(split.units, ceil_div(split.units, most)) if is_evened else most


def _scheduler(design: Design, gpu: Gpu) -> Any:
    split = design.split
    # With no split, each tile is a group with one share.
    shared, shares, groups = (split.shared, split.shares, split.groups) if split.reduction else (split.tiles,) * 3
    short_share, long_shares = divmod(shared // groups * split.k_tiles, shares // groups)
    if split.has_head_start(gpu):
        short_share, long_shares = min(short_share + long_shares + cost.head_start(design, gpu), split.k_tiles - 1), 0
    return params.Scheduler(
        _tile_order(design, gpu),
        split.units,
        split.tiles - shared,
        shared // groups,
        shares // groups,
        *map(divisor, (groups, split.k_tiles, short_share, short_share + 1)),
        long_shares,
    )


def _tile_order(design: Design, gpu: Gpu) -> Any:
    rows, columns = design.grid
    height = design.band_height(gpu)
    bands = ceil_div(rows, height)
    return params.TileOrder(
        *design.cluster,
        *map(divisor, (rows * columns, height * columns, height, rows - (bands - 1) * height)),
        bands - 1,
        columns,
    )
