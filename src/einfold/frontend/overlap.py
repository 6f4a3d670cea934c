"""Whether tensors share memory. Only addresses are compared, so the tensors may be on any device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import Spec
from ..cpu.memory import viewer
from .call import Call

_MAX_WORK = 10_000  # the exact question is NP-hard; past this much search, the answer is yes
_ANY_ADDRESS = 1 << 62


class Footprint:
    """The bytes that a tensor covers, wherever it is placed."""

    def __init__(self, spec: Spec) -> None:
        self._low, self._high = spec.span
        self._view = viewer(spec)

    def meets(self, address: int, other: "Footprint", other_address: int) -> bool:
        if address + self._high <= other_address + other._low or other_address + other._high <= address + self._low:
            return False
        return bool(self._high and other._high) and _share(self._view(address), other._view(other_address))


class Aliasing:
    """Checks the addresses of a call's arrays: the operands, then those of c, out and the buffer that it has."""

    def __init__(self, call: Call) -> None:
        arrays = [operand for operand in (*call.operands, call.c, call.out, call.buffer) if operand]
        self._footprints = [Footprint(operand.spec) for operand in arrays]
        self._operand_count = len(call.operands)
        self._out = self._operand_count + bool(call.c)
        self._reads_c = bool(call.scaling[1])
        self._c_may_be_out = bool(call.c and call.out and _same_elements(call.c.spec, call.out.spec))

    def out_overlaps(self, addresses: list[int]) -> bool:
        """Whether `out` covers something that is read, other than C's element for the same place."""
        footprints, count = self._footprints, self._operand_count
        out, address = footprints[self._out], addresses[self._out]
        if self._reads_c and not (self._c_may_be_out and addresses[count] == address):
            count += 1
        return any(out.meets(address, footprints[index], addresses[index]) for index in range(count))

    def check_buffer(self, addresses: list[int]) -> None:
        *others, buffer = self._footprints
        for index, other in enumerate(others):
            if buffer.meets(addresses[-1], other, addresses[index]):
                name = f"operand {index}" if index < self._operand_count else "out" if index == self._out else "c"
                raise ValueError(f"The workspace overlaps {name}.")


def overlaps_itself(spec: Spec) -> bool:
    if not spec.size:
        return False
    # Two elements that coincide first differ in some mode; shift both until one of them is at 0 in it.
    view = viewer(spec)(_ANY_ADDRESS)
    for extent in spec.shape:
        if extent > 1 and _share(view[:1], view[1:]):
            return True
        view = view[0, ...]
    return False


def _same_elements(c: Spec, out: Spec) -> bool:
    missing = len(out.shape) - len(c.shape)
    return (
        c.dtype == out.dtype and (1,) * missing + c.shape == out.shape and out.has_strides((0,) * missing + c.strides)
    )


def _share(x: NDArray[Any], y: NDArray[Any]) -> bool:
    return bool(np.may_share_memory(x, y, max_work=_MAX_WORK))  # type: ignore[arg-type]
