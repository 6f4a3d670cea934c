"""What a benchmark needs from a device and the array library that it uses there."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, Protocol

from ..dtypes import DType
from .case import Case
from .timing import Run

Array = Any


class Machine(Protocol):
    device: str  # as --device spells it
    name: str
    peer_names: tuple[str, ...]

    def random(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Normally distributed values, with mean 0 and variance 1."""

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> Array: ...

    def wide_einsum(self, equation: str, a: Array, b: Array) -> Array:
        """The array library's own result, computed in float64 or complex128."""

    def peers(self, case: Case, a: Array, b: Array) -> dict[str, Run]:
        """Each installed peer's way to a new contiguous result, by name."""

    def time(self, runs: Mapping[str, Run], repeats: int | None = None) -> dict[str, float]:
        """The median seconds of each run."""

    def floor_seconds(self, case: Case) -> float: ...


def open_machine(device: str | None = None) -> Machine:
    """The machine for "cpu" or "cuda". For None, the GPU if there is one to use."""
    if device != "cpu":
        obstacle = _gpu_obstacle()
        if obstacle is None:
            from .cuda_machine import CudaMachine

            return CudaMachine()
        if device is not None:
            raise ValueError(f"--device cuda needs a GPU and a CUDA build of torch, but {obstacle}.")
    from .cpu_machine import CpuMachine

    return CpuMachine()


def _gpu_obstacle() -> str | None:
    if find_spec("torch") is None:
        return "torch is not installed"
    import torch

    return None if torch.cuda.is_available() else f"torch {torch.__version__} sees no GPU"
