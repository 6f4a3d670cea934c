"""Pairs the blocks of two operands, and merges the pairs into dense products.

The blocks of A that share their M and L keys are a *block row*, and those of B that share their N and L keys a *block
column*. Block rows that have the same K keys, and the same blocks in the result, form a class, and so do block
columns. A class of rows and a class of columns make a *sector*: one dense matrix product, whose rows, columns and
terms are each made of *pieces*. Under a conservation law there is one sector for each charge.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from einfold.core.array_types import Ints
from einfold.core.problem import Labels

from .index_arrays import classes_of_sets, codes, expand, find, joint_ranks, ranks, starts_of
from .structure import MAX_BLOCKS, Structure

MAX_PAIRS = 2**25  # after merging, so a contraction with many more may still be taken


class SparseEquation(NamedTuple):
    """No tensor repeats a label. With two operands, each label is in at least two of the three tensors."""

    a: Labels
    b: Labels | None
    d: Labels

    @property
    def groups(self) -> dict[str, Labels]:
        """The labels of "l", "m", "n" and "k"."""
        b = self.b or ()
        return {
            "l": tuple(label for label in self.d if label in self.a and label in b),
            "m": tuple(label for label in self.d if label not in b),
            "n": tuple(label for label in self.d if label not in self.a),
            "k": tuple(label for label in self.a if label not in self.d),
        }


@dataclass(frozen=True)
class Pieces:
    """The block rows or the block columns, class after class."""

    keys: Ints  # along M, or along N
    first_block: Ints  # in the operand's table, whose blocks go by piece, and within a piece by K key
    first: Ints  # for each sector, its first piece
    count: Ints  # and how many it has


@dataclass(frozen=True)
class Terms:
    """The pieces of K, sector after sector. A sector with none has a product of zero."""

    keys: Ints
    in_a: Ints  # the block is this far from the `first_block` of any of the sector's rows
    in_b: Ints
    first: Ints
    count: Ints


class Sectors(NamedTuple):
    """Every block of the result is in exactly one sector."""

    rows: Pieces
    columns: Pieces
    terms: Terms
    batch_keys: Ints  # of each sector, along L
    first_result: Ints  # a sector's row i and column j make block `first_result + i * columns.count + j` of D's table
    tables: Mapping[str, Ints]  # for "a", "b" and "d": each block of its table, as an index into its structure

    @property
    def pairs(self) -> int:
        return int((self.rows.count * self.columns.count * self.terms.count).sum())


class _Classes:
    """The block rows of A, or the block columns of B, grouped by their K keys and their blocks in the result."""

    def __init__(self, keys: Ints, line: Ints, k: Ints, result_line: Ints, result_across: Ints) -> None:
        """Each block of the operand has a `line`, which indexes `keys`, and a `k`."""
        depth = int(k.max(initial=0)) + 1
        owners, items = np.concatenate([line, result_line]), np.concatenate([k, depth + result_across])
        self.of_line = classes_of_sets(owners, items, len(keys))
        self.lines = lines = np.argsort(self.of_line, kind="stable")
        piece = np.empty_like(lines)
        piece[lines] = np.arange(len(lines))
        self.table = np.argsort(piece[line] * depth + k)
        first_block = starts_of(np.bincount(piece[line], minlength=len(keys)))
        self.keys, self.first_block = keys[lines], first_block[:-1]
        self.count = np.bincount(self.of_line)
        self.first = starts_of(self.count)[:-1]
        self.position = piece - self.first[self.of_line]  # of each line in its class

        # The classes' lists of K keys, one after another. Each entry has its class, its position and its key.
        self.depths = np.diff(first_block)[self.first]
        self.owner, self.at = expand(self.depths)
        self.k = k[self.table[self.first_block[self.first[self.owner]] + self.at]]

    def __len__(self) -> int:
        return len(self.count)


class _Lines(NamedTuple):
    rows: _Classes
    columns: _Classes
    row: Ints  # of each block of the result
    column: Ints
    k_keys: Ints  # the distinct keys along L and K


class Pairing(NamedTuple):
    """The result that has just the blocks that some pair reaches, and what its sectors can use of the search.

    Lines with the same K keys reach the same blocks, so this result divides none of the operands' classes.
    """

    result: Structure
    lines: _Lines


def pairing_of(equation: SparseEquation, a: Structure, b: Structure | None) -> Pairing:
    groups, lines = equation.groups, _lines(equation, a, b, np.empty((0, len(equation.d)), np.int64))
    rows, columns, *_ = lines
    in_a, in_b = _join(rows, columns)
    row_class, column_class = np.divmod(np.unique(rows.owner[in_a] * len(columns) + columns.owner[in_b]), len(columns))
    widths = columns.count[column_class]
    if (count := int((blocks := rows.count[row_class] * widths).sum())) > MAX_BLOCKS:
        raise ValueError(f"The result would have {count} blocks, and the limit is {MAX_BLOCKS}.")
    sector, at = expand(blocks)
    down, across = np.divmod(at, widths[sector])
    row, column = rows.first[row_class[sector]] + down, columns.first[column_class[sector]] + across
    keys = np.hstack([rows.keys[row], columns.keys[column, len(groups["l"]) :]])
    keys = _along(keys, groups["l"] + groups["m"] + groups["n"], equation.d)
    sections = dict(zip(equation.a + (equation.b or ()), a.sections + (b.sections if b else ()), strict=True))
    order = np.argsort(codes(keys))
    result = Structure(tuple(sections[label] for label in equation.d), keys[order])
    return Pairing(result, lines._replace(row=rows.lines[row[order]], column=columns.lines[column[order]]))


def reached(equation: SparseEquation, a: Structure, b: Structure | None) -> Structure:
    return pairing_of(equation, a, b).result


def sectors_of(
    equation: SparseEquation, a: Structure, b: Structure | None, d: Structure, pairing: Pairing | None = None
) -> Sectors:
    """`d` may have any blocks. The three agree on the sections of each label. The operands' pairing saves time."""
    lines = pairing.lines if pairing and pairing.result is d else _lines(equation, a, b, d.keys)
    rows, columns, row, column, k_keys = lines
    sector, block = ranks(rows.of_line[row] * len(columns) + columns.of_line[column])
    row_class, column_class = rows.of_line[row[block]], columns.of_line[column[block]]
    widths = columns.count[column_class]
    first_result = starts_of(rows.count[row_class] * widths)[:-1]
    table = np.empty_like(sector)
    table[first_result[sector] + rows.position[row] * widths[sector] + columns.position[column]] = np.arange(len(row))

    owner, in_a, in_b = _terms(rows, columns, row_class, column_class)
    count, batch = np.bincount(owner, minlength=len(block)), len(equation.groups["l"])
    return Sectors(
        Pieces(rows.keys[:, batch:], rows.first_block, rows.first[row_class], rows.count[row_class]),
        Pieces(columns.keys[:, batch:], columns.first_block, columns.first[column_class], widths),
        Terms(k_keys[rows.k[in_a], batch:], rows.at[in_a], columns.at[in_b], starts_of(count)[:-1], count),
        rows.keys[rows.first[row_class], :batch],
        first_result,
        {"a": rows.table, "b": columns.table, "d": table},
    )


