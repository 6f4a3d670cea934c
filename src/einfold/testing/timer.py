"""What the timers share: their interface, and the rule for how often to repeat."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from statistics import median
from typing import TypeVar

from .arguments import check_count

Run = Callable[[], object]
Key = TypeVar("Key")

MIN_REPEATS, MAX_REPEATS = 5, 15


class Timer(ABC):
    """Times functions in turns, so that a drifting clock treats them alike."""

    def time(self, runs: Mapping[Key, Run], repeats: int | None = None) -> dict[Key, float]:
        """The median seconds of each run, over `repeats` turns or as many as suit their length."""
        return {key: median(seconds) for key, seconds in self.samples(runs, repeats).items()}

    def samples(self, runs: Mapping[Key, Run], repeats: int | None = None) -> dict[Key, list[float]]:
        """The seconds of every timed turn of each run, in order."""
        if repeats is not None:
            check_count("repeats", repeats, least=1)
        return self._sample(runs, repeats) if runs else {}

    @abstractmethod
    def _sample(self, runs: Mapping[Key, Run], repeats: int | None) -> dict[Key, list[float]]: ...


def repeats_within(budget_seconds: float, round_seconds: float) -> int:
    return min(MAX_REPEATS, max(MIN_REPEATS, int(budget_seconds / round_seconds)))
