"""The way into cuda-bindings: importing it on first need, and turning its status codes into exceptions."""

import importlib
from typing import Any

from einfold.errors import CudaError

LEGACY_STREAM = 1  # the array libraries' stream 0, which cuda-bindings can be set to take for each thread's own
INSTALL_ADVICE = "Install einfold with its CUDA extra: einfold[cu13], or einfold[cu12] for a CUDA 12 driver."

_AFTER_A_FAULT = (
    "A kernel has faulted, which may be any earlier one of this process, and CUDA cannot be used until it restarts. "
    "CUDA_LAUNCH_BLOCKING=1 stops at the launch that is to blame."
)
_STICKY = (
    "ASSERT CONTAINED HARDWARE_STACK_ERROR ILLEGAL_ADDRESS ILLEGAL_INSTRUCTION INVALID_ADDRESS_SPACE INVALID_PC "
    "LAUNCH_FAILED LAUNCH_TIMEOUT MISALIGNED_ADDRESS"
)
# For the statuses whose cause is seldom the call that returns them.
_CAUSES = {
    **dict.fromkeys(_STICKY.split(), _AFTER_A_FAULT),
    "NOT_INITIALIZED": "If this process was forked after CUDA had started, use multiprocessing's spawn method instead.",
    "INVALID_HANDLE": "The stream must be alive and of the operands' GPU, and that GPU must not have been reset.",
}


def module(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise CudaError(f"The GPU needs the package cuda-bindings. {INSTALL_ADVICE}") from error


def call(function: Any, *arguments: Any) -> Any:
    """Call a driver or NVRTC function, and return what it gives besides its status."""
    status, *results = function(*arguments)
    if status:
        raise failure(function, status)
    return results[0] if len(results) == 1 else tuple(results)


def failure(function: Any, status: Any) -> CudaError:
    cause = _CAUSES.get(status.name.removeprefix("CUDA_ERROR_"), "")
    return CudaError(f"{function.__name__} failed with {status.name}. {cause}".rstrip())
