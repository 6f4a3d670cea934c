"""Caches that are bounded by bytes as well as by entries, since an entry grows with the number of blocks."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import wraps
from threading import Lock
from typing import Any, TypeVar, cast

from einfold.core.forks import delays_fork
from einfold.core.sparse.structure import Structure
from einfold.frontend.dispatch import register_cache

_Function = TypeVar("_Function", bound=Callable[..., Any])
_FEWEST = 16  # entries, however large: the calls of one loop must stay warm


class SizedLru:
    def __init__(self, most_entries: int, most_bytes: int) -> None:
        self.most_entries, self.most_bytes = most_entries, most_bytes
        self.entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self.bytes = 0
        self._lock = Lock()
        register_cache(self)

    def keeps(self, weigh: Callable[..., int]) -> Callable[[_Function], _Function]:
        """Decorates a pure function. From its result and its arguments, `weigh` estimates the bytes of an entry."""

        def decorate(function: _Function) -> _Function:
            @wraps(function)
            def kept(*arguments: Any) -> Any:
                key = function, arguments
                try:
                    value = self.entries[key][0]
                    self.entries.move_to_end(key)
                    return value
                except KeyError:
                    is_hashable = True
                except TypeError:
                    is_hashable = False
                value = function(*arguments)
                if is_hashable:
                    self._add(key, value, weigh(value, *arguments))
                return value

            return cast(_Function, kept)

        return decorate

    @delays_fork
    def _add(self, key: Hashable, value: Any, nbytes: int) -> None:
        with self._lock:
            entries = self.entries
            self.bytes += nbytes - entries.pop(key, (None, 0))[1]
            entries[key] = value, nbytes
            while len(entries) > self.most_entries or (self.bytes > self.most_bytes and len(entries) > _FEWEST):
                self.bytes -= entries.popitem(last=False)[1][1]

    def forget(self) -> None:
        with self._lock:
            self.entries, self.bytes = OrderedDict(), 0


# Newly wrapped blocks are at new addresses. What is kept for those must not push out what is kept for their layouts.
BY_LAYOUT, BY_PLACEMENT = SizedLru(16_384, 256 << 20), SizedLru(4_096, 64 << 20)


def bytes_of(*structures: Structure) -> int:
    """About what each takes with a layout and its offsets."""
    return sum(32 * (each.keys.size + len(each.keys)) + 8 * sum(map(len, each.sections)) for each in structures)
