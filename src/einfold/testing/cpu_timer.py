"""Timing on the host's clock, and the rule for how often to repeat."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from timeit import timeit
from typing import TypeVar

Run = Callable[[], object]
Key = TypeVar("Key")

MIN_REPEATS, MAX_REPEATS = 5, 15
_BUDGET_SECONDS = 1.0
_FAR_BEHIND, _LONG_SECONDS = 3, 0.05


def repeats_within(budget_seconds: float, round_seconds: float) -> int:
    return min(MAX_REPEATS, max(MIN_REPEATS, int(budget_seconds / round_seconds)))


def time_on_host(runs: Mapping[Key, Run], repeats: int | None = None) -> dict[Key, float]:
    """The median seconds of each run. They take turns. Call each once beforehand if it compiles or loads anything.

    A long run that is far behind two others is timed only once.
    """
    start = time.perf_counter()
    times = {key: [_seconds(run)] for key, run in runs.items()}
    repeats = repeats or repeats_within(_BUDGET_SECONDS, time.perf_counter() - start)
    [runner_up] = sorted(times.values())[:2][-1]
    close = [key for key in runs if times[key][0] <= max(_FAR_BEHIND * runner_up, _LONG_SECONDS)]
    for key in close * (repeats - 1):
        times[key].append(_seconds(runs[key]))
    return {key: median(each) for key, each in times.items()}


def _seconds(run: Run) -> float:
    _wait_for_idle_threads()
    results = []  # kept until after the timing, so that unmapping is not in it
    return timeit(lambda: results.append(run()), timer=time.perf_counter, number=1)  # it holds off garbage collection


def _wait_for_idle_threads(step_seconds: float = 0.01, steps: int = 30) -> None:
    """Thread pools spin after their work, OpenBLAS's for a tenth of a second, and would slow the next library."""
    for _ in range(steps):
        used = time.process_time()
        time.sleep(step_seconds)
        if time.process_time() - used < step_seconds / 10:
            return
