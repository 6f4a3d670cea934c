"""Writes the tables of sectors.cuh and the launches that read them."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from einfold.core.dtypes import DType
from einfold.core.problem import ROLES
from einfold.core.rounding import ceil_div
from einfold.core.sparse.index_arrays import Ints, starts_of
from einfold.core.sparse.problem import Placements
from einfold.engines.cuda.decide.sparse import Part, SparseChoice, sides_by_speed
from einfold.engines.cuda.decide.sparse_costs import LOOP_WARPS
from einfold.engines.cuda.decide.sparse_tilings import Tiling
from einfold.engines.cuda.gpu import WARP
from einfold.engines.cuda.runtime.launch import Kernel, Launch, Pass, Place, Places, Source
from einfold.engines.protocol import Schedule

from .fields import OPERANDS
from .params import type_name

_ALIGNMENT = 128  # of each table, and of each sector's partial sums
_NOWHERE = -(2**61)  # operands.cuh
_PARAMS = struct.Struct(f"{OPERANDS}6Q{'2QI4x' * 4}11I4x")
_POINTERS = [*range(1, 7), *(7 + 3 * axis + i for axis in range(4) for i in range(2))]  # among those fields


class SparseTables(NamedTuple):
    """The tables but for the blocks' offsets and factors, and where in them things are."""

    choice: SparseChoice
    image: np.ndarray[Any, Any]  # bytes
    blocks_at: dict[str, int]
    fields: tuple[tuple[int, ...], ...]  # of each launch's SparseParams, with offsets in the image for pointers

    def placed(self, placements: Placements) -> np.ndarray[Any, Any]:
        problem, image = self.choice.problem, self.image.copy()
        for role, at in self.blocks_at.items():
            blocks, (offsets, factors) = problem.tables[role].blocks, placements[role]
            records = np.ndarray(len(blocks), _types(self.choice.rank).block, image, at)
            records["offset"] = np.append(offsets, _NOWHERE)[blocks]
            if factors is not None:
                records["factor"] = np.append(factors.conj() if role in problem.conjugated else factors, 0)[blocks]
        return image

    def params(self, launch: int, placements: Placements, address: int) -> bytes:
        fields = [*self.fields[launch]]
        for at in _POINTERS:
            fields[at] += address if fields[at] else 0
        roles = _roles(self.choice)
        fields[21] = sum(
            1 << bit for bit, x in enumerate(roles) if x in placements and placements[x].factors is not None
        )
        return _PARAMS.pack(*fields)

    def launches(self, passes: tuple[Pass, ...], placements: Placements, address: int) -> list[Pass]:
        """For tables that are at this address of the GPU."""
        launches = [each for each in passes if isinstance(each, Launch)]
        return [replace(each, params=self.params(i, placements, address)) for i, each in enumerate(launches)]


class _Types(NamedTuple):
    piece: np.dtype[Any]
    block: np.dtype[Any]
    sector: np.dtype[Any]


@cache
def _types(rank: int) -> _Types:
    piece = np.dtype([("block", "u4"), ("extent", "u4", rank)])
    span = np.dtype([("size", "i8"), ("first", "u4"), ("count", "u4")])
    sector = [
        *[(group, span) for group in "mnk"],
        ("batch", piece),
        *[(name, "i8") for name in ("batch_size", "split_depth", "first_partial")],
        *[("first_result", "u4"), ("result_step", "u4", 2), ("splits", "u4"), ("tile", "u4", 2), ("tiles", "u4", 2)],
        ("end", "u8"),
    ]
    block = [("offset", "i8"), ("stride", "i4", (3, rank)), ("gap", "u4"), ("factor", "c16")]
    return _Types(piece, np.dtype(block), np.dtype(sector))


class _Image:
    """Tables one after another. None is at offset 0, which stands for a null pointer."""

    def __init__(self) -> None:
        self._tables: dict[int, np.ndarray[Any, Any]] = {}
        self._size = _ALIGNMENT

    def add(self, table: np.ndarray[Any, Any]) -> int:
        at = self._size
        self._tables[at] = table
        self._size += ceil_div(table.nbytes + 1, _ALIGNMENT) * _ALIGNMENT
        return at

    def joined(self) -> np.ndarray[Any, Any]:
        image = np.zeros(self._size, np.uint8)
        for at, table in self._tables.items():
            image[at : at + table.nbytes] = table.view(np.uint8)
        return image


def sparse_kernel(dtype: DType, tiling: Tiling | None, uses_mma: bool, rank: int) -> Source:
    if tiling is None:
        return Source(Kernel("sparse_loop.cuh", f"SparseLoop<{type_name(dtype)}, {rank}>"), _PARAMS.size)
    arguments = type_name(dtype), "SparseMma" if uses_mma else "SparseFma", *tiling, rank
    return Source(Kernel("sparse_tiled.cuh", f"SparseTiled<{', '.join(map(str, arguments))}>"), _PARAMS.size)


def _roles(choice: SparseChoice) -> str:
    """The problem's tensors that the kernels take as A, B, C and D."""
    return "bacd" if choice.swapped else "abcd"


