"""One adapter for each array library: describe, allocate, current stream. Knows nothing of contractions.

This file finds the adapter that serves an array. A library is imported only if the caller has imported it.
"""

import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from numbers import Number
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from einfold.core.forks import delays_fork

from .library import Array, Library, Operand
from .numpy_arrays import NUMPY
from .spec import Spec

if TYPE_CHECKING:
    from .torch_tensors import Torch

__all__ = ["NUMPY", "Array", "Library", "Operand", "Spec"]

BY_TYPE: dict[type, Library] = {}
_PLAIN = (np.ndarray, np.generic, Number, list, tuple, range, deque, memoryview, bytearray)


def library_of(array: Array) -> Library:
    kind = type(array)
    if kind not in BY_TYPE:
        BY_TYPE[kind] = _find(array)
    return BY_TYPE[kind]


def library_for_specs(device: str) -> tuple[Library, bool]:
    """The library whose settings a plan made only of Specs follows, and whether torch's rules hold for it."""
    if device == "cpu":
        return NUMPY, False
    return _torch() if sys.modules.get("torch") else NUMPY, True


def overridden_library(array: Array, *, as_ufunc: bool = False) -> ModuleType | None:
    """NumPy or torch, if the array's type gives that library's functions a meaning of its own."""
    if array is None:
        return None
    kind = type(array)
    if hasattr(kind, "__torch_function__") and (torch := sys.modules.get("torch")):
        return torch if kind is not torch.Tensor and _torch().is_overridden_by(kind) else None
    cupys = getattr(sys.modules.get("cupy"), "ndarray", np.ndarray)
    base = cupys if isinstance(array, cupys) else np.ndarray
    # NumPy converts other types that override only ufuncs, such as pandas's, unless the function is one.
    protocols = ["__array_function__"] + ["__array_ufunc__"] * (as_ufunc or isinstance(array, base))
    return np if any(getattr(kind, name, None) not in (None, getattr(base, name)) for name in protocols) else None


def foreign_function(array: Array, name: str) -> Callable[..., Array] | None:
    """For an array that no adapter reads, such as a lazy or a block-sparse one: its own library's function, if any."""
    if type(array) in BY_TYPE or isinstance(array, (np.ndarray, Spec)):
        return None
    with suppress(TypeError):
        library_of(array)
        return None
    if hasattr(type(array), "__array_namespace__"):
        with suppress(AttributeError, ImportError):  # autoray's namespaces raise the latter
            return getattr(array.__array_namespace__(), name)  # type: ignore[no-any-return]
    package = type(array).__module__.partition(".")[0]
    function = getattr(sys.modules.get(package), name, None)
    is_its_own = getattr(function, "__module__", "").partition(".")[0] == package  # and not einfold's, imported there
    return function if is_its_own else None


def _find(array: Array) -> Library:
    if _is(array, "numpy.ma", "MaskedArray"):
        raise TypeError("Masked arrays are not supported: pass array.filled(0).")
    if isinstance(array, _PLAIN) or _is(array, "array", "array"):
        return NUMPY
    if _is(array, "torch", "Tensor"):
        return _torch()
    if _is(array, "cupy", "ndarray"):
        from .cupy_arrays import CUPY

        return CUPY
    if _is(array, "jax", "Array") or hasattr(type(array), "__jax_array__"):
        from .jax_arrays import JAX

        return JAX
    kind = type(array)
    if hasattr(kind, "__dlpack__"):
        from .dlpack_arrays import DLPack

        return DLPack(kind)
    # Converting one of these would lose its units, its laziness or its device.
    has_own_rules = hasattr(kind, "__array_function__") or hasattr(kind, "__cuda_array_interface__")
    has_own_rules |= _is(array, "einfold.blocks", "Blocks")  # whose __array__ only raises
    if not has_own_rules and (hasattr(kind, "__array__") or hasattr(array, "__array_interface__")):
        return NUMPY
    raise TypeError(f"Expected a dense NumPy, torch, CuPy, JAX or DLPack array, not {kind.__module__}.{kind.__name__}.")


def _is(array: Array, module: str, name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


@delays_fork
def _torch() -> "Torch":
    from .torch_tensors import TORCH

    return TORCH
