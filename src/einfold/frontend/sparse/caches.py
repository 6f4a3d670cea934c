"""Caches that are bounded by bytes as well as by entries, since an entry grows with the number of blocks."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import wraps
from operator import attrgetter
from threading import Lock
from typing import Any, TypeVar, cast

from einfold.core.forks import delays_fork
from einfold.core.sampled_lru import Stamped
from einfold.core.sparse.structure import Structure
from einfold.frontend.dispatch import register_cache

_Function = TypeVar("_Function", bound=Callable[..., Any])
_FEWEST = 32  # entries, however large: the calls of one loop must stay warm


class _Entry(Stamped):
    __slots__ = "nbytes", "value"

    def __init__(self, key: Hashable, last_use: int, value: Any, nbytes: int) -> None:
        self.key, self.last_use, self.value, self.nbytes = key, last_use, value, nbytes


class SizedLru:
    """A hit takes no lock. When it is full, it drops the least recently used quarter."""

    def __init__(self, most_entries: int, most_bytes: int) -> None:
        self.most_entries, self.most_bytes = most_entries, most_bytes
        self.entries: dict[Hashable, _Entry] = {}
        self.bytes = self._clock = 0
        self._lock = Lock()
        register_cache(self)

    def keeps(self, weigh: Callable[..., int]) -> Callable[[_Function], _Function]:
        """Decorates a pure function that never gives None. From its result and arguments, `weigh` estimates bytes."""

        def decorate(function: _Function) -> _Function:
            @wraps(function)
            def kept(*arguments: Any) -> Any:
                if (value := self.get(key := (function, arguments))) is None:
                    value = function(*arguments)
                    self.add(key, value, weigh(value, *arguments))
                return value

            return cast(_Function, kept)

        return decorate

    def get(self, key: Hashable) -> Any:
        """None if there is no entry."""
        try:
            entry = self.entries[key]
        except (KeyError, TypeError):
            return None
        entry.last_use = self._clock
        return entry.value

    @delays_fork
    def add(self, key: Hashable, value: Any, nbytes: int) -> None:
        entry = _Entry(key, self._clock, value, nbytes)
        with self._lock, suppress(TypeError):  # an option may not be hashable
            self._clock += 1
            if self.entries.setdefault(key, entry) is entry:
                self.bytes += nbytes
            if self._is_fuller_than(1):
                for entry in sorted(self.entries.values(), key=attrgetter("last_use")):
                    self.bytes -= self.entries.pop(entry.key).nbytes
                    if not self._is_fuller_than(0.75):
                        break

    def _is_fuller_than(self, share: float) -> bool:
        count = len(self.entries)
        return count > share * self.most_entries or (self.bytes > share * self.most_bytes and count > _FEWEST)

    def forget(self) -> None:
        with self._lock:
            self.entries, self.bytes = {}, 0


# Newly wrapped blocks are at new addresses. What is kept for those must not push out what is kept for their layouts.
BY_LAYOUT, BY_PLACEMENT = SizedLru(16_384, 256 << 20), SizedLru(4_096, 64 << 20)


def bytes_of(*structures: Structure) -> int:
    """About what each takes with a layout and its offsets."""
    return sum(32 * (each.keys.size + len(each.keys)) + 8 * sum(map(len, each.sections)) for each in structures)
