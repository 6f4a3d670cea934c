"""What the direct and the pointwise kernel ask of the caches, as their warps read and write any strides."""

from collections.abc import Iterable
from math import gcd, prod

from einfold.core.problem import ROLES, UNIT_MODE, Mode, Problem, Role, span_of
from einfold.engines.cuda import limits
from einfold.engines.cuda.gpu import LINE_BYTES, SECTOR_BYTES, Rates

_DRAM_ACCESS_BYTES = 64
# For long problems these estimates are rougher than those of the kernels that stage their operands.
_SHORT_SECONDS, _HANDICAP = 25e-6, 0.12

# A box in one tensor: for each of its modes, the stride in bytes and how many indices it has there.
Box = list[tuple[int, float]]


def has_short_offsets(problem: Problem) -> bool:
    """Whether every offset in bytes fits the 32 bits of few_modes.cuh."""
    _, extents, *all_strides = zip(UNIT_MODE, *problem.kept, *problem.k, strict=True)
    for role, strides in zip(ROLES, all_strides, strict=True):
        if element := getattr(problem, role):
            low, high = span_of(extents, strides, element.dtype.size)
            if high - low > limits.MAX_INDEX + 1:
                return False
    return True


def evicted_share(bytes_between_uses: float, rates: Rates) -> float:
    """Of what L2 held."""
    return min(max(bytes_between_uses / rates.kept_in_l2 - 0.5, 0), 1)


class Footprint:
    """Of boxes in one tensor. The counts are means over where a box may start."""

    def __init__(self, problem: Problem, role: Role) -> None:
        self.role, self.size, self.bytes = role, problem.dtype(role).size, problem.bytes_of(role)
        self._strides = [abs(getattr(mode, role)) * self.size for mode in problem.kept + problem.k]

    def box(self, modes: Iterable[Mode], count: float) -> Box:
        """That of so many positions, counted through the modes."""
        box: Box = []
        for mode in modes:
            if count <= 1:
                break
            if stride := getattr(mode, self.role):
                box.append((abs(stride) * self.size, min(mode.extent, count)))
            count /= mode.extent
        return box

    def lines(self, box: Box, line_bytes: int = LINE_BYTES) -> float:
        runs, length = self._runs(box, line_bytes)
        alignment = gcd(line_bytes, round(length), *[stride for stride in self._strides if stride >= length])
        return runs * (length + line_bytes - alignment) / line_bytes

    def fetch_cycles(self, box: Box, rates: Rates) -> float:
        """From L2 to a multiprocessor."""
        return self.lines(box) * rates.per_fetched_line + self._sectors(box) * rates.per_fetched_sector

    def store_cycles(self, box: Box, rates: Rates) -> float:
        """Of one instruction, to L2. That has to read the rest of a sector that is written in part."""
        unused = max(self._sectors(box) - self._bytes_in(box) / SECTOR_BYTES, 0)
        return self.lines(box) * rates.per_stored_line + unused * rates.per_unused_sector

    def wasted_bytes(self, box: Box, rates: Rates) -> float:
        """What DRAM moves besides the tensor, if only one such box at a time is in use, and L2 cannot keep the rest."""
        if not (evicted := evicted_share(self.bytes, rates)):
            return 0
        runs, length = self._runs(box, _DRAM_ACCESS_BYTES)
        return evicted * self.bytes * max(runs * max(length, _DRAM_ACCESS_BYTES) / self._bytes_in(box) - 1, 0)

    def _sectors(self, box: Box) -> float:
        return self.lines(box, SECTOR_BYTES)

    def _bytes_in(self, box: Box) -> float:
        return self.size * prod([count for _, count in box])

    def _runs(self, box: Box, gap: int) -> tuple[float, float]:
        """How many, and the bytes of each. Elements that are no further apart than the gap make one run."""
        runs, length = 1.0, float(self.size)
        for stride, count in sorted(box):
            if stride <= length or stride <= gap:
                length += (count - 1) * stride
            else:
                runs *= count
        return runs, length


def busy_seconds(problem: Problem, rates: Rates, wasted_bytes: float, *cycles: float) -> float:
    """The longer of DRAM's time and a multiprocessor's, whose units are busy for so many cycles each."""
    unwritten = min(problem.bytes_of("d"), rates.kept_in_l2) * rates.unwritten_share
    memory = (problem.bytes - unwritten + wasted_bytes * rates.wasted_share) / rates.bandwidth
    working = rates.overlapped(*cycles, power=rates.unit_overlap) / rates.clock
    seconds = rates.overlapped(memory, working, power=rates.memory_overlap)
    return seconds + _HANDICAP * (seconds - _SHORT_SECONDS) * (seconds > _SHORT_SECONDS)
