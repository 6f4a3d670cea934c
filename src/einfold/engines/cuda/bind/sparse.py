"""From the choice for a block-sparse problem to its tables, and the launches that read them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from einfold.core.array_types import Ints
from einfold.core.dtypes import DType
from einfold.core.rounding import ceil_div
from einfold.core.sparse.index_arrays import starts_of
from einfold.core.sparse.problem import Placements
from einfold.engines.cuda.decide.sparse import Part, SparseChoice, sides_by_speed
from einfold.engines.cuda.decide.sparse_costs import LOOP_WARPS
from einfold.engines.cuda.decide.sparse_tilings import Tiling
from einfold.engines.cuda.gpu import WARP
from einfold.engines.cuda.runtime.launch import Kernel, Launch, Place, Places, Source
from einfold.engines.protocol import Schedule

from .params import type_name
from .sparse_tables import NOWHERE, PARAMS, Image, Records, block_records, piece_records, relocate, structs


class SparseTables(NamedTuple):
    """All that does not depend on where the blocks are, or on their factors."""

    choice: SparseChoice
    image: Records
    blocks_at: dict[str, int]  # in the image
    params: Records  # of each launch, with offsets in the image for pointers

    def placed(self, placements: Placements) -> Records:
        problem, image = self.choice.problem, self.image.copy()
        for role, at in self.blocks_at.items():
            blocks, (offsets, factors) = problem.tables[role].blocks, placements[role]
            records = np.ndarray(len(blocks), structs(self.choice.rank).block, image, at)
            records["offset"] = np.append(offsets, NOWHERE)[blocks]
            if factors is not None:
                records["factor"] = np.append(factors.conj() if role in problem.conjugated else factors, 0)[blocks]
        return image

    def launches(self, blank: tuple[Launch, ...], placements: Placements, address: int) -> list[Launch]:
        """For a placed image at this address of the GPU."""
        params = self.params.copy()
        relocate(params, address)
        params["has_factors"] = _bits(self.choice, {x for x in self.blocks_at if placements[x].factors is not None})
        return [replace(launch, params=own.tobytes()) for launch, own in zip(blank, params, strict=True)]


def sparse_kernel(dtype: DType, tiling: Tiling | None, uses_mma: bool, rank: int) -> Source:
    if tiling is None:
        return Source(Kernel("sparse_loop.cuh", f"SparseLoop<{type_name(dtype)}, {rank}>"), PARAMS.itemsize)
    arguments = type_name(dtype), "SparseMma" if uses_mma else "SparseFma", *tiling, rank
    return Source(Kernel("sparse_tiled.cuh", f"SparseTiled<{', '.join(map(str, arguments))}>"), PARAMS.itemsize)


def sparse_schedule(choice: SparseChoice) -> Schedule[SparseTables, Launch]:
    image, launches, params, workspace = Image(), [], [], 0
    shared, blocks_at = _shared_params(choice, image)
    for part in choice.parts:
        sectors, partial_bytes = _sectors(choice, part)
        workspace, is_split = max(workspace, partial_bytes), part.splits > 1
        passes = [(sectors, part.units * part.splits)]
        if is_split.any():
            passes.append(_for_adding(sectors[is_split], part.units[is_split], part))
        for adds_partials, (sectors, units) in enumerate(passes):
            params.append(own := shared.copy())
            own["first_units"], own["sectors"] = image.add(starts_of(units).astype(np.uint32)), image.add(sectors)
            own["sector_count"], own["adds_partials"] = len(sectors), adds_partials
            launches.append(_launch(choice, part, int(units.sum())))
    tables = SparseTables(choice, image.joined(), blocks_at, np.array(params, PARAMS))
    return Schedule(tables, tuple(launches), workspace, partial(_describe, choice))


def _roles(choice: SparseChoice) -> str:
    """The problem's tensors that the kernels take as A, B, C and D."""
    return "bacd" if choice.swapped else "abcd"


def _free_groups(choice: SparseChoice) -> str:
    """The problem's groups that the kernels take as rows and columns."""
    return "nm" if choice.swapped else "mn"


def _bits(choice: SparseChoice, roles: set[str] | frozenset[str]) -> int:
    return sum(1 << bit for bit, role in enumerate(_roles(choice)) if role in roles)


