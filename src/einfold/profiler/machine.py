"""What a benchmark needs from a device and the array library that it uses there."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol

from ..dtypes import DType
from ..problem import Activation
from ..testing import Run
from .case import Case

Array = Any

INTEGER_LIMIT = 128  # random integers are smaller than this in magnitude


class Inputs(NamedTuple):
    """A case's arrays. The bias and the scales broadcast against the result."""

    operands: tuple[Array, ...]
    bias: Array = None
    scale_a: Array = None
    scale_b: Array = None

    def finish(self, total: Array) -> Array:
        """Apply the scales and the bias, with the arrays' own operators."""
        for scale in (self.scale_a, self.scale_b):
            if scale is not None:
                total = total * scale
        return total if self.bias is None else total + self.bias


class Machine(Protocol):
    device: str  # as --device spells it
    name: str
    peer_names: tuple[str, ...]

    def random(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Normal floats, with mean 0 and variance 1, or uniform integers."""

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> Array: ...

    def convert(self, values: Array, dtype: DType) -> Array: ...

    def einsum(self, equation: str, *operands: Array) -> Array:
        """The array library's own."""

    def activate(self, activation: Activation, values: Array) -> Array: ...

    def peers(self, case: Case, inputs: Inputs) -> dict[str, Run]:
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
