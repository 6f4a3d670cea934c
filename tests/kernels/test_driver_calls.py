"""What `driver.Device` asks of the driver, and makes of its answers. A mock stands in for the library."""

from types import SimpleNamespace

import pytest
from cuda.bindings import driver as cu

from einfold.cuda import compiler, driver
from einfold.errors import CudaError

OK = cu.CUresult.CUDA_SUCCESS
# Contexts, and the GPU that each is on.
PRIMARY, OTHER_GPUS_PRIMARY, CALLERS_OWN = 0x100, 0x200, 0x300
GPU_OF = {PRIMARY: 0, OTHER_GPUS_PRIMARY: 1, CALLERS_OWN: 0}
LAUNCH = SimpleNamespace(blocks=1, threads=32, shared_memory=0, cluster=1)


class MockDriver:
    """Two H100s. As in cuda-bindings, a call that fails gives None for its result."""

    def __init__(self):
        self.version, self.status, self.contexts, self.streams = 13000, OK, [0], []

    def __getattr__(self, name):
        if name.startswith("CU"):
            return getattr(cu, name)

        def function(*arguments):
            return (self.status, None) if self.status else (OK, self.answer(name, *arguments))

        function.__name__ = name
        return function

    def answer(self, name, *arguments):
        match name, *arguments:
            case "cuDeviceGetAttribute", attribute, _:
                return {"MAJOR": 9, "MINOR": 0, "COUNT": 132, "OPTIN": 232448}[attribute.name.rpartition("_")[2]]
            case "cuCtxPushCurrent", context:
                return self.contexts.append(int(context))
            case "cuLaunchKernelEx", config, *_:
                return self.streams.append(int(config.hStream))
            case "cuMemsetD32Async" | "cuStreamSynchronize", *_, stream:
                return self.streams.append(stream)
        return {
            "cuDriverGetVersion": lambda: self.version,
            "cuDeviceGetCount": lambda: 2,
            "cuDeviceGet": cu.CUdevice,
            "cuDeviceGetName": lambda *_: b"H100\0",
            "cuDevicePrimaryCtxRetain": lambda _: cu.CUcontext(PRIMARY),
            "cuCtxGetCurrent": lambda: cu.CUcontext(self.contexts[-1]),
            "cuCtxGetDevice": lambda: cu.CUdevice(GPU_OF[self.contexts[-1]]),
            "cuCtxPopCurrent": self.contexts.pop,
        }.get(name, lambda *_: name)(*arguments)


@pytest.fixture
def mock(monkeypatch):
    mock = MockDriver()
    monkeypatch.setattr(driver, "_driver", lambda: mock)
    monkeypatch.setattr(compiler, "binary", lambda *_: b"")
    return mock


@pytest.mark.parametrize("before", [0, PRIMARY, OTHER_GPUS_PRIMARY])
def test_a_thread_gets_its_context_back(mock, before):
    mock.contexts, device = [before], driver.Device(0)
    assert device.is_current() == (before == PRIMARY)
    with pytest.raises(ZeroDivisionError), device.current():
        assert device.is_current()
        raise ZeroDivisionError
    assert mock.contexts == [before]


def test_a_callers_own_context_on_the_same_gpu_is_refused(mock):
    mock.contexts = [CALLERS_OWN]
    with pytest.raises(CudaError, match="primary context"):
        driver.Device(0).wait(0)
    assert (mock.contexts, mock.streams) == ([CALLERS_OWN], [])


@pytest.mark.parametrize(("stream", "sent"), [(0, cu.CU_STREAM_LEGACY), (2, cu.CU_STREAM_PER_THREAD), (0x7F00, 0x7F00)])
def test_stream_0_is_the_legacy_one_however_the_bindings_are_set(mock, stream, sent):
    device = driver.Device(0)
    submit = device.prepare(None, LAUNCH, 0, follows=False)
    submit(0x1000)
    submit(stream)
    device.fill(0x1000, bytes(4), 1, stream)
    device.wait(stream)
    assert mock.streams == [0x1000, sent, sent, sent]


def test_a_forked_child_is_told_why_cuda_is_gone(mock):
    device = driver.Device(0)
    mock.status = cu.CUresult.CUDA_ERROR_NOT_INITIALIZED
    assert not device.is_current()
    with pytest.raises(CudaError, match=r"NOT_INITIALIZED.*forked.*spawn"):
        device.wait(0)


@pytest.mark.parametrize(
    ("status", "words"),
    [("ILLEGAL_ADDRESS", "any earlier one"), ("INVALID_HANDLE", "stream must be alive"), ("INVALID_VALUE", "$")],
)
def test_a_failed_launch_names_its_likely_cause(mock, status, words):
    submit = driver.Device(0).prepare(None, LAUNCH, 0, follows=False)
    mock.status = getattr(cu.CUresult, f"CUDA_ERROR_{status}")
    with pytest.raises(CudaError, match=rf"cuLaunchKernelEx failed with CUDA_ERROR_{status}\..*{words}"):
        submit(0)


@pytest.mark.parametrize(("version", "nvrtc"), [(12010, (12, 9)), (13000, (12, 6)), (13000, (13, 5))])
def test_a_driver_loads_the_code_of_its_major_version_and_earlier_ones(mock, monkeypatch, version, nvrtc):
    mock.version = version
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: nvrtc)
    assert driver.Device(0).load("") == "cuModuleGetFunction"


@pytest.mark.parametrize(
    ("version", "nvrtc", "words"),
    [(12000, (12, 6), r"12\.0.*needs 12\.1.*Update"), (12080, (13, 0), r"12\.8.*needs 13\.0.*einfold\[cu12\]")],
)
def test_a_driver_that_is_too_old_is_refused(mock, monkeypatch, version, nvrtc, words):
    mock.version, device = version, driver.Device(0)
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: nvrtc)
    for use in lambda: device.load(""), device.cluster_limits:
        with pytest.raises(CudaError, match=words):
            use()


def test_a_gpu_that_is_not_there(mock):
    with pytest.raises(CudaError, match="no cuda:2: the number of GPUs is 2"):
        driver.Device(2)


def test_a_gpu_that_nvrtc_does_not_know():
    with pytest.raises(CudaError, match=r"NVRTC \d+\.\d+ is too old for a GPU of sm_990"):
        compiler.compile_source("", "sm_990")
