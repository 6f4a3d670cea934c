"""A Groups' sizes or ends on the host. They may be of any library, whatever the operands' is."""

import operator
import struct
from array import array
from itertools import accumulate, pairwise

import numpy as np

from einfold.arrays import Array, Operand, Spec, library_of
from einfold.core.dtypes import int64

from .request import Request


def is_on_host(runs: Array | Spec) -> bool:
    return runs.device == "cpu" if isinstance(runs, Spec) else library_of(runs).is_on_host(runs)


def count_of(runs: Array) -> int:
    """All that a plan depends on. It is -1 for what `integers` will refuse."""
    try:
        shape = getattr(runs, "shape", None)
        return len(_listed(runs)) if shape is None else shape[0]  # type: ignore[no-any-return]
    except (TypeError, IndexError):
        return -1


def name_of_runs(request: Request) -> str:
    """For errors."""
    label, _, are_sizes = request.groups
    return f"The {'sizes' if are_sizes else 'ends'} of index {label}"


def describe_host_runs(request: Request, runs: Array | Spec) -> Operand:
    """As an engine gets them: contiguous int64."""
    if not isinstance(runs, Spec):
        return Operand(Spec(len(integers(request, runs)), int64))
    if runs.dtype.kind not in ("int", "uint") and runs.size:
        raise TypeError(f"{name_of_runs(request)} must be integers, not {runs.dtype}.")
    return Operand(Spec(runs.shape, int64))


def integers(request: Request, runs: Array) -> list[int]:
    try:
        return [*map(operator.index, _listed(runs))]
    except TypeError:
        raise TypeError(f"{name_of_runs(request)} must be a list or a vector of integers.") from None


def _listed(runs: Array) -> Array:
    if hasattr(runs, "tolist"):
        return runs.tolist()
    return np.from_dlpack(runs).tolist() if hasattr(runs, "__dlpack__") else runs


class HostRuns:
    """Checks each call's sizes or ends, and gives the ends in memory of their own."""

    def __init__(self, request: Request, extents: dict[str, int]) -> None:
        label, by, self._are_sizes = request.groups
        self._request, self._extent, self._pack = request, extents[label], struct.Struct(f"{extents[by]}q").pack

    def checked_ends(self, runs: Array) -> "array[int]":
        # An array's own list holds Python's numbers. Another may hold NumPy's, whose sums would wrap.
        numbers = runs.tolist() if hasattr(runs, "tolist") else integers(self._request, runs)
        try:
            ends = [*accumulate(numbers)] if self._are_sizes else numbers
            if ends == sorted(ends) and (not ends or (ends[0] >= 0 and ends[-1] <= self._extent)):
                return array("q", self._pack(*ends))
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
