"""einfold inside other programs. Importing these modules imports none of those programs."""

from importlib import import_module
from types import ModuleType

__all__ = ["pyscf", "symmray", "tenpy", "transformers"]


def __getattr__(name: str) -> ModuleType:
    """On first use, since the switch must not import NumPy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f".{name}", __name__)
