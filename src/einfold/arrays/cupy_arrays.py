"""CuPy arrays, with CuPy's current stream and allocator."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from einfold.core.dtypes import DType
from einfold.core.interop import dtype_of, numpy_dtype
from einfold.core.problem import MAX_ALIGNMENT, alignment_of

from .library import ALIGNMENTS, Array, Library, Operand, check_aligned, is_raw_handle, out_of_memory, require_version
from .spec import Spec, device_index

require_version("CuPy", cupy.__version__)

_TF32 = 7  # COMPUTE_TYPE_TF32


class CuPy(Library):
    name = "CuPy"
    takes_numbers = holds_blocks = True
    address = attrgetter("data.ptr")
    traits = (*Library.traits, attrgetter("data.device_id"))

    def signature(self, arrays: tuple[Array, ...]) -> tuple[object, ...]:
        signature: list[object] = []
        for array in arrays:
            memory = array.data
            alignment = ALIGNMENTS[memory.ptr % MAX_ALIGNMENT]
            signature += type(array), array.shape, array.strides, array.dtype, memory.device_id, alignment
        return tuple(signature)

    def convert(self, array: Array) -> Array:
        return array if isinstance(array, cupy.ndarray) else cupy.asarray(array)

    def adopt(self, array: Array) -> Array:
        size = dtype_of(array.dtype).size
        steps = [stride for extent, stride in zip(array.shape, array.strides, strict=True) if extent > 1]
        if not array.dtype.isnative:
            raise ValueError(f"A GPU reads {array.dtype} only in its own byte order.")
        check_aligned(array.dtype, size, array.data.ptr, *steps)
        return array

    def describe(self, array: Array) -> Operand:
        strides = [stride // array.itemsize for stride in array.strides]
        spec = Spec(array.shape, array.dtype, strides=strides, device=f"cuda:{array.data.device_id}")
        return Operand(spec, alignment_of(array.data.ptr))

    def check_writeable(self, name: str, array: Array) -> None:
        if not isinstance(array, cupy.ndarray):
            raise TypeError(f"{name} must be an array, not {type(array).__name__}.")

    def allocator(self, spec: Spec, name: str) -> Callable[[], Array]:
        shape, dtype, nbytes, strides = spec.shape, numpy_dtype(spec.dtype), spec.nbytes, spec.byte_strides
        device = cupy.cuda.Device(device_index(spec.device))

        def allocate() -> Array:
            if cupy.cuda.runtime.getDevice() != device.id:
                with cupy.cuda.Device(device.id):  # one Device is not to be entered by two threads
                    return allocate()
            try:
                return cupy.ndarray(shape, dtype, cupy.cuda.alloc(nbytes), strides if nbytes else None)
            except MemoryError as error:
                raise out_of_memory(spec, name, device.mem_info[0], error) from None

        return allocate

    def allows_tf32(self) -> bool:
        return bool(cupy._core.get_compute_type(np.float32) == _TF32)  # as CUPY_TF32=1 sets it

    def stream_reader(self, device: str) -> Callable[[], int]:
        index = device_index(device)
        return lambda: cupy.cuda.get_current_stream(index).ptr

    def on_stream(self, stream: Any, device: str) -> AbstractContextManager[Any]:
        index = device_index(device)
        if is_raw_handle(stream):
            stream = _stream_of(stream)
        if not isinstance(stream, cupy.cuda.Stream | cupy.cuda.ExternalStream):
            raise TypeError(f"stream must be a cupy.cuda.Stream or a raw handle, not {stream!r}.")
        if stream.device_id not in (index, -1):
            raise ValueError(f"The stream is on cuda:{stream.device_id}, but the operands are on {device}.")
        return _on(index, stream)

    def cast(self, array: Array, dtype: DType) -> Array:
        with array.device:
            return super().cast(array, dtype)

    def to_numpy(self, array: Array) -> Array:
        return array.get()


def _stream_of(handle: int) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14 adds it, and deprecates ExternalStream
        return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    return cupy.cuda.ExternalStream(handle)


@contextmanager
def _on(index: int, stream: Any) -> Iterator[None]:
    with cupy.cuda.Device(index), stream:
        yield


CUPY = CuPy()
