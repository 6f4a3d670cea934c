"""Finds the OpenMP team that is spinning, as torch's does for a while after each call, so that a job can run on it.

A team is never started here, since a forked child that used it would hang. So its threads must first be seen asleep
inside GNU's runtime. A team belongs to one thread, and only the main thread looks for its own.
"""

import ctypes
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from einfold.engines.cpu.kernels import records

from .mappings import Mapping

_TASKS = "/proc/self/task"
_FLAGS_FIELD, _FORKED_WITHOUT_EXEC = 6, 0x40  # of /proc/self/stat, counting from the field after the name
_SHARE_OF_WAITING = 0.05  # of the time, at most, goes into waiting for a team's threads to get a core
# Times are in seconds.
_LEAST_SPIN, _LONGEST_SPIN = 0.001, 0.04  # of GNU's 300,000 turns, on any processor
_FIRST_LOAN, _LONGEST_LOAN = 0.1, 3.2
_FORGIVEN_WAIT = 0.01  # a thread loses its core now and then on any machine, and the workers are slow beside a team
_SURVEY_INTERVAL, _PATIENCE = 0.005, 0.1  # the latter is all that a process ever waits for threads to fall asleep


class Team:
    """The main thread's team in one copy of the runtime. torch, TBLIS and PySCF each bring their own."""

    def __init__(self, path: str, mappings: Sequence[Mapping]) -> None:
        library = ctypes.PyDLL(path, os.RTLD_NOLOAD)
        self._clock = library.omp_get_wtime
        self._clock.restype = ctypes.c_double
        functions = library.GOMP_parallel, library.omp_get_thread_num, self._clock
        self._record = records.Team(*(ctypes.cast(each, ctypes.c_void_p).value for each in functions))
        self.address, self._size = ctypes.addressof(self._record), library.omp_get_max_threads
        self.code = range(mappings[0].addresses.start, mappings[-1].addresses.stop)
        self.members: list[int] = []  # the kernel's ids of its other threads, the oldest first
        self._last_used = self._loan_ends = self._shunned_until = -_LONGEST_SPIN
        self._loan, self._cpu_time = _FIRST_LOAN, 0

    @property
    def is_known(self) -> bool:
        """Whether a parallel region would find all its threads there."""
        size: int = self._size()
        return len(self.members) + 1 >= size

    def lends(self, threads: int, now: float) -> bool:
        """A job sets the team spinning afresh. So loans end, and then it shows whether the program still uses it."""
        idle = now - self._last_used
        if now < self._shunned_until or (now > self._loan_ends and idle < _LONGEST_SPIN):
            return False
        if not threads <= self._size() <= len(self.members) + 1:
            return False
        if idle > _LEAST_SPIN and not self._is_spinning():
            self._loan = _FIRST_LOAN
            return False
        if idle > _LONGEST_SPIN:
            self._loan_ends, self._loan = now + self._loan, min(2 * self._loan, _LONGEST_LOAN)
        return True

    def give_back(self) -> None:
        """A team waits for all its threads. So where other processes want the cores too, the workers do better."""
        self._last_used, done_at, self._record.done_at = time.monotonic(), self._record.done_at, 0
        if done_at and (waited := self._clock() - done_at) > _LEAST_SPIN:  # so one of them had no core
            since = max(self._shunned_until, self._last_used - _FORGIVEN_WAIT / _SHARE_OF_WAITING)
            self._shunned_until = since + min(waited / _SHARE_OF_WAITING, _LONGEST_LOAN)

    def _is_spinning(self) -> bool:
        """The oldest member tells, as it is in a team of any size. Its clock is quicker to read than its state."""
        if not self.members:
            return False
        try:
            before, self._cpu_time = self._cpu_time, time.clock_gettime_ns(_cpu_clock(self.members[0]))
            return before != self._cpu_time and _asleep_at(self.members[0]) is None
        except OSError:  # the team has been dissolved
            self.members = []
            return False


class Teams:
    def __init__(self) -> None:
        self._teams: list[Team] = []
        self._seen: set[int] = set()  # threads that have been seen asleep
        self._next_survey, self._patience, self._links = 0.0, _PATIENCE, 0

    def add(self, path: str, mappings: Sequence[Mapping]) -> None:
        with suppress(OSError, AttributeError):
            if not _was_forked():  # the runtime may be counting on its parent's threads
                self._teams.append(Team(path, mappings))
                self._seen, self._next_survey, self._links = set(), 0.0, 0

    def spinning(self, threads: int) -> Team | None:
        """One that has at least that many threads."""
        if not self._teams:
            return None
        if (now := time.monotonic()) > self._next_survey:
            self._next_survey = now + _SURVEY_INTERVAL
            with suppress(OSError):
                self._survey()
            now = time.monotonic()
        for team in self._teams:
            if team.lends(threads, now):
                return team
        return None

    def _survey(self) -> None:
        """Look at any threads that have started since last time."""
        if all(team.is_known for team in self._teams) or self._links == (links := os.stat(_TASKS).st_nlink):
            return
        self._links, alive = links, set(map(int, os.listdir(_TASKS)))
        self._seen &= alive
        new = alive - self._seen - {thread.native_id or 0 for thread in threading.enumerate()}
        for team in self._teams:
            team.members = [thread for thread in team.members if thread in self._seen]
        start = time.monotonic()
        deadline = start + min(self._patience, _LONGEST_SPIN)
        while (new := {thread for thread in sorted(new) if not self._identify(thread)}) and time.monotonic() < deadline:
            time.sleep(_LEAST_SPIN)
        self._patience -= time.monotonic() - start
        if new:  # they may be asleep another time
            self._links, self._next_survey = 0, time.monotonic() + _PATIENCE

    def _identify(self, thread: int) -> bool:
        """False if the thread is running."""
        with suppress(OSError):
            if (address := _asleep_at(thread)) is None:
                return False
            for team in self._teams:
                if address in team.code:
                    team.members = sorted([*team.members, thread])
        self._seen.add(thread)
        return True


def _asleep_at(thread: int) -> int | None:
    """The address of its next instruction. None if it is running, or waiting for a core."""
    file = os.open(f"{_TASKS}/{thread}/syscall", os.O_RDONLY)
    try:
        state = os.read(file, 256)
    finally:
        os.close(file)
    return None if state.startswith(b"running") else int(state.split()[-1], 16)


def _cpu_clock(thread: int) -> int:
    """What pthread_getcpuclockid gives on Linux."""
    return ~thread << 3 | 6


def _was_forked() -> bool:
    """The kernel knows even of a fork from before einfold was imported."""
    with open("/proc/self/stat", "rb") as file:
        return bool(int(file.read().rpartition(b")")[2].split()[_FLAGS_FIELD]) & _FORKED_WITHOUT_EXEC)
