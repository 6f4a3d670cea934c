"""When a table's memory on the GPU may be used again. A mock stands in for the driver."""

from contextlib import nullcontext
from itertools import count

import pytest
from cuda.bindings import driver as cu

from einfold.engines.cuda.runtime.tables import TablePool

OK, NOT_READY = cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_NOT_READY
UPLOADS = 99


class Driver:
    CUstream_flags, CUevent_flags = cu.CUstream_flags, cu.CUevent_flags

    def __init__(self):
        self.handles, self.stream_of, self.busy, self.capturing, self.calls = count(4096, 4096), {}, set(), set(), []

    def cuStreamCreate(self, flags):
        assert flags == cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        return OK, UPLOADS

    def cuMemAlloc(self, size):
        return OK, next(self.handles)

    cuEventCreate = cuMemAlloc

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        self.calls.append(("copy", size, stream))
        return (OK,)

    def cuStreamSynchronize(self, stream):
        self.calls.append(("wait", stream))
        return (OK,)

    def cuStreamIsCapturing(self, stream):
        return OK, cu.CUstreamCaptureStatus(int(stream in self.capturing))

    def cuEventRecord(self, event, stream):
        self.stream_of[event] = stream
        self.busy.add(stream)
        return (OK,)

    def cuEventQuery(self, event):
        return (NOT_READY if self.stream_of[event] in self.busy else OK,)


@pytest.fixture
def driver():
    return Driver()


def test_an_upload_waits_only_for_itself(driver):
    TablePool(driver, nullcontext).upload(0, 100)
    assert driver.calls == [("copy", 100, UPLOADS), ("wait", UPLOADS)]


def test_memory_is_used_again_once_every_stream_has_read_it(driver):
    pool = TablePool(driver, nullcontext)
    table = pool.upload(0, 100)
    address, others = table.address, [pool.upload(0, 100)]
    table.was_read_on(7), table.was_read_on(8)
    del table
    for stream in 7, 8:
        others.append(pool.upload(0, 100))
        driver.busy.remove(stream)
    others.append(pool.upload(0, 5000))
    assert address not in [other.address for other in others]
    assert pool.upload(0, 200).address == address


def test_memory_that_a_graph_reads_is_never_used_again(driver):
    pool = TablePool(driver, nullcontext)
    table = pool.upload(0, 100)
    driver.capturing.add(7)
    table.was_read_on(7)
    address = table.address
    del table
    assert pool.upload(0, 100).address != address
