"""Reads the sections, keys and factors that a caller gives, and makes the structures that follow from others."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from math import prod
from operator import index
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einfold.arrays.spec import MAX_MODES
from einfold.core.array_types import Ints
from einfold.core.sparse.index_arrays import codes, find, joint_ranks
from einfold.core.sparse.structure import MAX_BLOCKS, Sections, Structure
from einfold.frontend.contraction import MAX_TERMS
from einfold.frontend.request import python_number

from .caches import BY_LAYOUT

Key = tuple[int, ...]


def read_sections(sections: Any) -> Sections:
    try:
        read = tuple([tuple(map(index, along)) for along in sections])
    except TypeError:
        shown = reprlib.repr(sections)
        raise TypeError(f"sections must have a sequence of integers for each mode, not {shown}.") from None
    if len(read) > MAX_MODES:
        raise ValueError(f"A tensor may have {MAX_MODES} modes, not {len(read)}.")
    for mode, along in enumerate(read):
        if along and min(along) < 0:
            raise ValueError(f"Mode {mode} has a section of extent {min(along)}.")
        if sum(along) > MAX_TERMS:
            raise ValueError(f"The sections of mode {mode} add up to more than 2**{MAX_TERMS.bit_length() - 1}.")
    return read


def shape_of(sections: Sections) -> tuple[int, ...]:
    return tuple(map(sum, sections))


def read_keys(keys: Sequence[Any], sections: Sections) -> Ints:
    """As a table, in the order given."""
    _check_count(len(keys))
    try:
        if set(map(len, keys)) <= {len(sections)}:
            table = np.fromiter(map(index, chain.from_iterable(keys)), np.int64).reshape(len(keys), len(sections))
            if ((table >= 0) & (table < [*map(len, sections)])).all():
                return table
    except (TypeError, OverflowError):
        pass
    return np.array([read_key(key, sections) for key in keys], np.int64).reshape(len(keys), len(sections))


def read_key(key: Any, sections: Sections) -> Key:
    """A tensor of one mode may have bare integers as keys."""
    try:
        read = tuple(map(index, key if isinstance(key, Iterable) else [key]))
    except TypeError:
        raise TypeError(f"A block's key must be a tuple of integers, not {reprlib.repr(key)}.") from None
    if len(read) != len(sections):
        raise ValueError(f"Block {read} has {len(read)} indices, but there are sections for {len(sections)} modes.")
    for mode, (at, along) in enumerate(zip(read, sections, strict=True)):
        if not 0 <= at < len(along):
            raise ValueError(f"Block {read} is out of range: mode {mode} has {len(along)} sections.")
    return read


def read_structure(keys: Sequence[Any], sections: Sections) -> tuple[Structure, Ints]:
    """And for each of its blocks, the place of its key among those given."""
    table = read_keys(keys, sections)
    code = codes(table)
    order = np.argsort(code)
    if len(twins := np.flatnonzero(np.diff(code[order]) == 0)):
        raise ValueError(f"Block {tuple(table[order[twins[0]]].tolist())} is given twice.")
    return Structure(sections, table[order]), order


def read_factors(factors: Mapping[Any, Any], structure: Structure) -> NDArray[Any]:
    """One for each block. A factor for a block that does not exist changes nothing."""
    keys, numbers = [*factors], [*factors.values()]
    places: list[Any] = [*map(places_of(structure).get, keys)]
    if None in places:
        (present, given), _ = joint_ranks([structure.keys, read_keys(keys, structure.sections)])
        places = find(present, given).tolist()
    kinds = set(map(type, numbers))
    if not (kinds <= {float, complex, np.float64, np.complex128} or (kinds == {int} and set(numbers) <= {1, -1})):
        numbers = [python_number(f"The factor of block {key}", x) for key, x in zip(keys, numbers, strict=True)]
    read = np.ones(len(structure.keys) + 1, np.complex128)  # the last takes those of no block
    read[places] = numbers
    return read[:-1] if read[:-1].imag.any() else read[:-1].real


@BY_LAYOUT.keeps(lambda places, structure: 160 * len(places) + 16 * structure.keys.size)
def places_of(structure: Structure) -> dict[Key, int]:
    """Each key, in order, with its place."""
    return dict(zip(map(tuple, structure.keys.tolist()), range(len(structure.keys)), strict=True))


def nonzero_blocks(is_nonzero: NDArray[np.bool_], sections: Sections) -> Structure:
    if not is_nonzero.size:
        return Structure(sections, np.empty((0, len(sections)), np.int64))
    filled = [np.flatnonzero(along) for along in sections]
    for mode, along in enumerate(sections):
        is_nonzero = np.logical_or.reduceat(is_nonzero, np.cumsum((0, *along))[filled[mode]], axis=mode)
    _check_count(int(np.count_nonzero(is_nonzero)))
    keys = np.argwhere(is_nonzero)
    for mode in range(len(sections)):
        keys[:, mode] = filled[mode][keys[:, mode]]
    return Structure(sections, keys)


def union(first: Structure, second: Structure) -> Structure:
    keys = joint_ranks([first.keys, second.keys])[1]
    _check_count(len(keys))
    return Structure(first.sections, keys)


def meeting(
    labels: Sequence[str],
    sections: Mapping[str, tuple[int, ...]],
    partner: tuple[Sequence[str], Structure] | None = None,
) -> Structure:
    """Every block with these labels that could meet one of the partner's. With no partner, that is all of them."""
    columns: list[str] = []
    keys = np.empty((1, 0), np.int64)
    if partner:
        their_labels, theirs = partner
        columns = [label for label in their_labels if label in labels]
        keys = joint_ranks([theirs.keys[:, [*map(their_labels.index, columns)]]])[1]
    free = [label for label in dict.fromkeys(labels) if label not in columns]
    _check_count(len(keys) * prod(len(sections[label]) for label in free))
    for label in free:
        count = len(sections[label])
        keys = np.column_stack([np.repeat(keys, count, axis=0), np.tile(np.arange(count), len(keys))])
    keys = keys[:, [*map((columns + free).index, labels)]]
    return Structure(tuple(sections[label] for label in labels), keys[np.argsort(codes(keys))])


def _check_count(count: int) -> None:
    if count > MAX_BLOCKS:
        raise ValueError(f"A tensor would have {count} blocks, and the limit is {MAX_BLOCKS}.")
