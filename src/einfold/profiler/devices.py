"""Choosing the machine that a benchmark runs on."""

from importlib.util import find_spec

from .machine import Machine


def open_machine(device: str | None = None) -> Machine:
    """The machine for "cpu" or "cuda". For None, the GPU if there is one to use."""
    if device != "cpu":
        obstacle = gpu_obstacle()
        if obstacle is None:
            from .cuda_machine import CudaMachine

            return CudaMachine()
        if device is not None:
            raise ValueError(f"--device cuda needs a GPU and a CUDA build of torch, but {obstacle}.")
    from .cpu_machine import CpuMachine

    return CpuMachine()


def gpu_obstacle() -> str | None:
    if find_spec("torch") is None:
        return "torch is not installed"
    import torch

    return None if torch.cuda.is_available() else f"torch {torch.__version__} sees no GPU"
