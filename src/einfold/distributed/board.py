"""The flags of a node's ranks, in a page of host memory that they all map.

They are not in a GPU's memory because a watchdog could not write there. While one thread waits in a copy to the host,
the CUDA driver holds up the other threads' launches.
"""

import mmap
from collections.abc import Callable
from pathlib import Path

import numpy as np

_SHARED_FOLDER = Path("/dev/shm")
HEALTHY = 0  # the index of a word that any rank clears to give up on all calls
_FIRST_ROW = 2  # the word between is a GPU's to clear when it does not give up
_CALLED, _FINISHED, _FIRST_FLAG = range(3)  # in a rank's row


class Board:
    """64-bit words, known by their indices. Each rank has a row: two counts of its calls, and the flags it waits on."""

    def __init__(self, memory: mmap.mmap | bytearray, ranks: int) -> None:
        self.ranks, self.words = ranks, np.frombuffer(memory, np.uint64)
        self.words[HEALTHY] = 1

    @staticmethod
    def size_for(ranks: int) -> int:
        return 8 * (_FIRST_ROW + ranks * (_FIRST_FLAG + 2 * ranks))

    @classmethod
    def shared(cls, name: str, rank: int, ranks: int, barrier: Callable[[], object]) -> "Board":
        """All ranks pass the same `name`, which is a new one. No file is left behind."""
        path = _SHARED_FOLDER / name
        try:
            if rank == 0:
                path.touch(0o600, exist_ok=False)
                path.write_bytes(bytes(cls.size_for(ranks)))
            barrier()
            with path.open("r+b") as file:
                board = cls(mmap.mmap(file.fileno(), 0), ranks)
            barrier()
        finally:
            if rank == 0:
                path.unlink(missing_ok=True)
        return board

    def called(self, rank: int) -> int:
        """Counts the calls that the rank's host has made."""
        return self._row(rank) + _CALLED

    def finished(self, rank: int) -> int:
        """Counts the calls that the rank's GPU has finished."""
        return self._row(rank) + _FINISHED

    def ready(self, peer: int, at: int) -> int:
        """Says that the peer has finished its last call, so its arena may be written."""
        return self._row(at) + _FIRST_FLAG + peer

    def landed(self, step: int, at: int) -> int:
        """Says that the step's tile is in the arena."""
        return self.ready(self.ranks + step, at)

    def flags(self, rank: int) -> slice:
        return slice(self._row(rank) + _FIRST_FLAG, self._row(rank + 1))

    def _row(self, rank: int) -> int:
        return _FIRST_ROW + rank * (_FIRST_FLAG + 2 * self.ranks)
