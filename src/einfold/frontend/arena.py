"""Places a program's temporaries in its one workspace, reusing the room of those that are spent."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .lowering import Step

GRAIN = 256  # offsets are multiples of this, so that no temporary straddles cache lines for nothing


class Arena(NamedTuple):
    offsets: list[int]  # of each temporary, in order of slot
    tops: list[int]  # for each step, the end of the highest temporary that is in use

    @property
    def size(self) -> int:
        return max(self.tops, default=0)


def round_up(offset: int) -> int:
    return -(-offset // GRAIN) * GRAIN


def place(steps: Sequence[Step], sizes: Mapping[int, int]) -> Arena:
    """First fit. Each temporary is written by one step and read by one."""
    offsets: dict[int, int] = {}
    live: dict[int, tuple[int, int]] = {}
    tops = []
    for step in steps:
        written = step.written
        if written in sizes:
            offset = 0
            for start, end in sorted(live.values()):
                if offset + sizes[written] <= start:
                    break
                offset = round_up(end)
            offsets[written], live[written] = offset, (offset, offset + sizes[written])
        tops.append(max((end for _, end in live.values()), default=0))
        for slot in set(step.slots) - {written}:
            live.pop(slot, None)
    return Arena([offsets[slot] for slot in sizes], tops)
