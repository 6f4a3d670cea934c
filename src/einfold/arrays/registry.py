"""Which adapter serves an array. A library is imported only if the caller has imported it."""

import sys

import numpy as np

from .library import Array, Library
from .numpy_arrays import NUMPY

BY_TYPE: dict[type, Library] = {}


def library_of(array: Array) -> Library:
    kind = type(array)
    if kind not in BY_TYPE:
        BY_TYPE[kind] = _find(kind)
    return BY_TYPE[kind]


def library_for(device: str) -> Library:
    """The library whose settings a plan made only of Specs follows."""
    torch = sys.modules.get("torch")
    return _find(torch.Tensor) if torch and device != "cpu" else NUMPY


def _find(kind: type) -> Library:
    if (masked := sys.modules.get("numpy.ma")) and issubclass(kind, masked.MaskedArray):
        raise TypeError("Masked arrays are not supported: pass array.filled(0).")
    if issubclass(kind, np.ndarray | np.generic | int | float | complex | list | tuple):
        return NUMPY
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        from .torch_tensors import TORCH

        return TORCH
    raise TypeError(f"Expected a dense NumPy array or torch tensor, not {kind.__module__}.{kind.__qualname__}.")
