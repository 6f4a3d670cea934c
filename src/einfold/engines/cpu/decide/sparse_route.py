"""Picks a block-sparse problem's mainloop, and regroups its modes to suit that."""

from math import prod
from typing import Literal, NamedTuple

import numpy as np

from einfold.core.array_types import Floats, Ints
from einfold.core.dtypes import DType
from einfold.core.sparse.index_arrays import expand, starts_of
from einfold.core.sparse.problem import SparseProblem, Table
from einfold.engines.cpu.target import Target

SparseMainloop = Literal["tiles", "rows", "terms"]

# In cycles: moving a byte to or from a panel, and how much dearer that is across the vectors.
_BYTE, _TRANSPOSING = 0.15, 2
_TASK, _BLOCK, _PRODUCT, _TILE = 1000, 100, 200, 30
_UNIT = 0  # a mode of extent 1, for a group that would have none
_SHORTEST_RUN, _TILE_SIDE = 4, 16  # elements that are worth a vector, and that are enough across a transposed tile
_NEGLIGIBLE = 8  # a tensor that is this many times smaller than another has no say in the order of the modes


class Group(NamedTuple):
    """The pieces, sector after sector. A position counts their elements, from the first piece's first."""

    extents: Ints  # a row for each piece
    starts: Ints  # the position of each piece, and of the end
    spans: Ints  # two rows: each sector's first position, and its end


class Tensor(NamedTuple):
    """Its groups are in the order of its panel: along the vectors, across them, and outermost."""

    role: str  # in the problem
    shares: dict[str, Ints]  # for each group, each piece's share of a block's index in the problem's table
    strides: dict[str, Ints]


class Route(NamedTuple):
    """In a loop nest each block of D is a sector. Its modes are in M, but for those in L that a transpose needs."""

    mainloop: SparseMainloop
    groups: dict[str, Group]
    tensors: dict[str, Tensor]
    dtype: DType
    target: Target

    def cycles(self, extents: Ints) -> Floats:
        """Of boxes with these rows of extents along L, M, N and K. It only has to rank and balance."""
        if self.mainloop == "tiles":
            return _cycles_of_tiles(extents, self.dtype, self.target)
        return _cycles_of_nest(extents, self.dtype, len(self.tensors) - 1)


def route_of(problem: SparseProblem, target: Target) -> Route:
    if "b" not in problem.tables:
        return loop_nest(problem, target)
    extents, d = np.stack([problem.sizes[group] for group in "lmnk"]), problem.tables["d"]
    written, innermost = _BYTE * problem.dtype.size * float(d.sizes.sum()), _innermost(d)
    straight, swapped = (
        _cycles_of_tiles(extents[order], problem.dtype, target).sum() + written * _TRANSPOSING * (innermost != rows)
        for order, rows in (([0, 1, 2, 3], "m"), ([0, 2, 1, 3], "n"))
    )
    overheads = _TASK * (len(d.sizes) - extents.shape[1]) + 2 * _BLOCK * problem.sectors.pairs
    in_nest = _cycles_of_nest(extents, problem.dtype, 2).sum() + overheads
    if in_nest < min(straight, swapped) + _BLOCK * sum(len(table.sizes) for table in problem.tables.values()):
        return loop_nest(problem, target)
    return tiles(problem, target, is_swapped=swapped < straight)


def _cycles_of_tiles(extents: Ints, dtype: DType, target: Target) -> Floats:
    lanes, (height, width), (l, m, n, k) = target.lanes(dtype), target.tile(dtype), extents.astype(np.float64)
    rows = np.ceil(m / lanes) * lanes
    # B's panel does not stay in the core's cache, and a tile of under 8 accumulators waits for its own additions.
    moved, vectors = (rows + 1.5 * n) * k + rows * n, np.maximum(rows / lanes * n * dtype.parts, 8)
    tile_count = rows * np.maximum(n, width) / (height * lanes * width)
    cycles: Floats = l * (vectors * k / 2 + tile_count * _TILE + moved * (_BYTE * dtype.size) + _PRODUCT) + _TASK
    return cycles


