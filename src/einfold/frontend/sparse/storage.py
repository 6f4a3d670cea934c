"""The arrays that hold a tensor's blocks: one flat buffer, one dense array, or an array for each block."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, Self
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from einfold.arrays import BY_TYPE, NUMPY, Array, Library, Operand, Spec
from einfold.arrays.spec import dense_strides, exact_spec
from einfold.core.array_types import Ints
from einfold.core.dtypes import DType
from einfold.core.sparse.index_arrays import starts_of
from einfold.core.sparse.problem import SPARSE_TYPES
from einfold.core.sparse.structure import BlockLayout, Sections, Structure
from einfold.frontend.call import converted
from einfold.frontend.contraction import MAX_TERMS
from einfold.frontend.fallbacks import refuse_overrides
from einfold.frontend.overlap import overlaps_itself

from .caches import BY_LAYOUT, bytes_of
from .keys import read_structure, shape_of

_SHAPE = attrgetter("shape")
_Shapes = tuple[tuple[int, ...], ...]


class Vector:
    """A number for each block. Equal vectors are one object, so that a cache finds one without reading it."""

    values: NDArray[Any]
    _made: ClassVar["WeakValueDictionary[object, Vector]"] = WeakValueDictionary()

    def __new__(cls, values: NDArray[Any]) -> "Vector":
        data, vector = values.tobytes(), super().__new__(cls)
        vector.values = np.frombuffer(data, values.dtype)
        return cls._made.setdefault((values.dtype, data), vector)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vector, (self.values,)


class Form(NamedTuple):
    """All of a storage but its addresses. `conjugate` and `negative` are torch's lazy bits."""

    library: Library
    device: str
    dtype: DType
    layout: BlockLayout
    conjugate: bool = False
    negative: bool = False


class Storage(ABC):
    """The offsets are in bytes from `address`, which is that of the array `first`."""

    __slots__ = "address", "arrays", "first", "form", "is_unchanged", "offsets", "requires_grad"

    def __init__(self, form: Form, offsets: Vector, arrays: Sequence[Array], first: Array) -> None:
        self.form, self.offsets, self.arrays, self.first = form, offsets, arrays, first
        self.address = form.library.address(first)
        self.is_unchanged: Callable[[], bool] | None = None  # None while only einfold has the arrays
        self.requires_grad = False  # whether any array does, once they are shared

    def shared(self) -> Self:
        """To be called on a storage whose arrays the caller has, and so may change."""
        if self.is_unchanged is None:
            self.requires_grad = self.form.library.any_requires_grad(self.arrays)
            self.is_unchanged = self.form.library.watcher(self.arrays)
        return self

    def refresh(self) -> None:
        """Reads the arrays again if the caller has changed more than their elements."""
        if self.is_unchanged is None or self.is_unchanged():
            return
        try:
            fresh = self.wrap(self.form.layout.structure, *self.arrays)
            if fresh.form.dtype.kind != self.form.dtype.kind:  # the views of a real one do not record conjugation
                raise TypeError(f"It is {fresh.form.dtype}, and was {self.form.dtype}. Wrap it again.")
        except (TypeError, ValueError) as error:
            raise type(error)(f"An array has changed since it was wrapped as Blocks. {error}") from None
        self.form, self.offsets, self.first, self.address = fresh.form, fresh.offsets, fresh.first, fresh.address
        self.requires_grad, self.is_unchanged = fresh.requires_grad, fresh.is_unchanged

    @classmethod
    @abstractmethod
    def wrap(cls, structure: Structure, *arrays: Array) -> "Storage":
        """Checks the arrays, and copies nothing."""

    @abstractmethod
    def block(self, place: int) -> Array: ...

    def blocks(self) -> Sequence[Array]:
        return [*map(self.block, range(len(self.offsets.values)))]

    def check_writeable(self) -> None:
        self.form.library.check_writeable("out", self.first)

    def mark_written(self) -> None:
        for array in self.arrays if self.form.library.records_writes else ():
            self.form.library.mark_written(array)

    @classmethod
    def blank(cls, form: Form) -> "Blank":
        """For one new array that has a place for every element of such a storage's arrays."""
        return Blank.of(Packed, form.library, form.device, form.dtype, form.layout.structure)

    @classmethod
    def shaped_alike(cls, filled: "Storage") -> Sequence[Array]:
        """What such a blank became, as arrays with the shapes of such a storage's."""
        return filled.arrays


