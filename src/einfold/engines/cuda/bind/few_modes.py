"""`FewModes` of few_modes.cuh, as the numbers that `struct` packs."""

from functools import lru_cache
from itertools import chain

from einfold.core.problem import ROLES, Modes

from .fields import Types, divisor

_NO_JUMPS = [0] * len(ROLES)


def format_of(capacity: int) -> str:
    return f"{1 + 3 * (capacity - 1) + len(ROLES) * capacity}I"


@lru_cache(256)  # new extents seldom change every group
def few_modes(modes: Modes, capacity: int, types: Types) -> tuple[int, ...]:
    """The first mode runs fastest."""
    periods: list[int] = []
    count, jumps, wrapped = 1, [], _NO_JUMPS
    for mode in modes:
        strides = [*types.byte_strides(mode)]
        periods += divisor(count)
        jumps.append([stride - back & 0xFFFFFFFF for stride, back in zip(strides, wrapped, strict=True)])
        count, wrapped = count * mode.extent, [stride * mode.extent for stride in strides]
    spare = capacity - len(modes)
    periods += divisor(1) * spare
    return count, *periods[3:], *chain(*zip(*jumps, *[_NO_JUMPS] * spare, strict=True))
