"""Arrays of any other library that speaks DLPack. Its array API namespace allocates the results.

The structures are those of dlpack.h, version 1.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from importlib import import_module
from operator import attrgetter
from typing import Any, NamedTuple

from einfold.core.dtypes import BY_NAME
from einfold.core.problem import MAX_ALIGNMENT, alignment_of

from .library import Array, Library, Operand, check_aligned
from .spec import Spec

LEGACY_STREAM = 1  # the default stream, to DLPack and to the CUDA driver
_HOSTS, _GPUS = (1, 3), (2, 13)  # plain and pinned; plain and managed
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}  # a type's name ends with its bits
_TYPES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
_READ_ONLY, _IS_COPY = 1, 2
_UNVERSIONED, _VERSIONED = b"dltensor", b"dltensor_versioned"
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


class Borrowed(NamedTuple):
    """The capsule is never marked as used, so the memory is lent for as long as it lives, and it calls the deleter."""

    array: Array
    capsule: Any
    tensor: _Tensor
    is_writeable: bool  # whether a write to the tensor reaches the array

    @property
    def address(self) -> int:
        return int((self.tensor.data or 0) + self.tensor.byte_offset)

    @property
    def device(self) -> str:
        return "cpu" if self.tensor.device_type in _HOSTS else f"cuda:{self.tensor.device_id}"

    @property
    def spec(self) -> Spec:
        tensor = self.tensor
        dtype = BY_NAME.get(_TYPES.get(tensor.code) or _FAMILIES.get(tensor.code, "") + str(tensor.bits))
        if dtype is None or (tensor.bits, tensor.lanes) != (8 * dtype.size, 1):
            raise TypeError(f"DLPack's type {tensor.code}, of {tensor.lanes} x {tensor.bits} bits, is not supported.")
        shape = tensor.shape[: tensor.ndim] if tensor.ndim else ()
        strides = [_signed(stride, dtype.size) for stride in tensor.strides[: tensor.ndim]] if tensor.strides else None
        return Spec(shape, dtype, strides=strides, device=self.device)


def borrow(array: Array) -> Borrowed:
    """On a GPU, the array's library orders its pending work before the default stream's."""
    capsule = _export(array)
    if _is_named(capsule, _UNVERSIONED):
        return Borrowed(array, capsule, _Tensor.from_address(_pointer_of(capsule, _UNVERSIONED)), True)
    if not _is_named(capsule, _VERSIONED):
        raise TypeError(f"__dlpack__ must give a DLPack capsule that has not been used, not {capsule!r}.")
    versioned = _Versioned.from_address(_pointer_of(capsule, _VERSIONED))
    if versioned.major != 1:
        raise TypeError(f"DLPack version {versioned.major} is not supported.")
    return Borrowed(array, capsule, versioned.tensor, not versioned.flags & (_READ_ONLY | _IS_COPY))


def _export(array: Array) -> Any:
    device_type = int(array.__dlpack_device__()[0])
    if device_type not in _HOSTS + _GPUS:
        raise ValueError(f"Arrays must be on the CPU or on a CUDA device, not on DLPack's device type {device_type}.")
    stream = LEGACY_STREAM if device_type in _GPUS else None
    try:
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # the protocol's way of finding a library from before version 1
            return array.__dlpack__(stream=stream)
    except BufferError as error:
        raise TypeError(f"This {type(array).__name__} cannot lend its memory: {error}") from None


def _signed(stride: int, element_size: int) -> int:
    """CuPy has divided its byte strides as unsigned numbers, which makes 2^62 - 1 of a float32's -1."""
    return c_int64(stride * element_size).value // element_size


class DLPack(Library):
    has_strides = False
    has_streams = False  # DLPack can order a library's stream before ours, but not after
    address = attrgetter("address")

    def __init__(self, kind: type) -> None:
        self.name = f"{kind.__module__}.{kind.__name__}"
        self._makers: dict[str, tuple[Any, Any]] = {}  # for each device that was seen: a namespace, and its name there

    def signature(self, arrays: tuple[Array, ...]) -> tuple[object, ...]:
        return self, *map(self.describe, arrays)

    def is_on_host(self, array: Array) -> bool:
        return int(array.__dlpack_device__()[0]) in _HOSTS

    def adopt(self, array: Array) -> Array:
        borrowed = borrow(array)
        spec = borrowed.spec
        if spec.size and not borrowed.tensor.data:
            raise TypeError(f"This {type(array).__name__} has no memory of its own to read.")
        if borrowed.device != "cpu":
            check_aligned(spec.dtype, spec.dtype.size, borrowed.address)
        self._makers[borrowed.device] = _maker(borrowed)
        return borrowed

    def hand_back(self, result: Array, out: Array) -> Array:
        return result.array if out is None else out

    def describe(self, array: Array) -> Operand:
        if type(array) is not Borrowed:
            raise TypeError("Only a borrowed array can be described.")
        return Operand(array.spec, alignment_of(array.address))

    def check_writeable(self, name: str, array: Array) -> None:
        if not borrow(array).is_writeable:
            raise ValueError(f"{name} is read-only.")

    def allocator(self, spec: Spec, name: str) -> Callable[[], Array]:
        namespace, device = self._makers[spec.device]

        def allocate() -> Array:
            if (dtype := getattr(namespace, spec.dtype.name, None)) is None:
                raise TypeError(f"The {name} is {spec.dtype}, which {namespace.__name__} does not have.")
            made = borrow(namespace.empty(spec.shape, dtype=dtype, device=device))
            if not _can_hold(made, spec):
                raise TypeError(
                    f"{namespace.__name__}.empty did not make a writeable {spec.dtype} array on {spec.device}, "
                    f"in C order and aligned to {MAX_ALIGNMENT} bytes."
                )
            return made

        return allocate

    def permute(self, array: Array, axes: Sequence[int]) -> Array:
        namespace, _ = _maker(borrowed := borrow(array))
        if hasattr(namespace, "permute_dims"):
            return namespace.permute_dims(namespace.from_dlpack(array), tuple(axes))
        if min(borrowed.spec.strides, default=0) < 0:  # some versions of torch abort the process
            raise ValueError("The view would be a torch tensor, which cannot have a negative stride.")
        return namespace.from_dlpack(array).permute(axes)

    def stream_reader(self, device: str) -> Callable[[], int]:
        return lambda: LEGACY_STREAM


def _can_hold(made: Borrowed, spec: Spec) -> bool:
    found = made.spec
    is_alike = (found.shape, found.dtype, found.device) == (spec.shape, spec.dtype, spec.device)
    is_aligned = not spec.size or made.address % MAX_ALIGNMENT == 0
    return made.is_writeable and is_alike and is_aligned and found.has_strides(spec.strides)


def _maker(borrowed: Borrowed) -> tuple[Any, Any]:
    """An array with no namespace cannot make another. Its results are NumPy's, or on a GPU torch's."""
    if hasattr(borrowed.array, "__array_namespace__"):
        return borrowed.array.__array_namespace__(), borrowed.array.device
    try:
        return import_module("numpy" if borrowed.device == "cpu" else "torch"), borrowed.device
    except ImportError:
        raise TypeError(f"{type(borrowed.array).__name__} has no __array_namespace__ to allocate a result.") from None