def _along(keys: Ints, labels: Labels, wanted: Labels) -> Ints:
    return keys[:, [labels.index(label) for label in wanted]]


def _lines(equation: SparseEquation, a: Structure, b: Structure | None, d_keys: Ints) -> _Lines:
    l, m, n, k = equation.groups.values()
    if b is None or equation.b is None:  # a lone operand meets a vector that has all its K keys
        b_keys, b_labels = joint_ranks([_along(a.keys, equation.a, k)])[1], k
    else:
        b_keys, b_labels = b.keys, equation.b
    of_a, of_b, of_d = (a.keys, equation.a), (b_keys, b_labels), (d_keys, equation.d)
    (row_a, row_d), row_keys = joint_ranks([_along(*of_a, l + m), _along(*of_d, l + m)])
    (column_b, column_d), column_keys = joint_ranks([_along(*of_b, l + n), _along(*of_d, l + n)])
    (k_a, k_b), k_keys = joint_ranks([_along(*of_a, l + k), _along(*of_b, l + k)])
    rows = _Classes(row_keys, row_a, k_a, row_d, column_d)
    return _Lines(rows, _Classes(column_keys, column_b, k_b, column_d, row_d), row_d, column_d, k_keys)


def _matches(rows: _Classes, columns: _Classes) -> Ints:
    """For each entry of the rows' lists, how many of the columns' have its key."""
    matches: Ints = np.bincount(columns.k, minlength=rows.k.max(initial=0) + 1)[rows.k]
    return matches


def _expand_pairs(counts: Ints) -> tuple[Ints, Ints]:
    if (count := int(counts.sum())) > MAX_PAIRS:
        raise ValueError(f"The operands have {count} or more pairs of blocks, and the limit is {MAX_PAIRS}.")
    return expand(counts)


def _join(rows: _Classes, columns: _Classes) -> tuple[Ints, Ints]:
    """Every two entries of their lists that have the same key."""
    by_key = np.argsort(columns.k, kind="stable")
    in_a, at = _expand_pairs(_matches(rows, columns))
    return in_a, by_key[np.searchsorted(columns.k[by_key], rows.k)[in_a] + at]


def _terms(rows: _Classes, columns: _Classes, row_class: Ints, column_class: Ints) -> tuple[Ints, Ints, Ints]:
    """Each term's sector, in order, and its entries in the two lists.

    If the result lacks most of the blocks that could be reached, going through its sectors is less work than a join.
    """
    lookups = rows.depths[row_class]
    if lookups.sum() < _matches(rows, columns).sum():
        sector, at = _expand_pairs(lookups)
        in_a, depth = starts_of(rows.depths)[row_class[sector]] + at, max(rows.k.max(), columns.k.max()) + 1
        in_b = find(columns.owner * depth + columns.k, column_class[sector] * depth + rows.k[in_a])
        kept = np.flatnonzero(in_b >= 0)
    else:
        in_a, in_b = _join(rows, columns)
        sector = find(row_class * len(columns) + column_class, rows.owner[in_a] * len(columns) + columns.owner[in_b])
        kept = np.argsort(sector, kind="stable")[np.count_nonzero(sector < 0) :]
    return sector[kept], in_a[kept], in_b[kept]