def sparse_schedule(choice: SparseChoice) -> Schedule[SparseTables, Pass]:
    problem, image, roles = choice.problem, _Image(), _roles(choice)
    m, n = "nm" if choice.swapped else "mn"
    sides = dict(zip(roles, (m + "kl", n + "kl", m + n + "l", m + n + "l"), strict=True))
    rows, columns, terms = problem.sectors[:3]
    first_blocks = {"m": rows.first_block, "n": columns.first_block, "a": terms.in_a, "b": terms.in_b}
    starts, axes = {group: image.add(problem.starts[group]) for group in m + n + "k"}, []
    for group, name in zip(m + n + "kk", m + n + roles[:2], strict=True):
        extents = problem.extents[group]
        axes += starts[group], image.add(_pieces(choice.rank, extents, first_blocks[name])), extents.shape[1]
    blocks_at = {role: image.add(_blocks(choice, role, sides[role])) for role in problem.tables}
    speeds = {
        role: [*map(sides[role].index, sides_by_speed(problem, role))] for role in "abd" if role in problem.tables
    }
    fastest = [next(side for side in speeds.get(role, [0]) if side < 2) for role in roles[:2] + "dd"]
    conjugates = sum(1 << bit for bit, role in enumerate(roles) if role in problem.conjugated)
    batch_rank = problem.extents["l"].shape[1] if problem.sizes["l"].max(initial=0) > 1 else 0
    places: Places = {own: Place(ROLES[ROLES.index(role)]) for own, role in zip(ROLES, roles, strict=False)}

    passes, fields, workspace = [], [], 0
    for part in choice.parts:
        sectors, partial_bytes = _sectors(choice, part, m, n)
        workspace = max(workspace, partial_bytes)
        is_split, counts = part.splits > 1, part.units * part.splits
        for adds_partials in [False, True][: 1 + int(is_split.any())]:
            if adds_partials:
                sectors, counts = _for_adding(sectors[is_split], part.units[is_split], part)
            units = starts_of(counts)
            own = image.add(units.astype(np.uint32)), image.add(sectors)
            tables = *own, *(blocks_at.get(role, 0) for role in roles), *axes
            fields.append((conjugates, *tables, len(units) - 1, batch_rank, 0, adds_partials, *fastest, *speeds["d"]))
            with_partials: Places = {**places, "partials": Place("workspace")}
            passes.append(_launch(choice, part, int(units[-1]), with_partials))
    tables_of_all = SparseTables(choice, image.joined(), blocks_at, tuple(fields))
    return Schedule(tables_of_all, tuple(passes), workspace, partial(_describe, choice))


def _launch(choice: SparseChoice, part: Part, units: int, places: Places) -> Launch:
    """Its parameters are written when the tables have an address."""
    dtype, tiling = choice.problem.dtype, part.tiling
    if tiling is None:
        grid = ceil_div(units, LOOP_WARPS), LOOP_WARPS * WARP, 0
    else:
        depth = int(np.minimum(part.split_depth, choice.problem.sizes["k"][part.sectors]).max())
        grid = units, tiling.threads, tiling.shared_memory(dtype, choice.rank, depth)
    kernel = sparse_kernel(dtype, tiling, choice.uses_mma, choice.rank).kernel
    return Launch(kernel, bytes(_PARAMS.size), places, dtype, True, *grid)


def _blocks(choice: SparseChoice, role: str, groups: str) -> np.ndarray[Any, Any]:
    table = choice.problem.tables[role]
    records = np.zeros(len(table.blocks), _types(choice.rank).block)
    for side, strides in enumerate(map(table.strides.__getitem__, groups)):
        records["stride"][:, side, : strides.shape[1]] = strides
    return records


def _pieces(rank: int, extents: Ints, blocks: Ints | int = 0) -> np.ndarray[Any, Any]:
    records = np.zeros(len(extents), _types(rank).piece)
    records["block"], records["extent"][:, : extents.shape[1]] = blocks, extents
    return records


def _sectors(choice: SparseChoice, part: Part, m: str, n: str) -> tuple[np.ndarray[Any, Any], int]:
    """And the bytes of their partial sums."""
    problem, own = choice.problem, part.sectors
    records = np.zeros(len(own), _types(choice.rank).sector)
    for name, group in zip("mnk", m + n + "k", strict=True):
        span, pieces = records[name], problem.pieces[group]
        span["size"], span["first"], span["count"] = problem.sizes[group][own], pieces.first[own], pieces.count[own]
    records["batch"], records["batch_size"] = _pieces(choice.rank, problem.extents["l"][own]), problem.sizes["l"][own]
    records["first_result"] = problem.sectors.first_result[own]
    records["result_step"] = 1
    records["result_step"][:, int(choice.swapped)] = problem.sectors.columns.count[own]
    records["tile"], records["tiles"] = part.tile, part.tiles
    records["splits"], records["split_depth"] = part.splits, part.split_depth

    results = records["batch_size"] * records["m"]["size"] * records["n"]["size"]
    partials = starts_of(np.where(part.splits > 1, part.splits * results * problem.dtype.size, 0))
    records["first_partial"] = partials[:-1]
    return records, int(partials[-1])


def _for_adding(sectors: np.ndarray[Any, Any], units: Ints, part: Part) -> tuple[np.ndarray[Any, Any], Ints]:
    """The split sectors and their units, for the launch that adds their sums. Its tiles are cut to fill the GPU."""
    if not part.tiling:
        return sectors, units
    across = sectors["batch_size"] * sectors["tiles"][:, 1]
    rows = min(ceil_div(int((sectors["m"]["size"] * across).sum()) * 5 // 4, part.slots), part.tiling.rows)
    sectors["tile"][:, 0], sectors["tiles"][:, 0] = rows, -(-sectors["m"]["size"] // rows)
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
