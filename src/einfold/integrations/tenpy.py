"""Converts TeNPy's `np_conserved.Array` to `Blocks` and back. Both ways share the blocks' memory where they can."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from einfold.blocks import Blocks


def to_blocks(array: Any) -> Blocks:
    """A section for each of a leg's charge blocks, in their order. The legs need not be sorted or bunched."""
    from tenpy.linalg.np_conserved import Array

    if not isinstance(array, Array):
        raise TypeError(f"to_blocks takes one of TeNPy's np_conserved.Array, not {type(array).__name__}.")
    blocks = dict(zip(map(tuple, array._qdata.tolist()), array._data, strict=True))
    return Blocks.from_blocks(blocks, list(map(_sections_of, array.legs)), like=np.empty(0, array.dtype))


def from_blocks(
    blocks: Blocks, legs: Sequence[Any], qtotal: Any = None, labels: Sequence[str | None] | None = None
) -> Any:
    """`legs` has a `LegCharge` for each mode. `qtotal` is by default the blocks' charge, or 0 if there are none."""
    from tenpy.linalg.np_conserved import Array

    if not isinstance(blocks, Blocks):
        raise TypeError(f"from_blocks takes Blocks, not {type(blocks).__name__}.")
    data = list(blocks.values())
    if not isinstance(blocks.dtype, np.dtype) or blocks.device != "cpu":
        raise TypeError("TeNPy's blocks are NumPy arrays, and these are not.")
    if len(legs) != blocks.ndim:
        raise ValueError(f"The blocks have {blocks.ndim} modes, but there are {len(legs)} legs.")
    for mode, (leg, sections) in enumerate(zip(legs, blocks.sections, strict=True)):
        if _sections_of(leg) != sections:
            raise ValueError(f"Leg {mode} has the sections {_sections_of(leg)}, but the blocks have {sections}.")

    array, keys = Array(legs, blocks.dtype, qtotal, labels), np.array(list(blocks.keys()), np.intp)
    if not data:
        return array
    charges = array.chinfo.make_valid(
        sum(leg.qconj * leg.charges[index] for leg, index in zip(legs, keys.T, strict=True))
    )
    if qtotal is None:
        array.qtotal = charges[0].copy()
    if len(wrong := np.flatnonzero((charges != array.qtotal).any(axis=1))):
        key, charge = tuple(keys[wrong[0]].tolist()), charges[wrong[0]].tolist()
        raise ValueError(f"Block {key} has the charge {charge}, but the total charge is {array.qtotal.tolist()}.")
    # TeNPy sorts by the last leg first, and hands BLAS the address of a block whose strides it has not read.
    order = np.lexsort(keys.T)
    array._qdata, array._data = keys[order], [np.require(data[block], requirements=["C", "A", "W"]) for block in order]
    return array


def _sections_of(leg: Any) -> tuple[int, ...]:
    return tuple(leg.get_block_sizes().tolist())
