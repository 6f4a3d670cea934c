"""einsum and GEMM at the speed of the hardware, on NVIDIA Hopper GPUs and on CPUs."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .core.forks import delays_fork

if TYPE_CHECKING:
    from . import distributed, integrations, layout, testing, workspace
    from .arrays import Spec
    from .blocks import Blocks
    from .core.config import Config
    from .errors import CudaError
    from .frontend.arguments import Groups, Scale
    from .functions import contract, einsum, gemm, matmul, tensordot, transpose
    from .integrations.switch import disable, enable
    from .plans import Plan, plan
    from .profiler.recording import record

__version__ = "0.1.0"

__all__ = [
    "Blocks",
    "Config",
    "CudaError",
    "Groups",
    "Plan",
    "Scale",
    "Spec",
    "__version__",
    "contract",
    "disable",
    "distributed",
    "einsum",
    "enable",
    "gemm",
    "integrations",
    "layout",
    "matmul",
    "plan",
    "record",
    "tensordot",
    "testing",
    "transpose",
    "workspace",
]
_HOMES = {
    **dict.fromkeys(["contract", "einsum", "gemm", "matmul", "tensordot", "transpose"], ".functions"),
    **dict.fromkeys(["disable", "enable"], ".integrations.switch"),
    **dict.fromkeys(["Plan", "plan"], ".plans"),
    **dict.fromkeys(["Groups", "Scale"], ".frontend.arguments"),
    "Blocks": ".blocks",
    "Config": ".core.config",
    "CudaError": ".errors",
    "Spec": ".arrays",
    "record": ".profiler.recording",
    # Not public. autoray looks for them here when einfold is the back end of cotengra or quimb.
    **dict.fromkeys(["abs", "array", "log10", "max", "reshape", "stack", "sum"], ".arrays.autoray_functions"),
}


@delays_fork
def __getattr__(name: str) -> Any:
    """Names are imported on first use, to keep `import einfold` quick."""
    if name not in __all__ and name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _HOMES:
        value = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
        return value
    return import_module(f".{name}", __name__)


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name not in _HOMES)})


# NumPy's BLAS reads its settings as it loads, and a script under `einfold run` must still be able to make them.
# Once that is past, what a plain call needs is imported now, so that the first call does not wait for it.
if "numpy" in sys.modules:
    __getattr__("einsum")
if os.environ.get("EINFOLD_RECORD") or os.environ.get("EINFOLD_RECORD_TRACE"):
    __getattr__("record")  # which starts recording
