"""The libraries that einfold races on the CPU. Each takes NumPy arrays and makes a contiguous one."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .timing import Run

Einsum = Callable[[str, NDArray[Any], NDArray[Any]], NDArray[Any]]


def _numpy(equation: str, a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(np.einsum(equation, a, b, optimize=True))


def _torch(equation: str, a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    import torch

    return torch.einsum(equation, torch.from_numpy(a), torch.from_numpy(b)).contiguous().numpy()


_BY_MODULE: dict[str, Einsum] = {"numpy": _numpy, "torch": _torch}


def installed() -> dict[str, Einsum]:
    return {module: einsum for module, einsum in _BY_MODULE.items() if find_spec(module)}


def bind(einsum: Einsum, equation: str, a: NDArray[Any], b: NDArray[Any]) -> Run:
    if a.itemsize == 2:
        # On most CPUs the peers multiply 16-bit floats up to a hundred times slower than by way of float32.
        return lambda: einsum(equation, a.astype(np.float32), b.astype(np.float32)).astype(a.dtype)
    return lambda: einsum(equation, a, b)
