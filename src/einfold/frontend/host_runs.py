"""A Groups' sizes or ends on the host. They may be of any library, whatever the operands' is."""

import ctypes
import operator
import struct
from itertools import accumulate, pairwise

import numpy as np

from einfold.arrays import Array, Spec, library_of
from einfold.arrays.spec import exact_spec
from einfold.core.dtypes import int64

from .request import Request

_NOT_INTEGERS = "{} must be a list or a vector of integers."


def is_on_host(runs: Array | Spec) -> bool:
    return runs.device == "cpu" if isinstance(runs, Spec) else library_of(runs).is_on_host(runs)


def count_of(runs: Array) -> int:
    """All that a plan depends on. It is -1 for what has no length."""
    try:
        shape = getattr(runs, "shape", None)
        return len(_listed(runs)) if shape is None else shape[0]
    except (TypeError, IndexError):
        return -1


def name_of_runs(request: Request) -> str:
    """For errors."""
    label, _, are_sizes = request.groups
    return f"The {'sizes' if are_sizes else 'ends'} of index {label}"


def spec_of(request: Request, runs: Array | Spec) -> Spec:
    """As an engine gets them: contiguous int64. The values of an array are checked on each call."""
    if isinstance(runs, Spec) and runs.dtype.kind not in ("int", "uint") and runs.size:
        raise TypeError(f"{name_of_runs(request)} must be integers, not {runs.dtype}.")
    if (count := count_of(runs)) < 0:
        raise TypeError(_NOT_INTEGERS.format(name_of_runs(request)))
    if len(shape := getattr(runs, "shape", (count,))) != 1:
        raise ValueError(f"{name_of_runs(request)} must be a vector, but have shape {tuple(shape)}.")
    return exact_spec((count,), int64, (1,), "cpu")


def integers(request: Request, runs: Array) -> list[int]:
    try:
        return [*map(operator.index, _listed(runs))]
    except TypeError:
        raise TypeError(_NOT_INTEGERS.format(name_of_runs(request))) from None


def _listed(runs: Array) -> Array:
    if hasattr(runs, "tolist"):
        return runs.tolist()
    return np.from_dlpack(runs).tolist() if hasattr(runs, "__dlpack__") else runs


class HostRuns:
    """Checks each call's sizes or ends, and gives the ends in memory of their own."""

    def __init__(self, request: Request, extents: dict[str, int]) -> None:
        label, by, self._are_sizes = request.groups
        self._request, self._extent = request, extents[label]
        self._new_ends, self._pack_into = ctypes.c_int64 * extents[by], struct.Struct(f"{extents[by]}q").pack_into

    def checked_ends(self, runs: Array) -> "ctypes.Array[ctypes.c_int64]":
        # An array's own list holds Python's numbers. Another may hold NumPy's, whose sums would wrap.
        numbers = runs.tolist() if hasattr(runs, "tolist") else integers(self._request, runs)
        try:
            ends = [*accumulate(numbers)] if self._are_sizes else numbers
            if ends == sorted(ends) and (not ends or (ends[0] >= 0 and ends[-1] <= self._extent)):
                self._pack_into(checked := self._new_ends(), 0, *ends)
                return checked
        except (TypeError, struct.error):
            pass
        raise ValueError(f"{name_of_runs(self._request)} {self._fault(integers(self._request, runs))}.")

    def _fault(self, numbers: list[int]) -> str:
        ends = [*accumulate(numbers)] if self._are_sizes else numbers
        for group, (start, end) in enumerate(pairwise([0, *ends])):
            if end < start:
                rule = "must not be negative" if self._are_sizes else "must start from 0 and never fall"
                return f"{rule}, but that of group {group} is {numbers[group]}"
        return (
            f"{'add up to' if self._are_sizes else 'reach'} {ends[-1]}, which is more than its extent, {self._extent}"
        )
