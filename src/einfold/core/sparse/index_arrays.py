"""Ranking, joining and grouping tables of integers, with no loop over their rows."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from einfold.core.array_types import Ints


def starts_of(counts: Ints) -> Ints:
    """Where each of these consecutive runs starts, and where the last ends."""
    starts = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=starts[1:])
    return starts


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """For each item of these consecutive runs, its run and its position there."""
    run = np.arange(len(counts)).repeat(counts)
    return run, np.arange(len(run)) - starts_of(counts)[run]


def ranks(values: Ints) -> tuple[Ints, Ints]:
    """The rank of each value among the distinct ones, and for each rank the first place that has it."""
    order, rank, is_new = values.argsort(kind="stable"), np.empty(len(values), np.int64), np.ones(len(values), bool)
    ascending = values[order]
    is_new[1:] = ascending[1:] != ascending[:-1]  # numpy.unique takes twice as long on the usual few hundred
    rank[order] = is_new.cumsum() - 1
    return rank, order[is_new]


def codes(rows: Ints) -> Ints:
    """A number for each row of a table of non-negative integers. They compare as the rows do."""
    code, bound = np.zeros(len(rows), np.int64), 1
    for column, radix in zip(rows.T, (rows.max(axis=0, initial=0) + 1).tolist(), strict=True):
        if bound * radix >= 2**63:
            code, bound = ranks(code)[0], len(rows)
        code, bound = code * radix + column, bound * radix
    return code


def joint_ranks(tables: Sequence[Ints]) -> tuple[list[Ints], Ints]:
    """The distinct rows of several tables, in order, and first each table's rows as indices into those."""
    rows = np.concatenate(tables)
    rank, first = ranks(codes(rows))
    return [rank[start:end] for start, end in pairwise(accumulate(map(len, tables), initial=0))], rows[first]


def find(ascending: Ints, wanted: Ints) -> Ints:
    """The place of each wanted value, or -1."""
    if not len(ascending):
        return np.full(len(wanted), -1)
    place = np.minimum(np.searchsorted(ascending, wanted), len(ascending) - 1)
    return np.where(ascending[place] == wanted, place, -1)


def classes_of_sets(owners: Ints, items: Ints, count: int) -> Ints:
    """A number for each of `count` owners, which two share only if they have the same set of items.

    Sets are grouped by a hash and then compared, so a collision costs speed and never a wrong result.
    """
    items = items[np.argsort(owners * (int(items.max(initial=0)) + 1) + items)]
    sizes = np.bincount(owners, minlength=count)
    starts = starts_of(sizes)
    hashes = np.diff(starts_of(_scrambled(items))[starts])
    group, first = ranks(hashes)
    leader = np.where(sizes[first[group]] == sizes, first[group], np.arange(count))
    owner, position = expand(sizes)
    differs = owner[items != items[starts[leader[owner]] + position]]
    leader[differs] = differs
    return ranks(leader)[0]


def _scrambled(values: Ints) -> Ints:
    """Multiplications by odd numbers, each followed by folding the high bits down. They wrap."""
    for odd in 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D:
        values = (values + 1) * odd
        values ^= values >> 29
    return values
