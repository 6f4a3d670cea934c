"""Benchmarks on a GPU, with torch tensors."""

from collections.abc import Mapping

import torch

from ..cuda import driver, gpu
from ..dtypes import DType, is_fp8
from ..problem import Activation
from ..testing import GpuTimer, Run
from . import torch_peer
from .case import Case
from .machine import INTEGER_LIMIT, Inputs
from .torch_peer import torch_dtype


class CudaMachine:
    device = "cuda"
    peer_names: tuple[str, ...] = ("torch",)

    def __init__(self) -> None:
        driver.device_count()  # a missing CUDA extra is one error here, not one for each case
        torch.set_float32_matmul_precision("highest")
        self.name = torch.cuda.get_device_name()
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._timer = GpuTimer()

    def random(self, shape: tuple[int, ...], dtype: DType) -> torch.Tensor:
        drawn_in = torch.float16 if is_fp8(dtype) else torch_dtype(dtype)
        values = torch.empty(shape, dtype=drawn_in, device=self.device)
        if dtype.kind in ("int", "uint"):
            lowest = 1 - INTEGER_LIMIT if dtype.kind == "int" else 0
            return values.random_(lowest, INTEGER_LIMIT, generator=self._generator)
        return self.convert(values.normal_(generator=self._generator), dtype)

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> torch.Tensor:
        return torch.full(shape, value, dtype=torch_dtype(dtype), device=self.device)

    def convert(self, values: torch.Tensor, dtype: DType) -> torch.Tensor:
        return values.to(torch_dtype(dtype))

    def einsum(self, equation: str, *operands: torch.Tensor) -> torch.Tensor:
        return torch.einsum(equation, *operands)

    def activate(self, activation: Activation, values: torch.Tensor) -> torch.Tensor:
        return torch_peer.ACTIVATIONS[activation](values)

    def peers(self, case: Case, inputs: Inputs) -> dict[str, Run]:
        run = torch_peer.bind(case, inputs)

        def at_the_cases_precision() -> torch.Tensor:
            torch.set_float32_matmul_precision(case.precision)
            try:
                return run()
            finally:
                torch.set_float32_matmul_precision("highest")

        return {"torch": at_the_cases_precision}

    def time(self, runs: Mapping[str, Run], repeats: int | None = None) -> dict[str, float]:
        return self._timer.time(runs, repeats)

    def floor_seconds(self, case: Case) -> float:
        return gpu.floor_seconds(case.problem)