class Packed(Storage):
    """The blocks are consecutive parts of one flat buffer, in C order and in the keys' order."""

    __slots__ = ()

    @classmethod
    def wrap(cls, structure: Structure, *arrays: Array) -> "Storage":
        library, flat, (spec, _, conjugate, negative) = read_array("The buffer", *arrays)
        if spec.shape != (size := int(structure.starts[-1]),):
            raise ValueError(f"The buffer must have shape ({size},), not {spec.shape}.")
        if not spec.has_strides((1,)):
            raise ValueError(f"The buffer must be contiguous, but has a stride of {spec.strides[0]}.")
        blank = Blank.of(Packed, library, spec.device, spec.dtype, structure)
        form = Form(library, spec.device, spec.dtype, blank.form.layout, conjugate, negative)
        return cls(form, blank.offsets, (flat,), flat).shared()

    def block(self, place: int) -> Array:
        self.shared().refresh()
        structure = self.form.layout.structure
        start, end = structure.starts[place : place + 2].tolist()
        return self.first[start:end].reshape(structure.extents[place].tolist())

    def blocks(self) -> Sequence[Array]:
        self.shared().refresh()
        structure = self.form.layout.structure
        parts = self.form.library.split(self.first, structure.sizes.tolist())
        return [part.reshape(shape) for part, shape in zip(parts, structure.extents.tolist(), strict=True)]


class Windows(Storage):
    """The blocks are at their own places in one dense array."""

    __slots__ = ()

    @classmethod
    def wrap(cls, structure: Structure, *arrays: Array) -> "Storage":
        library, array, operand = read_array("The array", *arrays)
        check_shape(operand.spec, structure.sections)
        return cls(*windows_in(library, operand, structure), (array,), array).shared()

    def block(self, place: int) -> Array:
        self.shared().refresh()
        structure = self.form.layout.structure
        corner, extents = _corners(structure)[place].tolist(), structure.extents[place].tolist()
        return self.first[(*[slice(start, start + extent) for start, extent in zip(corner, extents, strict=True)], ...)]

    def check_writeable(self) -> None:
        super().check_writeable()
        if overlaps_itself(spec := self.form.library.describe(self.first).spec):
            raise ValueError(f"out overlaps itself: it has shape {spec.shape} and strides {spec.strides}.")

    @classmethod
    def blank(cls, form: Form) -> "Blank":
        return Blank.of(Windows, form.library, form.device, form.dtype, form.layout.structure)