def _cycles_of_nest(extents: Ints, dtype: DType, operands: int) -> Floats:
    l, m, n, k = extents.astype(np.float64)
    cycles: Floats = l * m * n * (k * operands + 1) * (_BYTE * dtype.size) + _TASK
    return cycles


def tiles(problem: SparseProblem, target: Target, *, is_swapped: bool) -> Route:
    """Each sector gets its own copy of its pieces, so that a block's index is a sum of its pieces' shares."""
    sectors, count = problem.sectors, len(problem.sectors.first_result)
    (row_sector, i), (_, j) = expand(sectors.rows.count), expand(sectors.columns.count)
    row = sectors.rows.first[row_sector] + i
    column = np.repeat(sectors.columns.first, sectors.columns.count) + j
    groups = {
        "l": _group(problem.extents["l"]),
        "m": _group(problem.extents["m"][row], sectors.rows.count),
        "n": _group(problem.extents["n"][column], sectors.columns.count),
        "k": _group(problem.extents["k"], sectors.terms.count),
    }
    none, of_d = np.zeros(count, np.int64), {"m": i * sectors.columns.count[row_sector], "n": j}
    if is_swapped:
        of_d = dict(reversed(of_d.items()))
    shares = {
        "a": {"m": sectors.rows.first_block[row], "k": sectors.terms.in_a, "l": none},
        "b": {"n": sectors.columns.first_block[column], "k": sectors.terms.in_b, "l": none},
        **dict.fromkeys("cd", of_d | {"l": sectors.first_result}),
    }
    names = dict(zip("abcdlmnk", "bacdlnmk" if is_swapped else "abcdlmnk", strict=True))
    tensors = {
        names[role]: Tensor(
            role, *({names[group]: each[group] for group in shares[role]} for each in (shares[role], table.strides))
        )
        for role, table in problem.tables.items()
    }
    return Route("tiles", {group: groups[names[group]] for group in "lmnk"}, tensors, problem.dtype, target)


def loop_nest(problem: SparseProblem, target: Target, mainloop: SparseMainloop | None = None) -> Route:
    sectors, tables = problem.sectors, problem.tables
    sector, at = expand(sectors.rows.count * sectors.columns.count)
    i, j = np.divmod(at, sectors.columns.count[sector])
    pieces = {"l": sector, "m": sectors.rows.first[sector] + i, "n": sectors.columns.first[sector] + j}
    modes = _Modes(problem, pieces)
    mainloop = mainloop or modes.mainloop(target.lanes(problem.dtype))
    along, across = modes.split(may_transpose=mainloop == "rows")

    members = {"l": across or [_UNIT], "m": along or [_UNIT], "n": [_UNIT]}
    groups = {group: _group(modes.extents[:, each]) for group, each in members.items()}
    terms = _group(problem.extents["k"], sectors.terms.count)
    groups["k"] = terms._replace(spans=terms.spans[:, sector])
    none = np.zeros_like(sector)
    shares = {
        "a": {"l": none, "m": sectors.rows.first_block[pieces["m"]], "k": sectors.terms.in_a},
        "b": {"l": none, "m": sectors.columns.first_block[pieces["n"]], "k": sectors.terms.in_b},
        **{role: {"l": none, "m": np.arange(len(sector)), "n": none} for role in "cd"},
    }
    tensors = {}
    for role, table in tables.items():
        is_deep = modes.is_summed_inside(role) or not across
        order = "mln" if role in "cd" else "kml" if mainloop == "terms" else "mkl" if is_deep else "mlk"
        strides = table.strides | {group: modes.strides[role][:, each] for group, each in members.items()}
        tensors[role] = Tensor(role, *({group: each[group] for group in order} for each in (shares[role], strides)))
    return Route(mainloop, groups, tensors, problem.dtype, target)


