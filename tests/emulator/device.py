"""The emulator as a `launcher.Device`. Its addresses are the host's, and a launch is over when it returns."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import cache as once

from einfold.engines.cuda.gpu import H100

from . import build, tensor_map
from .fault import Fault, require
from .limits import require_launchable

_ONE_LAUNCH_AT_A_TIME = threading.Lock()


class _Launch(ctypes.Structure):
    _fields_ = (
        ("run_thread", ctypes.c_void_p),
        ("params", ctypes.c_void_p),
        ("blocks", ctypes.c_uint),
        ("threads", ctypes.c_uint),
        ("shared_bytes", ctypes.c_uint),
        ("cluster_size", ctypes.c_uint),
        ("seed", ctypes.c_uint),
    )


@once
def _runtime():
    runtime = ctypes.CDLL(build.runtime_library(), ctypes.RTLD_GLOBAL)
    runtime.run_launch.restype = ctypes.c_char_p
    return runtime


@once
def _kernel(source, names_lines=False):
    library = build.kernel_library(source, names_lines)
    _runtime()
    return ctypes.CDLL(library)


class _Table:
    def __init__(self, source, size):
        self._bytes = ctypes.create_string_buffer(ctypes.string_at(source, size), size)
        self.address = ctypes.addressof(self._bytes)

    def was_read_on(self, stream):
        """The launches are over."""


class Emulator:
    """An H100 with few multiprocessors, so that persistent blocks go round their loops on small problems.

    `seed` decides the order in which a launch's blocks run.
    """

    def __init__(self, multiprocessors=4, seed=0):
        self.seed = seed
        self.gpu = replace(H100, name="emulated H100", multiprocessors=multiprocessors)

    def is_current(self):
        return True

    def current(self):
        return nullcontext()

    def load(self, source):
        return _kernel(source)

    def load_all(self, sources, likely):
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.load, set(sources)))

    def encode_map(self, at, description, address):
        require(at % 64 == 0, f"a tensor map must lie at a multiple of 64, not at {at:#x}")

        def point_at(address):
            encoded = tensor_map.encode(description, address, self.gpu.shared_memory)
            ctypes.memmove(at, encoded, len(encoded))

        point_at(address)
        return point_at

    def prepare(self, function, launch, params_at, follows):
        require_launchable(launch, self.gpu)
        bound = ctypes.c_uint.in_dll(function, "launch_bound").value
        require(launch.threads <= bound, f"{launch.threads} threads break the kernel's launch bound of {bound}")

        def run(function):
            run_thread = ctypes.cast(function.run_thread, ctypes.c_void_p)
            description = _Launch(
                run_thread, params_at, launch.blocks, launch.threads, launch.shared_memory, launch.cluster, self.seed
            )
            with _ONE_LAUNCH_AT_A_TIME:
                return _runtime().run_launch(ctypes.byref(description))

        def submit(stream):
            failure = run(function)
            if failure and failure.startswith(b"misaligned word"):
                failure += b"\nrun again to find the line: " + (run(_kernel(launch.source, names_lines=True)) or b"")
            if failure:
                raise Fault(f"{failure.decode()}\nin {launch.kernel.instantiation}")

        return submit

    def upload(self, source, size):
        return _Table(source, size)

    def fill(self, address, value, count, stream):
        require(address % len(value) == 0, f"a fill of {len(value)}-byte values cannot start at {address:#x}")
        ctypes.memmove(address, value * count, len(value) * count)
