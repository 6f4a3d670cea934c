"""Runs a pass in the compiled kernels, on a pool of threads. Importing this module loads LLVM."""

import ctypes
import os
import struct
import threading
import time
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np

from einfold.core.cores import MAX_THREADS
from einfold.core.forks import WORKER_PREFIX
from einfold.core.interop import numpy_dtype
from einfold.core.rounding import round_up
from einfold.engines.cpu.bind.passes import NativePass
from einfold.engines.cpu.decide.design import SCRATCH_BYTES, has_epilogue
from einfold.engines.cpu.kernels import records
from einfold.engines.cpu.target import host
from einfold.engines.protocol import Addresses

from .jit import Kernel, kernel_address
from .other_pools import OtherPools
from .tables import Tables

_KEPT_TABLES = 4096  # fewer than the warm calls, as each takes tens of kilobytes and is quickly written again
_CYCLES_WORTH_WAKING, _SERIES_SECONDS = 300_000, 2e-4  # less work is shared only if such jobs come this often
_INT64, _PAGE_BYTES = ctypes.c_int64, 4096
_packed = struct.Struct(f"{len(records.JOB_ARGUMENTS)}q").pack  # ctypes takes several times as long over each number
_new_lock = ctypes.PYFUNCTYPE(_INT64)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _INT64, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))


class NativeLauncher:
    """Nothing in it changes once it is made, so any number of threads may call it at once."""

    def __init__(self, native: NativePass) -> None:
        arrangement = native.design.arrangement
        self.native, self._is_swapped, self._threads = native, arrangement.swapped, native.design.threads
        self._scalar, self._has_epilogue = numpy_dtype(arrangement.problem.scalar), has_epilogue(arrangement.problem)
        self._cycles = native.design.cycles
        _tables_of(self)
        shared_pool()

    def __call__(self, addresses: Addresses, alpha: Any, beta: Any, stream: int) -> None:
        a, b, c, d, scale_a, scale_b, _ = addresses
        if self._is_swapped:
            a, b = b, a
        scalars = np.array([alpha, beta], self._scalar).tobytes() if self._has_epilogue or alpha != 1 else None
        tables = _tables_of(self)  # held until the job ends
        shared_pool().run(tables.nest, (a, b, c, d, scale_a, scale_b), scalars, self._threads, self._cycles)


@lru_cache(_KEPT_TABLES)
def _tables_of(launcher: NativeLauncher) -> Tables:
    return Tables(launcher.native)


class _Scratch:
    """Where a thread keeps its panels. It takes up memory only as far as it has been written."""

    def __init__(self) -> None:
        self._memory = np.empty(SCRATCH_BYTES + _PAGE_BYTES, np.uint8)
        self.address = round_up(self._memory.ctypes.data, _PAGE_BYTES)


class Pool:
    """Workers start when a job first needs them, and last as long as the process."""

    def __init__(self) -> None:
        run, serve = (kernel_address(Kernel("scheduler.scheduler", host()), name) for name in ("run", "serve"))
        # PYFUNCTYPE keeps the GIL, and raises what a signal handler has raised. CFUNCTYPE releases it.
        self._run = ctypes.PYFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(run)
        self._serve = ctypes.CFUNCTYPE(None, _INT64, _INT64)(serve)
        self._workers = (records.Worker * MAX_THREADS)()
        self._record = records.Pool(workers=ctypes.addressof(self._workers), sleep_lock=_held_lock(), workers_spin=1)
        self._address, self._others = ctypes.addressof(self._record), OtherPools(self._record)
        self._size, self._growing = 1, threading.RLock()
        self._spare: list[_Scratch] = []  # for callers
        self._scratches: list[_Scratch] = []  # the workers'
        self._main_thread, self._last_brief_job = threading.main_thread().ident, 0.0

    def run(self, nest: int, tensors: tuple[int, ...], scalars: bytes | None, threads: int, cycles: float) -> None:
        """`cycles` is an estimate of the job's length on those threads."""
        if threads > 1 and cycles * threads < _CYCLES_WORTH_WAKING:
            before, self._last_brief_job = self._last_brief_job, time.monotonic()
            if self._last_brief_job - before > _SERIES_SECONDS:  # the workers are asleep, and no more jobs may come
                threads = 1
        if threads > self._size:
            self._grow(threads)
            threads = min(threads, self._size)
        is_main = threading.get_ident() == self._main_thread  # only that one handles signals
        try:
            scratch = self._spare.pop()
        except IndexError:
            scratch = _Scratch()
        team = None
        try:
            if threads > 1:
                team = self._others.before_job(threads, cycles, is_main)
            team_address = team.address if team else 0
            self._run(_packed(nest, *tensors, threads, self._address, is_main, scratch.address, team_address), scalars)
        finally:
            if threads > 1:
                self._others.after_job(team)
            self._spare.append(scratch)

    def _grow(self, size: int) -> None:
        # Where no thread can start, as at exit, the others do its tasks.
        with self._growing, suppress(RuntimeError):
            while self._size < size:
                thread, scratch = self._size, _Scratch()
                self._scratches.append(scratch)
                self._workers[thread].wake_lock, self._workers[thread].scratch = _held_lock(), scratch.address
                self._size += 1  # first, so that Ctrl-C cannot give two workers one lock
                name = f"{WORKER_PREFIX}{thread}"
                threading.Thread(target=self._work, args=(thread,), name=name, daemon=True).start()

    def _work(self, thread: int) -> None:
        self._serve(self._address, thread)


@cache
def shared_pool() -> Pool:
    return Pool()


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=shared_pool.cache_clear)


def _held_lock() -> int:
    lock: int = _new_lock()
    _acquire(lock, 1)
    return lock
