"""A layout as a grid of elements in shared memory, and the bank conflicts of threads that read it all."""

from enum import StrEnum
from typing import NamedTuple

from . import banks
from .strided import Layout
from .swizzle import SwizzledLayout
from .tiles import zipped_divide

MAX_CELLS = 2**16
LDMATRIX_LINES, LDMATRIX_BYTES = 8, 16  # of one of its matrices


class Direction(StrEnum):
    DOWN = "down"  # the columns
    ALONG = "along"  # the rows


class Conflicts(NamedTuple):
    direction: Direction
    phases: int
    wavefronts: int  # as many as the phases if there is no conflict
    worst: int  # the most wavefronts of one phase
    cells: frozenset[int]  # those whose bank is wanted for another word in the same phase


class Grid:
    """Rows are the first mode and columns all the others. A layout of one mode is one row.

    A cell is named by its index in the layout. Offset 0 is taken to start bank 0.
    """

    def __init__(self, layout: Layout | SwizzledLayout, element_size: int, access_bytes: int) -> None:
        if layout.size > MAX_CELLS:
            raise ValueError(f"the layout has {layout.size:,} elements, and at most {MAX_CELLS:,} can be drawn.")
        if access_bytes not in banks.ACCESS_BYTES or access_bytes < element_size:
            widths = ", ".join(str(width) for width in banks.ACCESS_BYTES if width >= element_size)
            raise ValueError(f"an access to {element_size}-byte elements has {widths} bytes, not {access_bytes}.")
        self.layout, self.element_size, self.access_bytes = layout, element_size, access_bytes
        self.rows = layout[0].size if layout.rank > 1 else 1
        self.columns, self.offsets = layout.size // self.rows, layout.offsets()
        self._access = self._access_shape()

    def cell(self, row: int, column: int) -> int:
        return row + self.rows * column

    def bank(self, cell: int) -> int:
        return banks.bank_of(self._address(cell))

    @property
    def across_accesses(self) -> Direction:
        """The way from one access to the next that leaves its line, as ldmatrix goes."""
        return Direction.ALONG if self._access[0] > 1 else Direction.DOWN

    def require_whole_matrices(self) -> None:
        lines = self.rows if self.across_accesses == Direction.DOWN else self.columns
        if lines % LDMATRIX_LINES:
            raise ValueError(f"ldmatrix reads {LDMATRIX_LINES} lines at a time, and the layout has {lines}.")

    def conflicts(self, direction: Direction) -> Conflicts:
        """Each thread takes the next access in that direction. After a column's or a row's end comes the next one."""
        inside, starts = self._accesses(self._access)
        firsts = (starts if direction == Direction.DOWN else starts[::-1]).offsets()
        lanes, steps = banks.lanes_per_phase(self.access_bytes), inside.offsets()
        wavefronts, cells = [], set()
        for phase in (firsts[lane : lane + lanes] for lane in range(0, len(firsts), lanes)):
            words = banks.words_by_bank(map(self._address, phase))
            wavefronts.append(max(words.values()))
            cells |= {first + step for first in phase if words[self.bank(first)] > 1 for step in steps}
        return Conflicts(direction, len(wavefronts), sum(wavefronts), max(wavefronts), frozenset(cells))

    def _address(self, cell: int) -> int:
        return self.offsets[cell] * self.element_size

    def _accesses(self, shape: tuple[int, int]) -> Layout:
        return zipped_divide(Layout((self.rows, self.columns)), shape)

    def _access_shape(self) -> tuple[int, int]:
        """The rows and columns of one access, whose elements must be consecutive and aligned."""
        count = self.access_bytes // self.element_size
        for shape in (1, count), (count, 1):
            if self.rows % shape[0] == 0 and self.columns % shape[1] == 0:
                steps, firsts = (mode.offsets() for mode in self._accesses(shape))
                if all(
                    self.offsets[first + step] == self.offsets[first] // count * count + place
                    for first in firsts
                    for place, step in enumerate(steps)
                ):
                    return shape
        raise ValueError(
            f"{self.access_bytes}-byte accesses need aligned runs of {count} consecutive offsets, "
            "and neither the layout's rows nor its columns are made of those."
        )