class Listed(Storage):
    """Each block is an array of its own, at any address and with any strides."""

    __slots__ = ()

    @classmethod
    def wrap(cls, structure: Structure, *arrays: Array) -> "Storage":
        return cls.of(dict(zip(map(tuple, structure.keys.tolist()), arrays, strict=True)), structure.sections)

    @classmethod
    def of(cls, blocks: Mapping[Any, Array], sections: Sections) -> "Storage":
        """There is a block or more."""
        keys = tuple(blocks)
        library, arrays, (spec, _, conjugate, negative) = _read_blocks(keys, [*blocks.values()])
        shapes, strides = tuple(map(_SHAPE, arrays)), tuple(map(library.strides_of, arrays))
        unit = spec.dtype.size if library.strides_count_bytes else 1
        layout, order = _layout_of(sections, keys, shapes, strides, unit)
        arrays, sizes = [*map(arrays.__getitem__, order)], layout.structure.sizes
        addresses, first = library.addresses(arrays), int((sizes > 0).argmax())
        if (faulty := (sizes > 0) & ((addresses == 0) | (addresses % _alignment(spec) != 0))).any():
            place = int(faulty.argmax())
            read_array(f"Block {keys[order[place]]}", arrays[place])  # which names the fault
        offsets = Vector(np.where(sizes, addresses - addresses[first], 0))
        form = Form(library, spec.device, spec.dtype, layout, conjugate, negative)
        return cls(form, offsets, arrays, arrays[first]).shared()

    def block(self, place: int) -> Array:
        """Its time does not depend on the number of blocks, so it looks at no other."""
        if self.arrays[place].dtype != self.form.library.own_dtype(self.form.dtype):
            self.refresh()
        return self.arrays[place]

    def blocks(self) -> Sequence[Array]:
        self.refresh()
        return self.arrays

    def check_writeable(self) -> None:
        check = self.form.library.check_writeable
        for place, array in enumerate(self.arrays):
            try:
                check("out", array)
            except ValueError:
                check(f"Block {tuple(self.form.layout.structure.keys[place].tolist())} of out", array)

    @classmethod
    def shaped_alike(cls, filled: Storage) -> Sequence[Array]:
        return filled.blocks()


class Blank(NamedTuple):
    """A storage of one array that is still to be allocated."""

    kind: type[Storage]
    form: Form
    offsets: Vector
    size: int
    allocate: Callable[[], Array]

    @staticmethod
    @BY_LAYOUT.keeps(lambda blank, *_: bytes_of(blank.form.layout.structure))
    def of(kind: type[Storage], library: Library, device: str, dtype: DType, structure: Structure) -> "Blank":
        if kind is Windows:
            spec = contiguous_spec(shape_of(structure.sections), dtype, device)
            _check_size(spec.size, dtype)
            form, offsets = windows_in(library, Operand(spec), structure)
        else:
            _check_size(structure.extents.prod(axis=1, dtype=np.float64).sum(), dtype)
            spec = contiguous_spec((int(structure.starts[-1]),), dtype, device)
            form = Form(library, device, dtype, BlockLayout(structure))
            offsets = Vector(structure.starts[:-1] * dtype.size)
        return Blank(kind, form, offsets, spec.size, library.allocator(spec, "result"))

    def holding(self, array: Array) -> Storage:
        """The array is like one from `allocate`."""
        return self.kind(self.form, self.offsets, (array,), array)


def contiguous_spec(shape: tuple[int, ...], dtype: DType, device: str) -> Spec:
    return exact_spec(shape, dtype, dense_strides(shape), device)


@BY_LAYOUT.keeps(lambda _, library, operand, structure: bytes_of(structure))
def windows_in(library: Library, operand: Operand, structure: Structure) -> tuple[Form, Vector]:
    spec, _, conjugate, negative = operand
    strides = np.array(spec.strides, np.int64)
    layout = BlockLayout(structure, np.broadcast_to(strides, structure.keys.shape))
    offsets = np.where(structure.sizes, _corners(structure) @ strides * spec.dtype.size, 0)
    return Form(library, spec.device, spec.dtype, layout, conjugate, negative), Vector(offsets)


@BY_LAYOUT.keeps(lambda _, structure: bytes_of(structure))
def _corners(structure: Structure) -> Ints:
    """The indices of each block's first element in the dense tensor."""
    corners = np.empty_like(structure.keys)
    for mode, along in enumerate(structure.sections):
        corners[:, mode] = starts_of(np.array(along, np.int64))[structure.keys[:, mode]]
    return corners


def check_shape(spec: Spec, sections: Sections) -> None:
    if spec.shape != shape_of(sections):
        raise ValueError(f"The array has shape {spec.shape}, but the sections add up to {shape_of(sections)}.")


def check_type(name: str, dtype: DType) -> None:
    if dtype not in SPARSE_TYPES:
        raise TypeError(f"{name} is {dtype}, but block-sparse tensors are {', '.join(map(str, SPARSE_TYPES))}.")


def _check_size(elements: float, dtype: DType) -> None:
    if elements > MAX_TERMS:
        raise MemoryError(f"The result would take {int(elements) * dtype.size} bytes.")


