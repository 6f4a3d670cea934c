"""What is known of a block-sparse tensor without its data.

Equal structures are one object, and so are equal layouts. A warm call therefore finds its tables by identity, in a
time that does not depend on the number of blocks.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from einfold.core.array_types import Ints
from einfold.core.forks import cached_property

from .index_arrays import starts_of

MAX_BLOCKS = 2**25  # of a tensor
Sections = tuple[tuple[int, ...], ...]


class Structure:
    """The sections' extents along each mode, and the keys of the blocks that exist, one to a row."""

    sections: Sections
    keys: Ints
    _made: ClassVar["WeakValueDictionary[object, Structure]"] = WeakValueDictionary()

    def __new__(cls, sections: Sections, keys: Ints) -> "Structure":
        """The keys are distinct, in range and in lexicographic order."""
        data, structure = keys.astype(np.int64, copy=False).tobytes(), super().__new__(cls)
        structure.sections, structure.keys = sections, _table(data, keys.shape)
        return cls._made.setdefault((sections, len(keys), data), structure)

    def __reduce__(self) -> tuple[Any, ...]:
        return Structure, (self.sections, self.keys)

    @cached_property
    def extents(self) -> Ints:
        return extents_of(self.sections, self.keys)

    @cached_property
    def sizes(self) -> Ints:
        sizes: Ints = self.extents.prod(axis=1)
        return sizes

    @cached_property
    def starts(self) -> Ints:
        """Of the blocks in one buffer with no gaps, in elements. The last is the buffer's size."""
        return starts_of(self.sizes)

    @cached_property
    def c_strides(self) -> Ints:
        strides = np.ones_like(self.extents)
        strides[:, :-1] = np.cumprod(np.maximum(self.extents[:, :0:-1], 1), axis=1)[:, ::-1]
        return strides


class BlockLayout:
    """A structure, and the strides of each of its blocks, in elements."""

    structure: Structure
    strides: Ints
    _made: ClassVar["WeakValueDictionary[object, BlockLayout]"] = WeakValueDictionary()

    def __new__(cls, structure: Structure, strides: Ints | None = None) -> "BlockLayout":
        """Blocks are in C order by default. Strides that reach no element are set to 0, so that they do not count."""
        strides = structure.c_strides if strides is None else strides
        matters = (structure.extents > 1) & (structure.sizes > 0)[:, None]
        data, layout = np.where(matters, strides, 0).astype(np.int64, copy=False).tobytes(), super().__new__(cls)
        layout.structure, layout.strides = structure, _table(data, structure.keys.shape)
        return cls._made.setdefault((structure, data), layout)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockLayout, (self.structure, self.strides)


class Placement(NamedTuple):
    """What may differ between two tensors of one layout, besides their addresses. Blocks are in the keys' order."""

    offsets: Ints  # of each block's first element, in bytes from the tensor's address; they may be negative
    factors: NDArray[Any] | None = None  # each block stands for its data times this, after any conjugation of the data


def extents_of(sections: Sequence[Sequence[int]], keys: Ints) -> Ints:
    extents = np.empty(keys.shape, np.int64)
    for mode, along in enumerate(sections):
        extents[:, mode] = np.array(along, np.int64)[keys[:, mode]]
    return extents


def _table(data: bytes, shape: tuple[int, ...]) -> Ints:
    """It is read-only, and shares its memory with the key that it is kept under."""
    return np.frombuffer(data, np.int64).reshape(shape)
