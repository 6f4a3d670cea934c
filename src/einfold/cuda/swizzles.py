"""The swizzles that TMA writes and wgmma reads, and the tiles of shared memory that are made of them."""

from functools import lru_cache

from ..layout import Layout, Swizzle, SwizzledLayout
from ..rounding import ceil_div

# By the bytes in a line. Its 16-byte words trade places, so that a column of eight lines meets no bank twice.
SWIZZLES = {16 << bits: Swizzle(bits, 4, 3) for bits in range(4)}


@lru_cache(maxsize=1024)
def swizzled_tile(rows: int, depth: int, k_major: bool, width: int, element_size: int) -> SwizzledLayout:
    """From (row, k) to the element's place: slabs of lines `width` bytes wide. It is `SwizzledTile` in wgmma.cuh."""
    lines, length = (rows, depth) if k_major else (depth, rows)
    line = width // element_size
    shape, stride = (lines, (line, ceil_div(length, line))), (line, (1, lines * line))
    layout = Layout(shape, stride) if k_major else Layout(shape[::-1], stride[::-1])
    return SwizzledLayout(SWIZZLES[width], layout, element_bits=8 * element_size)
