"""A storage seen permuted, along a diagonal, conjugated or scaled. None of these touches its data."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from einfold.arrays import Array
from einfold.core.array_types import Ints
from einfold.core.dtypes import DType, complex64
from einfold.core.problem import Equation
from einfold.core.sparse.index_arrays import codes
from einfold.core.sparse.structure import BlockLayout, Structure
from einfold.frontend.loading import viewer_for
from einfold.frontend.request import Number
from einfold.frontend.type_rules import promote

from .caches import BY_LAYOUT, bytes_of
from .keys import read_factors
from .storage import Blank, Form, Storage, Vector

# For each mode of a storage, the mode of the view that it lies along. Those of a diagonal share one. None keeps them.
Modes = tuple[int, ...] | None


class SparseTensor(NamedTuple):
    """A block is its data times its factor, then conjugated, then times `scale`."""

    storage: Storage
    modes: Modes = None
    factors: Vector | None = None  # for each block of the storage
    conjugate: bool = False
    scale: Number = 1

    @property
    def dtype(self) -> DType:
        dtype = self.storage.form.dtype
        if type(self.scale) is complex or (self.factors and self.factors.values.dtype.kind == "c"):
            return dtype if dtype.kind == "complex" else promote([dtype, complex64])
        return dtype

    @property
    def structure(self) -> Structure:
        return structure_of(self.storage.form, self.modes)

    @property
    def is_plain(self) -> bool:
        """Whether its elements are its storage's, though they may be in another order."""
        return not (self.factors or self.conjugate) and self.scale == 1 and type(self.scale) is not complex

    def conj(self) -> "SparseTensor":
        if self.dtype.kind != "complex":
            return self
        return SparseTensor(self.storage, self.modes, self.factors, not self.conjugate, self.scale.conjugate())

    def rearranged(self, modes: tuple[int, ...]) -> "SparseTensor":
        """`modes` are as for a storage, but of this view."""
        modes = modes if self.modes is None else tuple([modes[mode] for mode in self.modes])
        return SparseTensor(self.storage, None if modes == tuple(range(len(modes))) else modes, *self[2:])

    def scaled(self, by_key: Mapping[Any, Any]) -> "SparseTensor":
        given = read_factors(by_key, self.structure)
        factors = np.ones(len(self.storage.offsets.values), given.dtype)
        factors[self._places] = given.conj() if self.conjugate else given
        factors = factors * self.factors.values if self.factors else factors
        return self._replace(factors=None if (factors == 1).all() and factors.dtype.kind != "c" else Vector(factors))

    def block(self, place: int) -> Array:
        place = place if self.modes is None else int(self._places[place])
        return self._seen([self.storage.block(place)], [place])[0]

    def blocks(self) -> Sequence[Array]:
        blocks = self.storage.blocks()
        if self.modes is None and self.is_plain:
            return blocks
        places = np.arange(len(blocks))[self._places].tolist()
        return self._seen([*map(blocks.__getitem__, places)], places)

    @property
    def _places(self) -> Any:
        """Those of its blocks among the storage's."""
        return slice(None) if self.modes is None else _seen_as(self.storage.form.layout, self.modes)[1]

    def _seen(self, blocks: list[Array], places: list[int]) -> list[Array]:
        library, dtype = self.storage.form.library, self.dtype
        if self.modes is not None:
            labels = tuple(map(str, self.modes))
            view = viewer_for(Equation((labels,), tuple(sorted(set(labels), key=int)), {}, ()), library)
            blocks = [view((block,), 1, 0) for block in blocks]
        if dtype != self.storage.form.dtype:
            blocks = [library.cast(block, dtype) for block in blocks]
        factors = self.factors.values[places].tolist() if self.factors else [1] * len(places)
        if self.conjugate:
            blocks, factors = [block.conj() for block in blocks], [factor.conjugate() for factor in factors]
        factors = [factor * self.scale for factor in factors]
        return [block if factor == 1 else block * factor for block, factor in zip(blocks, factors, strict=True)]


class Target(NamedTuple):
    """Where a step writes."""

    storage: Storage | Blank
    modes: Modes = None


def structure_of(form: Form, modes: Modes) -> Structure:
    return (form.layout if modes is None else _seen_as(form.layout, modes)[0]).structure


def _seen_as(layout: BlockLayout, modes: tuple[int, ...]) -> tuple[BlockLayout, Ints | slice]:
    return rearranged(layout, modes, tuple(range(max(modes) + 1)))


def rearranged(
    layout: BlockLayout, labels: tuple[Hashable, ...], wanted: tuple[Hashable, ...]
) -> tuple[BlockLayout, Ints | slice]:
    """The layout with one mode for each of the `wanted` labels, and the places of its blocks among the given one's."""
    return (layout, slice(None)) if labels == wanted else _rearranged(layout, labels, wanted)


@BY_LAYOUT.keeps(lambda _, layout, *labels: 2 * bytes_of(layout.structure))
def _rearranged(
    layout: BlockLayout, labels: tuple[Hashable, ...], wanted: tuple[Hashable, ...]
) -> tuple[BlockLayout, Ints]:
    keys, sources = layout.structure.keys, [*map(labels.index, wanted)]
    places = np.flatnonzero((keys == keys[:, [*map(labels.index, labels)]]).all(axis=1))
    places = places[np.argsort(codes(keys[places][:, sources]))]
    structure = Structure(tuple(layout.structure.sections[mode] for mode in sources), keys[places][:, sources])
    lies_along = np.array([[label == other for other in wanted] for label in labels], np.int64)
    return BlockLayout(structure, layout.strides[places] @ lies_along), places
