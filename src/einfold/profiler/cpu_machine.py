"""Benchmarks on the CPU, with NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import NDArray

from ..cpu.activations import ACTIVATIONS
from ..dtypes import DType
from ..problem import Activation
from . import cpu_peers, cpu_roofline
from .case import Case
from .machine import INTEGER_LIMIT, Inputs
from .timing import Run, time_on_host


class CpuMachine:
    device = "cpu"

    def __init__(self) -> None:
        self.name = f"a CPU with {cpu_roofline.core_count()} cores"
        self._peers = cpu_peers.installed()
        self.peer_names = tuple(self._peers)
        self._generator = np.random.default_rng(0)

    def random(self, shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
        if dtype.kind in ("int", "uint"):
            lowest = 1 - INTEGER_LIMIT if dtype.kind == "int" else 0
            return self._generator.integers(lowest, INTEGER_LIMIT, shape, np.int8).astype(dtype.name)
        values: NDArray[Any] = self._generator.standard_normal(shape)
        if dtype.kind == "complex":
            values = (values + 1j * self._generator.standard_normal(shape)) * 0.5**0.5
        return np.asarray(values, dtype.name)

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> NDArray[Any]:
        return np.full(shape, value, dtype.name)

    def convert(self, values: Any, dtype: DType) -> NDArray[Any]:
        return np.asarray(values).astype(dtype.name, copy=False)

    def einsum(self, equation: str, *operands: NDArray[Any]) -> Any:
        return np.einsum(equation, *operands, optimize=True)

    def activate(self, activation: Activation, values: NDArray[Any]) -> Any:
        return ACTIVATIONS[activation](values)

    def peers(self, case: Case, inputs: Inputs) -> dict[str, Run]:
        return {name: cpu_peers.bind(peer, case, inputs) for name, peer in self._peers.items()}

    def time(self, runs: Mapping[str, Run], repeats: int | None = None) -> dict[str, float]:
        return time_on_host(runs, repeats)

    def floor_seconds(self, case: Case) -> float:
        return cpu_roofline.floor_seconds(case.problem)
