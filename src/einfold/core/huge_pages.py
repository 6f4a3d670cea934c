"""Asks Linux for transparent huge pages. A fault for each small page would take longer than writing a large result."""

import ctypes
import mmap
import os
from functools import cache

from .rounding import round_up

_LEAST_BYTES = 4 << 20  # as in NumPy, which asks for its own arrays


def wants_huge_pages(nbytes: int) -> bool:
    if nbytes < _LEAST_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return False
    return os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0"


def ask_for_huge_pages(address: int, nbytes: int) -> None:
    """Before the memory is first written. It is only advice, so a refusal does no harm."""
    start = round_up(address, mmap.PAGESIZE)
    _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start), mmap.MADV_HUGEPAGE)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
