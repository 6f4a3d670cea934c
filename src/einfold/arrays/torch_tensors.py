"""torch tensors, on the CPU and on CUDA devices."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from einfold.core.dtypes import DType
from einfold.core.huge_pages import ask_for_huge_pages, wants_huge_pages
from einfold.core.interop import dtype_of
from einfold.core.problem import MAX_ALIGNMENT, Activation, alignment_of

from .library import ALIGNMENTS, Array, Library, Operand, check_aligned, is_raw_handle, out_of_memory
from .spec import Spec, exact_spec
from .torch_private import (
    DUAL_LEVEL,
    FORWARD_AD,
    FakeTensor,
    FunctionalTensor,
    TensorGuards,
    are_transforms_active,
    current_gpu,
    current_raw_stream,
    dispatch_mode_count,
    empty_on_cpu,
    empty_on_current_gpu,
    fp32_precision,
    has_storage,
    is_any_autocast_enabled,
    is_batched,
    is_functionalizing,
    is_tracing,
    is_zero_tensor,
    unwrapped,
)

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": torch.nn.functional.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_PLAIN_FUNCTION = vars(torch.Tensor)["__torch_function__"].__func__  # it only gives results the subclass's type
_NO_FUNCTION = torch.nn.Parameter.__torch_function__
_STAND_INS = FakeTensor, FunctionalTensor  # what a compiler passes in place of plain tensors
PLAIN_TYPES = Tensor, torch.nn.Parameter
AUTOCAST_FROM = torch.float32, torch.float16, torch.bfloat16
_CPU = torch.device("cpu")
_COMPLEX = {torch.complex64, torch.complex128}
_REQUIRES_GRAD = attrgetter("requires_grad")
_DEFAULT_STREAM_HANDLES = (0, 1)  # the null stream and CU_STREAM_LEGACY


class Torch(Library):
    name = "torch"
    torch_rules = has_threads = holds_blocks = records_writes = True
    address, thread_setting = staticmethod(torch.Tensor.data_ptr), staticmethod(torch.get_num_threads)
    traits = (*Library.traits, attrgetter("device", "layout", "is_nested"), Tensor.is_conj, Tensor.is_neg, has_storage)
    strides_of, strides_count_bytes = staticmethod(Tensor.stride), False

    def signature(self, arrays: tuple[Array, ...]) -> tuple[object, ...]:
        if dispatch_mode_count() or is_tracing():
            raise LookupError("While torch watches, the tensors may have no addresses or extents to ask for.")
        signature: list[object] = [
            is_any_autocast_enabled() and (autocast_dtype("cpu"), autocast_dtype("cuda")),
            are_transforms_active(),
            FORWARD_AD[DUAL_LEVEL],
        ]
        for array in arrays:
            kind: type = type(array)
            if kind is not Tensor and overrides(kind):
                raise LookupError("Its __torch_function__ would see every question below.")
            address, dtype = array.data_ptr(), array.dtype
            signature += (
                address and ALIGNMENTS[address % MAX_ALIGNMENT],  # only this shows a storage that was freed
                kind,
                array.shape,
                array.stride(),
                dtype,
                array.device,
                dtype in _COMPLEX and array.is_conj(),
                array.is_neg(),
                array.requires_grad and torch.is_grad_enabled(),
            )
        return tuple(signature)

    def are_plain(self, arrays: Collection[Array]) -> bool:
        for array in arrays:
            if type(array) not in PLAIN_TYPES or not (array.is_cuda or array.is_cpu):
                return False
            address = array.data_ptr()
            if not address or address % array.itemsize:
                return False
        return not (is_any_autocast_enabled() or needs_derivatives(arrays))

    def is_on_host(self, array: Array) -> bool:
        return array.is_cpu  # type: ignore[no-any-return]

    def host_vector(self, numbers: list[int]) -> Array:
        return torch.tensor(numbers, dtype=torch.int64, device="cpu")

    def convert(self, array: Array) -> Array:
        if array.layout != torch.strided or array.is_nested:
            raise TypeError("Sparse and nested tensors are not supported: pass a dense one.")
        if array.device.type not in ("cpu", "cuda", "meta"):
            raise ValueError(f"Tensors must be on the CPU or on a CUDA device, not on {array.device}.")
        if type(array).__torch_dispatch__ is not _PLAIN_DISPATCH and not isinstance(array, _STAND_INS):
            raise TypeError(f"This {type(array).__name__} has no memory of its own to read.")
        return array

    def is_overridden_by(self, kind: type) -> bool:
        return overrides(kind)

    def subclass_maker(self, arrays: Iterable[Array]) -> Callable[[Array], Array] | None:
        types: set[Any] = set(map(type, arrays)) - {Tensor}
        kinds = [kind for kind in types if _unbound(kind.__torch_function__) is _PLAIN_FUNCTION]
        if not kinds:
            return None
        for kind in kinds:
            if all(issubclass(kind, other) for other in kinds):
                return lambda result: result.as_subclass(kind)
        raise TypeError(f"The tensors are of unrelated subclasses: {', '.join(sorted(k.__name__ for k in kinds))}.")

    def is_traced(self, arrays: Iterable[Array]) -> bool:
        arrays = tuple(arrays)
        return is_any_autocast_enabled() or needs_derivatives(arrays) or not can_run_directly(arrays)

    def adopt(self, array: Array) -> Array:
        if not can_run_directly([array]) or (array.numel() and not array.data_ptr()):
            raise TypeError(f"This {type(array).__name__} has no memory of its own to read.")
        if array.is_cuda:  # its memory may be another library's
            check_aligned(array.dtype, array.element_size(), array.data_ptr())
        return array

    def describe(self, array: Array) -> Operand:
        spec = exact_spec(tuple(array.shape), dtype_of(array.dtype), array.stride(), _name_of(array.device))
        return Operand(spec, alignment_of(array.data_ptr()), array.is_conj(), array.is_neg())

    def check_writeable(self, name: str, array: Array) -> None:
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires grad, and a write to it cannot be differentiated.")

    def mark_written(self, array: Array) -> None:
        torch.autograd.graph.increment_version(array)

    def allocator(self, spec: Spec, name: str) -> Callable[[], Array]:
        allocate = _Allocator(spec, name).allocate
        return partial(_in_huge_pages, allocate) if spec.device == "cpu" and wants_huge_pages(spec.nbytes) else allocate

    def permute(self, array: Array, axes: Sequence[int]) -> Array:
        return array.permute(axes)

    def allows_tf32(self) -> bool:
        # This is torch.backends.cuda.matmul.fp32_precision at a fifth of the cost. Every way to allow TF32 shows in it,
        # whereas allow_tf32 raises once the old and the new ways have been mixed.
        if fp32_precision:
            return fp32_precision("cuda", "matmul") == "tf32"  # type: ignore[no-any-return]
        return bool(torch.backends.cuda.matmul.allow_tf32)

    def stream_reader(self, device: str) -> Callable[[], int]:
        return super().stream_reader(device) if device == "cpu" else _stream_reader(device)

    def on_stream(self, stream: Any, device: str) -> AbstractContextManager[Any]:
        if device == "cpu":
            return super().on_stream(stream, device)
        if is_raw_handle(stream):
            if stream in _DEFAULT_STREAM_HANDLES:
                stream = torch.cuda.default_stream(device)
            else:
                stream = torch.cuda.ExternalStream(stream, device)  # type: ignore[no-untyped-call]
        if not isinstance(stream, torch.cuda.Stream):
            raise TypeError(f"stream must be a torch.cuda.Stream or a raw handle, not {stream!r}.")
        if str(stream.device) != device:
            raise ValueError(f"The stream is on {stream.device}, but the operands are on {device}.")
        return torch.cuda.stream(stream)

    def watcher(self, arrays: Sequence[Array]) -> Callable[[], bool]:
        """torch announces no such change, so each tensor is asked."""
        guards = TensorGuards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        addresses = [*map(Tensor.data_ptr, arrays)]

        def is_unchanged() -> bool:
            if guards.check(*arrays) and [*map(Tensor.data_ptr, arrays)] == addresses:
                return True
            return are_transforms_active() or not can_run_directly(())  # these fail the guards, and calls refuse them

        return is_unchanged

    def any_requires_grad(self, arrays: Sequence[Array]) -> bool:
        return any(map(_REQUIRES_GRAD, arrays))

    def own_dtype(self, dtype: DType) -> Any:
        return getattr(torch, dtype.name)

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.to(self.own_dtype(dtype), memory_format=torch.contiguous_format)

    def split(self, flat: Array, sizes: list[int]) -> Sequence[Array]:
        return flat.split(sizes) if sizes else ()  # each slice's gradient would be as large as the whole

    def to_numpy(self, array: Array) -> Array:
        return array.numpy(force=True)


class _Allocator:
    """Every warm call keeps one. A closure would be several more objects for the garbage collector to visit."""

    __slots__ = "_device", "_dtype", "_is_only_gpu", "_name", "_shape", "_strides"

    def __init__(self, spec: Spec, name: str) -> None:
        self._shape, self._strides, self._dtype = spec.shape, spec.strides, getattr(torch, spec.dtype.name)
        self._name, (self._device, self._is_only_gpu) = name, _device_named(spec.device)

    def allocate(self) -> Array:
        device = self._device
        try:
            if device is _CPU:
                return empty_on_cpu(self._shape, self._strides, self._dtype)
            if self._is_only_gpu or device.index == current_gpu():
                return empty_on_current_gpu(self._shape, self._strides, self._dtype)
            return torch.empty_strided(self._shape, self._strides, dtype=self._dtype, device=device)
        except torch.cuda.OutOfMemoryError as error:
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            raise out_of_memory(self._spec, self._name, torch.cuda.mem_get_info(device)[0] + cached, error) from None
        except RuntimeError as error:
            if device is not _CPU:
                raise
            raise MemoryError(f"Unable to allocate {self._spec.nbytes} bytes for the {self._name}. {error}") from None

    @property
    def _spec(self) -> Spec:
        return Spec(self._shape, self._dtype, device=self._device)


def _in_huge_pages(allocate: Callable[[], Array]) -> Array:
    tensor = allocate()
    ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


@cache
def _name_of(device: torch.device) -> str:
    return Spec((), "bool", device=device).device  # which refuses the kinds that einfold lacks


@cache
def _device_named(name: str) -> tuple[torch.device, bool]:
    """The device, and whether it is the only GPU."""
    return (_CPU, False) if name == "cpu" else (torch.device(name), torch.cuda.device_count() == 1)


@cache
def _stream_reader(name: str) -> Callable[[], int]:
    """torch.cuda.current_stream() builds a Python object, which costs as much as a launch."""
    return partial(current_raw_stream, torch.device(name).index)


@lru_cache(maxsize=256)  # a program may make classes as it runs
def overrides(kind: Any, base: type[Tensor] = Tensor) -> bool:
    """Whether the type gives torch's functions a meaning that `base` lacks."""
    if not issubclass(kind, base):
        return True
    keeps_function = _unbound(kind.__torch_function__) in (_PLAIN_FUNCTION, _NO_FUNCTION)
    keeps_dispatch = _unbound(kind.__torch_dispatch__) is _unbound(base.__torch_dispatch__)
    return not ((keeps_function and keeps_dispatch) or issubclass(kind, _STAND_INS))


def _unbound(method: object) -> object:
    return getattr(method, "__func__", method)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    is_on = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def needs_derivatives(tensors: Iterable[Array]) -> bool:
    """Whether autograd, in either direction, or a transform such as vmap must see a call on these."""
    if are_transforms_active() or FORWARD_AD[DUAL_LEVEL] >= 0:
        return True
    return torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, tensors))


def records_derivatives(tensors: Iterable[Array]) -> bool:
    """The same, but vmap alone does not count."""
    return FORWARD_AD[DUAL_LEVEL] >= 0 or (torch.is_grad_enabled() and any(map(_requires_grad, tensors)))


def _requires_grad(tensor: Array) -> bool:
    return _requires_grad(unwrapped(tensor)) if is_batched(tensor) else bool(tensor.requires_grad)


def can_run_directly(tensors: Iterable[Array]) -> bool:
    """Whether the tensors have memory, and nothing records the operators that run."""
    return not (dispatch_mode_count() or is_tracing() or is_functionalizing()) and all(map(_has_memory, tensors))


def _has_memory(tensor: Array) -> bool:
    is_plain = type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH and has_storage(tensor)
    return is_plain and not (tensor.is_meta or is_zero_tensor(tensor))


TORCH = Torch()
