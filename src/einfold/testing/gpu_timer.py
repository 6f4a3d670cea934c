"""Timing on the GPU: CUDA graphs replayed in turns, each from a cold L2."""

from collections.abc import Mapping
from contextlib import suppress
from statistics import median
from typing import Any

import torch

from .cpu_timer import Key, Run, repeats_within

_BUDGET_SECONDS = 0.2
# Reading this many times the size of L2 empties it, and takes longer than the host needs to enqueue a replay.
_EVICTION_FACTOR = 8
_HEAD_START_EVICTIONS = 4

_cuda: Any = torch.cuda  # which of its classes have annotations differs from one version of torch to the next


class GraphTimer:
    """Times work on torch's current GPU. A run must launch on torch's current stream and never synchronise."""

    def __init__(self) -> None:
        l2_bytes = _cuda.get_device_properties(_cuda.current_device()).L2_cache_size
        self._filler = torch.ones(_EVICTION_FACTOR * l2_bytes // 4, dtype=torch.float32, device="cuda")
        self._capture_stream = _cuda.Stream()

    def time(self, runs: Mapping[Key, Run], repeats: int | None = None) -> dict[Key, float]:
        """The median seconds of each run, over `repeats` replays or as many as suit their length."""
        graphs = self._capture(runs)
        # A graph's first replay also uploads it, so this round only sizes the others.
        pilot = self._replay(graphs, 1)
        rounds = self._replay(graphs, repeats or repeats_within(_BUDGET_SECONDS, sum(pilot[0].values())))
        return {key: median(times[key] for times in rounds) for key in runs}

    def _capture(self, runs: Mapping[Key, Run]) -> dict[Key, Any]:
        _cuda.synchronize()
        with _cuda.stream(self._capture_stream):
            for run in runs.values():
                run()  # compiles, loads, and makes cuBLAS's workspace for this stream: none may happen in a capture
            _cuda.synchronize()
            _make_room()
            # The graphs never run at once and nothing reads their results, so they can share their memory.
            pool = _cuda.graph_pool_handle()
            return {key: _graph_of(run, pool) for key, run in runs.items()}

    def _replay(self, graphs: Mapping[Key, Any], rounds: int) -> list[dict[Key, float]]:
        """Enqueue all the rounds before waiting. The host stays ahead of the GPU, so its latency is not timed."""
        events = [{key: (_event(), _event()) for key in graphs} for _ in range(rounds)]
        for _ in range(_HEAD_START_EVICTIONS):
            self._evict_l2()
        for pairs in events:
            for key, (start, end) in pairs.items():
                self._evict_l2()
                start.record()
                graphs[key].replay()
                end.record()
        _cuda.synchronize()
        return [{key: start.elapsed_time(end) / 1e3 for key, (start, end) in pairs.items()} for pairs in events]

    def _evict_l2(self) -> None:
        # Reading leaves clean lines. Writing would leave the next run to pay for flushing dirty ones.
        self._filler.sum()


def _event() -> Any:
    return _cuda.Event(enable_timing=True)


def _graph_of(run: Run, pool: object) -> Any:
    # Not torch.cuda.graph, which empties the allocator's cache before every capture.
    graph = _cuda.CUDAGraph()
    graph.capture_begin(pool=pool)
    try:
        run()
    except BaseException:
        with suppress(RuntimeError):  # a spoilt capture must still be ended, and its error would hide the cause
            graph.capture_end()
        raise
    graph.capture_end()
    return graph


def _make_room() -> None:
    """torch keeps the memory of dead graphs until asked, and cannot release it during a capture."""
    free, total = _cuda.mem_get_info()
    if free < total / 2:
        _cuda.empty_cache()
