"""Benchmarks on the CPU, with NumPy arrays."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import NDArray

from ..cpu.activations import ACTIVATIONS
from ..cpu.target import thread_count
from ..dtypes import DType
from ..problem import Activation
from ..testing import CpuTimer, Run
from . import cpu_peers, cpu_roofline
from .case import Case
from .machine import INTEGER_LIMIT, Inputs

_STREAMS = 16  # of random numbers, drawn side by side


class CpuMachine:
    device = "cpu"

    def __init__(self) -> None:
        self.name = f"a CPU, on {thread_count()} of its cores"
        self._peers = cpu_peers.installed()
        self.peer_names = tuple(self._peers)
        self._generator = np.random.default_rng(0)

    def random(self, shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
        if dtype.kind in ("int", "uint"):
            lowest = 1 - INTEGER_LIMIT if dtype.kind == "int" else 0
            return self._generator.integers(lowest, INTEGER_LIMIT, shape, np.int8).astype(dtype.name)
        values = np.empty(shape, dtype.name if dtype.size >= 4 else np.float32)
        parts = values.reshape(-1).view(values.real.dtype)

        def fill(generator: np.random.Generator, stream: NDArray[Any]) -> None:
            generator.standard_normal(out=stream, dtype=stream.dtype)
            if dtype.kind == "complex":
                stream *= 0.5**0.5

        with ThreadPoolExecutor(thread_count()) as pool:
            list(pool.map(fill, self._generator.spawn(_STREAMS), np.array_split(parts, _STREAMS)))
        return self.convert(values, dtype)

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> NDArray[Any]:
        return np.full(shape, value, dtype.name)

    def convert(self, values: Any, dtype: DType) -> NDArray[Any]:
        return np.asarray(values).astype(dtype.name, copy=False)

    def einsum(self, equation: str, *operands: NDArray[Any]) -> Any:
        return np.einsum(equation, *operands, optimize=True)

    def activate(self, activation: Activation, values: NDArray[Any]) -> Any:
        return ACTIVATIONS[activation](values)

    def peers(self, case: Case, inputs: Inputs) -> dict[str, Run]:
        peers = {name: peer for name, peer in self._peers.items() if cpu_peers.takes(peer, case)}
        return {name: cpu_peers.bind(peer, case, inputs) for name, peer in peers.items()}

    def time(self, runs: Mapping[str, Run], repeats: int | None = None) -> dict[str, float]:
        return CpuTimer().time(runs, repeats)

    def floor_seconds(self, case: Case) -> float:
        return cpu_roofline.floor_seconds(case.problem)
