"""Timing on the host's clock."""

import time
from collections.abc import Mapping
from timeit import timeit

from .timer import Key, Run, Timer, repeats_within

_BUDGET_SECONDS = 1.0
_FAR_BEHIND, _LONG_SECONDS = 3, 0.05
_NAP_SECONDS, _MOST_NAPS = 0.01, 30


class CpuTimer(Timer):
    """Times single calls, each once the process's threads are idle. Call a run beforehand if it compiles or loads.

    A long run that is far behind two others is timed only once.
    """

    def _sample(self, runs: Mapping[Key, Run], repeats: int | None) -> dict[Key, list[float]]:
        start = time.perf_counter()
        times = {key: [_seconds(run)] for key, run in runs.items()}
        repeats = repeats or repeats_within(_BUDGET_SECONDS, time.perf_counter() - start)
        [runner_up] = sorted(times.values())[:2][-1]
        close = [key for key in runs if times[key][0] <= max(_FAR_BEHIND * runner_up, _LONG_SECONDS)]
        for key in close * (repeats - 1):
            times[key].append(_seconds(runs[key]))
        return times


def _seconds(run: Run) -> float:
    _wait_for_idle_threads()
    results = []  # kept until after the timing, so that unmapping is not in it
    return timeit(lambda: results.append(run()), timer=time.perf_counter, number=1)  # it holds off garbage collection


def _wait_for_idle_threads() -> None:
    """Thread pools spin after their work, OpenBLAS's for a tenth of a second, and would slow the next library."""
    for _ in range(_MOST_NAPS):
        used = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - used < _NAP_SECONDS / 10:
            return
