"""The switch: puts einfold behind other libraries' functions. docs/switch.md says what it promises.

Each library has a file with a list `GUARDS`. That file is imported only once the program has imported the library.
"""

import sys
import threading
from importlib import import_module

from einfold.core.forks import delays_fork

from . import report
from .guard import Replacement
from .import_hook import AfterImport

_GUARD_FILES = {
    "numpy": "numpy_guards",
    "torch": "torch_guards",
    "cupy": "cupy_guards",
    "cotengra.contract": "cotengra_guards",
    "pyscf.lib.numpy_helper": "pyscf_guards",
    "symmray": "symmray_guards",
}

_lock = threading.RLock()  # never held during an import, which takes locks of its own
_holders: set["Enabled"] = set()  # the switch is on while there are any
_installed: set[Replacement] = set()


class Enabled:
    """What `enable` returns. Leaving its `with` block undoes that one call of `enable`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _release({self})


def enable() -> Enabled:
    """Put einfold behind `einsum` and `tensordot` of NumPy, torch and CuPy, PySCF's `lib.einsum` and symmray.

    It holds on every thread, for libraries that are imported before or after, until `disable` or the end of the `with`
    block. A call that einfold cannot honour, or would not speed up, goes to the library's own function.
    """
    holder = _hold()
    for module in _GUARD_FILES:
        if sys.modules.get(module):
            _guard(module)
    return holder


def disable() -> None:
    """Give every library its own functions back, however often `enable` was called."""
    _release(_holders)


@delays_fork
def _hold() -> Enabled:
    with _lock:
        _holders.add(holder := Enabled())
        if _hook not in sys.meta_path:
            sys.meta_path = [_hook, *sys.meta_path]  # a new list, as another thread may be going through the old one
    return holder


@delays_fork
def _release(holders: set[Enabled]) -> None:
    with _lock:
        _holders.difference_update(holders)
        if not _holders:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not _hook]
            while _installed:
                _installed.pop().remove()


def _guard(module: str) -> None:
    try:
        guards = import_module(f".{_GUARD_FILES[module]}", __name__).GUARDS
    except Exception as error:  # a version of the library that einfold does not know must still run
        report.unguarded[module] = f"{type(error).__name__}: {error}"
    else:
        _install(guards)


@delays_fork
def _install(guards: list[Replacement]) -> None:
    with _lock:
        for guard in guards:
            if _holders and guard not in _installed:
                guard.install()
                _installed.add(guard)


_hook = AfterImport(_GUARD_FILES, _guard)