class _Modes:
    """The modes of a loop nest, by number: `_UNIT`, then those of L, M and N, and then those of K."""

    def __init__(self, problem: SparseProblem, pieces: dict[str, Ints]) -> None:
        """`pieces` are those of each block of D."""
        self._problem, self._results = problem, problem.tables["d"].sizes
        kept = [problem.extents[group][pieces[group]] for group in "lmn"]
        self.extents = np.hstack([np.ones((len(self._results), 1), np.int64), *kept])
        self.strides = {role: self._all_strides(table) for role, table in problem.tables.items()}
        self._orders = {role: _by_stride(self.strides[role], table.sizes) for role, table in problem.tables.items()}
        sizes = {role: int(table.sizes.sum()) for role, table in problem.tables.items()}
        by_size = sorted(sizes, key=lambda role: (sizes[role], role), reverse=True)  # D wins a tie
        self._large = [role for role in by_size if _NEGLIGIBLE * sizes[role] >= sizes[by_size[0]]]

    def _all_strides(self, table: Table) -> Ints:
        none = np.zeros((len(table.sizes), 1), np.int64)
        lacking = {group: none.repeat(extents.shape[1], axis=1) for group, extents in self._problem.extents.items()}
        return np.hstack([none, *(table.strides.get(group, lacking[group]) for group in "lmnk")])

    def is_summed_inside(self, role: str) -> bool:
        return any(mode >= self.extents.shape[1] for mode in self._orders[role][:1])

    def mainloop(self, lanes: int) -> SparseMainloop:
        """The vectors follow the largest tensor's memory, if there is enough to fill them that way."""
        pieces = np.diff(self._problem.starts["k"])
        results, terms = _typical(self._results, self._results), _typical(pieces, pieces)
        if self.is_summed_inside(self._large[0]):
            return "terms" if terms >= min(2 * lanes, results) else "rows"
        return "terms" if results < min(lanes, terms) else "rows"

    def split(self, *, may_transpose: bool) -> tuple[list[int], list[int]]:
        """The kept modes along the vectors, and those across them: any that a large tensor has further inside."""
        moving = np.flatnonzero((self.extents != 1).any(axis=0)).tolist()
        ordered = dict.fromkeys([*self._orders[self._large[0]], *self._orders["d"], *moving])
        extents = {mode: _typical(self.extents[:, mode], self._results) for mode in ordered if mode in moving}
        if not (may_transpose and extents):
            return [*extents], []
        first = next((mode for mode in extents if extents[mode] >= _SHORTEST_RUN), next(iter(extents)))
        across: list[int] = []
        for role in self._large:
            for mode in self._orders[role]:
                if mode == first or mode not in extents or prod(map(extents.__getitem__, across)) >= _TILE_SIDE:
                    break
                across += [mode] * (mode not in across)
        return [first, *(mode for mode in extents if mode != first and mode not in across)], across


def _typical(values: Ints, weights: Ints) -> float:
    return max(float((values * weights.astype(np.float64)).sum() / max(weights.sum(), 1)), 1)


def _group(extents: Ints, counts: Ints | None = None) -> Group:
    """`counts` has each sector's number of pieces, if that is not 1."""
    starts = starts_of(extents.prod(axis=1))
    edges = starts if counts is None else starts[starts_of(counts)]
    return Group(extents, starts, np.stack([edges[:-1], edges[1:]]))


def _by_stride(strides: Ints, sizes: Ints) -> list[int]:
    """The modes along which a tensor varies, innermost first, on average over its elements."""
    weights = sizes[:, None] * (strides != 0).astype(np.float64)
    totals = weights.sum(axis=0)
    spread = (weights * np.log2(np.abs(strides) + 1)).sum(axis=0) / np.maximum(totals, 1)
    return [mode for mode in np.argsort(spread, kind="stable").tolist() if totals[mode]]


def _innermost(table: Table) -> str | None:
    order = _by_stride(np.stack([strides[:, 0] for strides in table.strides.values()], axis=1), table.sizes)
    return [*table.strides][order[0]] if order else None
