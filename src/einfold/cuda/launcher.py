"""Runs a schedule: writes one call's addresses and scalars into the parameters, and launches."""

import ctypes
import struct
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, Protocol

from .. import debug
from ..dtypes import DType
from ..problem import ROLES
from .launch import Launch, Schedule, TensorMap

_BASES = (*ROLES, "workspace", None)
_ADDRESSES = struct.Struct(f"{len(ROLES) + 1}Q")
_SCALAR_FORMATS = {"bool": "?", "float32": "f", "float64": "d", "complex64": "2f", "complex128": "2d"}
_PARAMS_ALIGNMENT = 64  # that of a tensor map


class Device(Protocol):
    """What a launcher needs of a GPU. `driver.Device` is the real one."""

    def current(self) -> AbstractContextManager[Any]:
        """Make the device current for the calls below."""

    def load(self, source: str) -> Any:
        """Compile and load a kernel. It may be called from any thread, and outside `current`."""

    def encode_map(self, at: int, tensor_map: TensorMap, address: int) -> Callable[[int], None]:
        """Write the map at host address `at`. The function returned points it at another tensor."""

    def prepare(self, function: Any, launch: Launch, params_at: int, follows: bool) -> Callable[[int], None]:
        """Return a function that launches on a stream. `follows` says that one of our kernels comes just before."""


class Launcher:
    """A schedule with its kernels loaded. Several threads may call it at once."""

    def __init__(self, schedule: Schedule, device: Device) -> None:
        self._launches = schedule.launches
        self._device = device
        with ThreadPoolExecutor() as pool:  # NVRTC releases the GIL
            self._functions = list(pool.map(device.load, (launch.source for launch in self._launches)))
        self._per_thread = threading.local()

    def __call__(
        self,
        a: int,
        b: int,
        c: int,
        d: int,
        workspace: int,
        alpha: complex,
        beta: complex,
        stream: int,
        scale_a: int = 0,
        scale_b: int = 0,
    ) -> None:
        bases = (a, b, c, d, scale_a, scale_b, workspace, 0)
        with self._device.current():
            try:
                steps = self._per_thread.steps
            except AttributeError:
                steps = self._per_thread.steps = [
                    _Step(launch, function, self._device, bases, follows=index > 0)
                    for index, (launch, function) in enumerate(zip(self._launches, self._functions, strict=True))
                ]
            for step in steps:
                step.run(bases, alpha, beta, stream)


class _Step:
    """One thread's copy of a launch's parameters."""

    def __init__(self, launch: Launch, function: Any, device: Device, bases: tuple[int, ...], follows: bool) -> None:
        self.launch = launch
        self.buffer = ctypes.create_string_buffer(len(launch.params) + _PARAMS_ALIGNMENT)
        self.start = -ctypes.addressof(self.buffer) % _PARAMS_ALIGNMENT
        params_at = ctypes.addressof(self.buffer) + self.start
        ctypes.memmove(params_at, launch.params, len(launch.params))
        places = [*map(launch.places.get, ROLES), launch.gate]
        self.places = [(_BASES.index(base), offset) for base, offset in (place or (None, 0) for place in places)]
        self.maps = []
        for tensor_map in launch.maps:
            base, offset = _BASES.index(tensor_map.place.base), tensor_map.place.offset
            point_at = device.encode_map(params_at + tensor_map.params_offset, tensor_map, bases[base] + offset)
            self.maps.append((point_at, base, offset))
        self.set_scalars(1, 0)
        self.submit = device.prepare(function, launch, params_at, follows)

    def set_scalars(self, alpha: complex, beta: complex) -> None:
        bits = _scalar_bits(alpha, self.launch.scalar), _scalar_bits(beta, self.launch.scalar)
        struct.pack_into("16s16s", self.buffer, self.start + _ADDRESSES.size, *bits)
        self.scalars = alpha, beta

    def run(self, bases: tuple[int, ...], alpha: complex, beta: complex, stream: int) -> None:
        _ADDRESSES.pack_into(self.buffer, self.start, *[bases[base] + offset for base, offset in self.places])
        for point_at, base, offset in self.maps:
            point_at(bases[base] + offset)
        if self.launch.scales and self.scalars != (alpha, beta):
            self.set_scalars(alpha, beta)
        if debug.level >= debug.LAUNCHES:
            launch = self.launch
            debug.trace(debug.LAUNCHES, f"launch {launch.blocks} x {launch.threads}: {launch.kernel.instantiation}")
        self.submit(stream)


def _scalar_bits(value: complex, dtype: DType) -> bytes:
    if dtype.kind in ("int", "uint"):
        return (int(value.real) % 2**64).to_bytes(8, "little")
    parts = (value.real, value.imag) if dtype.kind == "complex" else (value.real,)
    return struct.pack(_SCALAR_FORMATS[dtype.name], *parts)