def library_and_array(name: str, array: Array) -> tuple[Library, Array]:
    """The array is then a plain one of that library."""
    if type(array) is np.ndarray:
        return NUMPY, array
    refuse_overrides({name: array})
    library = BY_TYPE.get(type(array)) or converted({name: array})[0]
    if not library.holds_blocks:
        raise TypeError(f"{name} is from {library.name}, but block-sparse tensors take NumPy, torch or CuPy arrays.")
    return library, library.convert(array)


def read_array(name: str, array: Array) -> tuple[Library, Array, Operand]:
    """Raises unless an engine can read it where it is."""
    library, array = library_and_array(name, array)
    try:
        adopted = library.adopt(array)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} cannot be read. {error}") from None
    operand = library.describe(adopted)
    check_type(name, operand.spec.dtype)
    if adopted is not array or not is_aligned(operand):
        raise ValueError(f"{name} is byte-swapped or misaligned, so it cannot be read where it is. Pass a copy.")
    return library, array, operand


def is_aligned(operand: Operand) -> bool:
    return operand.alignment >= _alignment(operand.spec) or not operand.spec.size


def _alignment(spec: Spec) -> int:
    return spec.dtype.part_size if spec.device == "cpu" else spec.dtype.size


def _read_blocks(keys: Sequence[Any], arrays: list[Array]) -> tuple[Library, list[Array], Operand]:
    """The first block's description, which holds for all but for their shapes, strides and alignment."""
    library, first, operand = read_array(f"Block {keys[0]}", arrays[0])
    if first is arrays[0] and all(len(set(map(trait, arrays))) == 1 for trait in library.traits):
        return library, arrays, operand

    def traits(library: Library, operand: Operand) -> dict[str, object]:
        lazy = ["conjugated"] * operand.conjugate + ["negated"] * operand.negative
        return {
            "libraries": f"from {library.name}",
            "devices": f"on {operand.spec.device}",
            "dtypes": operand.spec.dtype,
            "lazy bits": f"lazily {' and '.join(lazy)}" if lazy else "resolved",
        }

    read, expected = [], traits(library, operand)
    for key, array in zip(keys, arrays, strict=True):
        its_library, array, its_operand = read_array(f"Block {key}", array)
        for name, found in traits(its_library, its_operand).items():
            if found != expected[name]:
                kind = TypeError if name in ("libraries", "dtypes") else ValueError
                raise kind(f"The {name} differ: block {keys[0]} is {expected[name]} but block {key} is {found}.")
        read.append(array)
    return library, read, operand


@BY_LAYOUT.keeps(lambda found, sections, keys, *_: 2 * bytes_of(found[0].structure) + 200 * len(keys))
def _layout_of(
    sections: Sections, keys: tuple[Any, ...], shapes: _Shapes, strides: _Shapes, unit: int
) -> tuple[BlockLayout, list[int]]:
    """And for each of its blocks, the place of its key among those given. The strides count `unit` to an element."""
    structure, order = read_structure(keys, sections)

    def table(rows: _Shapes) -> Ints:
        return np.fromiter(chain.from_iterable(rows), np.int64).reshape(structure.keys.shape)[order]

    if set(map(len, shapes)) != {len(sections)} or (table(shapes) != structure.extents).any():
        for place, extents in zip(order, map(tuple, structure.extents.tolist()), strict=True):
            if (shape := tuple(shapes[place])) != extents:
                raise ValueError(f"Block {keys[place]} has shape {shape}, but its sections give {extents}.")
    steps, remainders = np.divmod(table(strides), unit)
    if (misaligned := ((remainders != 0) & (structure.extents > 1)).any(axis=1) & (structure.sizes > 0)).any():
        place = order[misaligned.argmax()]
        raise ValueError(f"Block {keys[place]} is misaligned: it has strides of {strides[place]} bytes. Pass a copy.")
    return BlockLayout(structure, steps), order.tolist()
