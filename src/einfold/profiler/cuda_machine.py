"""Benchmarks on a GPU, with torch tensors."""

from collections.abc import Mapping

import torch

from ..cuda import driver, gpu
from ..dtypes import DType
from .case import Case
from .graph_timing import GraphTimer
from .timing import Run


class CudaMachine:
    device = "cuda"
    peer_names: tuple[str, ...] = ("torch",)

    def __init__(self) -> None:
        driver.device_count()  # a missing CUDA extra is one error here, not one for each case
        torch.set_float32_matmul_precision("highest")
        self.name = torch.cuda.get_device_name()
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._timer = GraphTimer()

    def random(self, shape: tuple[int, ...], dtype: DType) -> torch.Tensor:
        return torch.randn(shape, dtype=getattr(torch, dtype.name), device=self.device, generator=self._generator)

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> torch.Tensor:
        return torch.full(shape, value, dtype=getattr(torch, dtype.name), device=self.device)

    def wide_einsum(self, equation: str, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        wide = torch.promote_types(a.dtype, torch.float64)
        return torch.einsum(equation, a.to(wide), b.to(wide))

    def peers(self, case: Case, a: torch.Tensor, b: torch.Tensor) -> dict[str, Run]:
        return {"torch": lambda: torch.einsum(case.equation, a, b).contiguous()}

    def time(self, runs: Mapping[str, Run], repeats: int | None = None) -> dict[str, float]:
        return self._timer.time(runs, repeats)

    def floor_seconds(self, case: Case) -> float:
        return gpu.floor_seconds(case.problem)
