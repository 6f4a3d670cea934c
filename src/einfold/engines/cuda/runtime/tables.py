"""Tables in a GPU's memory, which outlive every launch that reads them, on any stream and in any CUDA graph."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from einfold.core.forks import delays_fork

from .bindings import LEGACY_STREAM, call, failure

_LEAST_BYTES = 4096
_PER_THREAD_STREAM = 2  # this handle is another stream in each thread


class _Allocation:
    def __init__(self, address: int) -> None:
        self.address = address
        self.last_reads: dict[object, Any] = {}  # for each stream, an event that follows the last launch there
        self.is_in_graph = False


class TablePool:
    """Memory is used again once its readers have finished. Freeing it would make the host wait for the whole GPU."""

    def __init__(self, cu: Any, context: Callable[[], AbstractContextManager[Any]]) -> None:
        """In `context` the device is current, and other threads' captures do not forbid allocating."""
        self._cu, self._context, self._lock = cu, context, threading.Lock()
        self._unused: defaultdict[int, deque[_Allocation]] = defaultdict(deque)
        with context():
            self._stream = call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    @delays_fork
    def upload(self, source: int, size: int) -> "UploadedTable":
        """The copy is on a stream of its own, so it waits for none of the caller's work and no capture records it."""
        cu, rounded = self._cu, 1 << (max(size, _LEAST_BYTES) - 1).bit_length()
        with self._lock, self._context():
            unused = self._unused[rounded]
            if unused and not any(cu.cuEventQuery(event)[0] for event in unused[0].last_reads.values()):
                allocation = unused.popleft()
            else:
                allocation = _Allocation(int(call(cu.cuMemAlloc, rounded)))
            table = UploadedTable(cu, allocation, unused)
            call(cu.cuMemcpyHtoDAsync, allocation.address, source, size, self._stream)
            call(cu.cuStreamSynchronize, self._stream)
        return table


class UploadedTable:
    def __init__(self, cu: Any, allocation: _Allocation, unused: deque[_Allocation]) -> None:
        self.address, self._cu, self._allocation, self._unused = allocation.address, cu, allocation, unused

    def was_read_on(self, stream: int) -> None:
        """Call it after the launches, with the device current."""
        cu, allocation, stream = self._cu, self._allocation, stream or LEGACY_STREAM
        status, is_capturing = cu.cuStreamIsCapturing(stream)
        if status or is_capturing:  # a graph may be replayed at any time
            allocation.is_in_graph = True
            return
        reader = stream, threading.get_ident() if stream == _PER_THREAD_STREAM else 0
        if reader not in allocation.last_reads:
            event = call(cu.cuEventCreate, int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            allocation.last_reads.setdefault(reader, event)
        if status := cu.cuEventRecord(allocation.last_reads[reader], stream)[0]:
            raise failure(cu.cuEventRecord, status)

    def __del__(self) -> None:
        if not self._allocation.is_in_graph:
            self._unused.append(self._allocation)
