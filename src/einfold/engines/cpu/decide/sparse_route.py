"""Picks a block-sparse problem's mainloop, and regroups its modes to suit that."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from einfold.core.dtypes import DType
from einfold.core.sparse.index_arrays import Ints, expand, starts_of
from einfold.core.sparse.problem import SparseProblem, Table
from einfold.engines.cpu.target import Target

Floats = NDArray[np.float64]
SparseMainloop = Literal["tiles", "rows", "terms"]

# In cycles: moving a byte to or from a panel, and how much dearer that is across the vectors.
_BYTE, _TRANSPOSING = 0.15, 2
_TASK, _BLOCK, _PRODUCT = 1500, 100, 150
_SHORT_RUN = 16  # elements of a transposed tile's side


class Group(NamedTuple):
    """The pieces, sector after sector. A position counts their elements, from the first piece's first."""

    extents: Ints  # a row for each piece
    starts: Ints  # the position of each piece, and of the end
    spans: Ints  # two rows: each sector's first position, and its end


class Tensor(NamedTuple):
    """Its groups are in the order of its panel: along the vectors, across them, and outermost."""

    role: str  # in the problem
    blocks: dict[str, Ints]  # for each group, each piece's share of a block's index in the problem's table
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
    lanes, (l, m, n, k) = target.lanes(dtype), extents.astype(np.float64)
    rows = np.ceil(m / lanes) * lanes
    # B's panel does not stay in the core's cache, and a tile of under 8 accumulators waits for its own additions.
    moved, vectors = (rows + 1.5 * n) * k + rows * n, np.maximum(rows / lanes * n * dtype.parts, 8)
    cycles: Floats = l * (vectors * k / 2 + moved * (_BYTE * dtype.size) + _PRODUCT) + _TASK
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
    blocks = {
        "a": {"m": sectors.rows.first_block[row], "k": sectors.terms.in_a, "l": none},
        "b": {"n": sectors.columns.first_block[column], "k": sectors.terms.in_b, "l": none},
        **dict.fromkeys("cd", of_d | {"l": sectors.first_result}),
    }
    names = dict(zip("abcdlmnk", "bacdlnmk" if is_swapped else "abcdlmnk", strict=True))
    tensors = {
        names[role]: Tensor(
            role, *({names[group]: each[group] for group in blocks[role]} for each in (blocks[role], table.strides))
        )
        for role, table in problem.tables.items()
    }
    return Route("tiles", {group: groups[names[group]] for group in "lmnk"}, tensors, problem.dtype, target)


