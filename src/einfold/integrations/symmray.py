"""Converts symmray's block-sparse arrays to `Blocks` and back. Both ways share the blocks' memory where they can."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from einfold.blocks import Blocks


def to_blocks(array: Any, indices: Sequence[Any] | None = None) -> Blocks:
    """A section for each charge of an index, in their order. A fermionic array's lazy phases become factors.

    symmray drops the charges that no block uses. `indices` stand in for the array's own, and may have more charges.
    """
    from symmray import AbelianArray, FermionicArray

    if not isinstance(array, AbelianArray | FermionicArray):
        raise TypeError(f"to_blocks takes symmray's AbelianArray or FermionicArray, not {type(array).__name__}.")
    indices = array.indices if indices is None else indices
    if len(indices) != array.ndim:
        raise ValueError(f"The array has {array.ndim} modes, but there are {len(indices)} indices.")
    places = [{charge: place for place, charge in enumerate(index.charges)} for index in indices]
    blocks, factors, phases = {}, {}, getattr(array, "phases", {})
    for sector, block in array.blocks.items():
        if not all(map(dict.__contains__, places, sector)):
            raise ValueError(f"The indices lack a charge of block {sector}.")
        key = tuple(map(dict.__getitem__, places, sector))
        blocks[key] = block
        if sector in phases:
            factors[key] = phases[sector]
    sections = [tuple(index.sizes) for index in indices]
    return Blocks.from_blocks(blocks, sections, factors=factors or None, like=None if blocks else np.empty(0))


def from_blocks(blocks: Blocks, cls: type, indices: Sequence[Any], **options: Any) -> Any:
    """An array of the class `cls`, with a `BlockIndex` for each mode. Options such as `charge` go to it."""
    if not isinstance(blocks, Blocks):
        raise TypeError(f"from_blocks takes Blocks, not {type(blocks).__name__}.")
    if len(indices) != blocks.ndim:
        raise ValueError(f"The blocks have {blocks.ndim} modes, but there are {len(indices)} indices.")
    for mode, (index, sections) in enumerate(zip(indices, blocks.sections, strict=True)):
        if tuple(index.sizes) != sections:
            raise ValueError(f"Index {mode} has the sections {tuple(index.sizes)}, but the blocks have {sections}.")
    charges = [list(index.charges) for index in indices]
    by_sector = {tuple(map(list.__getitem__, charges, key)): block for key, block in blocks.items()}
    array = cls(indices=indices, blocks=by_sector, **options)
    for sector in by_sector:
        if not array.is_valid_sector(sector):
            raise ValueError(f"The charges {sector} of a block do not add up to the total charge {array.charge}.")
    return array