def _shared_params(choice: SparseChoice, image: Image) -> tuple[Records, dict[str, int]]:
    """Adds the tables that all launches read. Then where each tensor's blocks are."""
    problem, params = choice.problem, np.zeros((), PARAMS)
    (a, b, _, _), (m, n) = [*_roles(choice)], [*_free_groups(choice)]
    rows, columns, terms = problem.sectors.rows, problem.sectors.columns, problem.sectors.terms
    starts = {group: image.add(problem.starts[group]) for group in (m, n, "k")}  # `prefetch_tables` starts at the first
    blocks = {"m": rows.first_block, "n": columns.first_block, "a": terms.in_a, "b": terms.in_b}
    for i, (group, name) in enumerate([(m, m), (n, n), ("k", a), ("k", b)]):
        extents = problem.extents[group]
        pieces = image.add(piece_records(choice.rank, extents, blocks[name]))
        params["pieces"][i] = starts[group], pieces, extents.shape[1], 0

    sides, blocks_at = {a: m + "kl", b: n + "kl", "c": m + n + "l", "d": m + n + "l"}, {}
    for i, role in enumerate(_roles(choice)):
        if table := problem.tables.get(role):
            records = block_records(choice.rank, [table.strides[group] for group in sides[role]])
            params["blocks"][i] = blocks_at[role] = image.add(records)
            order = [*map(sides[role].index, sides_by_speed(problem, "d" if role == "c" else role))]
            params["fastest"][i], params["order"] = order.index(1) < order.index(0), order  # D's comes last
    params["conjugates"] = _bits(choice, problem.conjugated)
    params["batch_rank"] = problem.extents["l"].shape[1] if problem.sizes["l"].max(initial=0) > 1 else 0
    return params, blocks_at


def _launch(choice: SparseChoice, part: Part, units: int) -> Launch:
    """Its parameters are written when the tables have an address."""
    dtype, tiling = choice.problem.dtype, part.tiling
    if tiling is None:
        grid = ceil_div(units, LOOP_WARPS), LOOP_WARPS * WARP, 0
    else:
        depth = int(np.minimum(part.split_depth, choice.problem.sizes["k"][part.sectors]).max())
        grid = units, tiling.threads, tiling.shared_memory(dtype, choice.rank, depth)
    a, b = (Place("b"), Place("a")) if choice.swapped else (Place("a"), Place("b"))
    places: Places = {"a": a, "b": b, "c": Place("c"), "d": Place("d"), "partials": Place("workspace")}
    kernel = sparse_kernel(dtype, tiling, choice.uses_mma, choice.rank).kernel
    return Launch(kernel, bytes(PARAMS.itemsize), places, dtype, True, *grid)


def _sectors(choice: SparseChoice, part: Part) -> tuple[Records, int]:
    """And the bytes of their partial sums."""
    problem, own = choice.problem, part.sectors
    records = np.zeros(len(own), structs(choice.rank).sector)
    for name, group in zip("mnk", _free_groups(choice) + "k", strict=True):
        span, pieces = records[name], problem.pieces[group]
        span["size"], span["first"], span["count"] = problem.sizes[group][own], pieces.first[own], pieces.count[own]
    records["batch"] = piece_records(choice.rank, problem.extents["l"][own])
    records["batch_size"] = problem.sizes["l"][own]
    records["first_result"] = problem.sectors.first_result[own]
    records["result_step"] = 1
    records["result_step"][:, int(choice.swapped)] = problem.sectors.columns.count[own]
    records["tile"], records["tiles"] = part.tile, part.tiles
    records["splits"], records["split_depth"] = part.splits, part.split_depth

    results = records["batch_size"] * records["m"]["size"] * records["n"]["size"]
    partials = starts_of(np.where(part.splits > 1, part.splits * results * problem.dtype.size, 0))
    records["first_partial"] = partials[:-1]
    return records, int(partials[-1])


def _for_adding(sectors: Records, units: Ints, part: Part) -> tuple[Records, Ints]:
    """The split sectors and their units, for the launch that adds their sums. Its tiles are cut to fill the GPU."""
    if not part.tiling:
        return sectors, units
    across = sectors["batch_size"] * sectors["tiles"][:, 1]
    rows = min(ceil_div(int((sectors["m"]["size"] * across).sum()) * 5 // 4, part.slots), part.tiling.rows)
    sectors["tile"][:, 0], sectors["tiles"][:, 0] = rows, ceil_div(sectors["m"]["size"], rows)
    return sectors, across * sectors["tiles"][:, 0]


def _describe(choice: SparseChoice) -> Iterator[str]:
    for part in choice.parts:
        units, split = int((part.units * part.splits).sum()), int((part.splits > 1).sum())
        if tiling := part.tiling:
            m, n = (tiling.columns, tiling.rows) if choice.swapped else tiling[:2]
            kernel = f"{'mma.sync in float64' if choice.uses_mma else 'FMA'} | tile {m}x{n} | {units:,} thread blocks"
        else:
            kernel = f"loop | {units:,} warps"
        yield f"kernel {kernel} | {len(part.sectors):,} sectors"
        if split:
            yield f"split-K in {split:,} of them, up to {part.splits.max()} ways, and a launch that adds the sums"