def loop_nest(problem: SparseProblem, target: Target, mainloop: SparseMainloop | None = None) -> Route:
    sectors, tables = problem.sectors, problem.tables
    sector, at = expand(sectors.rows.count * sectors.columns.count)
    i, j = np.divmod(at, sectors.columns.count[sector])
    pieces = {"l": sector, "m": sectors.rows.first[sector] + i, "n": sectors.columns.first[sector] + j}
    # All the kept modes, and a last one of extent 1 for a group that would have none.
    ones = np.ones((len(sector), 1), np.int64)
    extents = np.hstack([*(problem.extents[group][pieces[group]] for group in "lmn"), ones])
    kept = {role: _kept_strides(problem, table) for role, table in tables.items()}
    orders = {role: _by_stride(np.hstack([kept[role], *_summed(table)]), table.sizes) for role, table in tables.items()}
    sizes = {role: int(table.sizes.sum()) for role, table in tables.items()}
    by_size = sorted(tables, key=lambda role: (sizes[role], role), reverse=True)
    count = extents.shape[1]

    summed_inside = {role for role, order in orders.items() if order and order[0] >= count}
    if mainloop is None:
        results, terms = (max(np.average(each, weights=each + 1e-9), 1) for each in _nest_sizes(problem))
        lanes = target.lanes(problem.dtype)
        is_along_k = terms >= min(2 * lanes, results) if by_size[0] in summed_inside else results < min(lanes, terms)
        mainloop = "terms" if is_along_k else "rows"
    large = [role for role in by_size if 8 * sizes[role] >= sizes[by_size[0]]] if mainloop == "rows" else by_size[:1]
    along, across = _split_modes([orders[role] for role in large], orders["d"], extents)

    first_term, terms_group = sectors.terms.first[sector], _group(problem.extents["k"], sectors.terms.count)
    groups = {
        "l": _group(extents[:, across]),
        "m": _group(extents[:, along]),
        "n": _group(ones),
        "k": terms_group._replace(spans=terms_group.spans[:, sector]),
    }
    none, own = np.zeros_like(first_term), np.arange(len(sector))
    shares = {
        "a": {"m": sectors.rows.first_block[pieces["m"]], "k": sectors.terms.in_a},
        "b": {"m": sectors.columns.first_block[pieces["n"]], "k": sectors.terms.in_b},
        **{role: {"m": own, "n": none} for role in "cd"},
    }
    tensors = {}
    for role, table in tables.items():
        is_deep = role in summed_inside or across == [count - 1]
        order = "mln" if role in "cd" else "kml" if mainloop == "terms" else "mkl" if is_deep else "mlk"
        strides = table.strides | {"l": kept[role][:, across], "m": kept[role][:, along], "n": kept[role][:, -1:]}
        blocks = shares[role] | {"l": none}
        tensors[role] = Tensor(role, *({group: each[group] for group in order} for each in (blocks, strides)))
    return Route(mainloop, groups, tensors, problem.dtype, target)


def _nest_sizes(problem: SparseProblem) -> tuple[Ints, Ints]:
    """Of each block of D, and of each piece of K. A zero is added, in case there are none."""
    return np.append(problem.tables["d"].sizes, 0), np.append(np.diff(problem.starts["k"]), 0)


def _split_modes(orders: list[list[int]], of_d: list[int], extents: Ints) -> tuple[list[int], list[int]]:
    """The modes along the vectors, which follow the first order, and those across them, where another order differs."""
    last = extents.shape[1] - 1
    moving = np.flatnonzero((extents != 1).any(axis=0)).tolist()
    along = [mode for mode in dict.fromkeys([*orders[0], *of_d, *moving]) if mode < last]
    across: list[int] = []
    for order in orders[1:]:
        for mode in order:
            if mode >= last or mode in along[:1] or extents[:, across].prod(axis=1).max(initial=0) >= _SHORT_RUN:
                break
            across.append(mode)
        if across:
            break
    return [mode for mode in along if mode not in across] or [last], across or [last]


def _group(extents: Ints, counts: Ints | None = None) -> Group:
    """`counts` has each sector's number of pieces, if that is not 1."""
    starts = starts_of(extents.prod(axis=1))
    edges = starts if counts is None else starts[starts_of(counts)]
    return Group(extents, starts, np.stack([edges[:-1], edges[1:]]))


def _kept_strides(problem: SparseProblem, table: Table) -> Ints:
    def zeros(modes: int) -> Ints:
        return np.zeros((len(table.sizes), modes), np.int64)

    return np.hstack([*(table.strides.get(group, zeros(problem.extents[group].shape[1])) for group in "lmn"), zeros(1)])


def _summed(table: Table) -> list[Ints]:
    return [table.strides["k"]] if "k" in table.strides else []


def _by_stride(strides: Ints, sizes: Ints) -> list[int]:
    """The modes along which a tensor varies, innermost first, on average over its elements."""
    weights = sizes[:, None] * (strides != 0).astype(np.float64)
    totals = weights.sum(axis=0)
    spread = (weights * np.log2(np.abs(strides) + 1)).sum(axis=0) / np.maximum(totals, 1)
    return [mode for mode in np.argsort(spread, kind="stable").tolist() if totals[mode]]


def _innermost(table: Table) -> str | None:
    order = _by_stride(np.stack([strides[:, 0] for strides in table.strides.values()], axis=1), table.sizes)
    return [*table.strides][order[0]] if order else None
