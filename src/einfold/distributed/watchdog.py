"""A time limit for calls that wait on a GPU's streams, which have none of their own."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from torch.distributed import DistBackendError

from .board import HEALTHY, Board

_SECONDS_TO_FAIL = 1.0  # for the failure to reach the caller, within the timeout
_POLL_SECONDS = 0.02


class _Call(NamedTuple):
    number: int
    token: int
    deadline: float


def patience(timeout: timedelta) -> float:
    """The seconds that a call may take."""
    seconds = timeout.total_seconds()
    return max(min(0.9 * seconds, seconds - _SECONDS_TO_FAIL), seconds / 2)


class Watchdog:
    """Gives up the board when a call is late, and then ends this rank's waits. It makes no CUDA call.

    `end_other_waits` is for those that are not on the board's flags.
    """

    def __init__(self, board: Board, rank: int, end_other_waits: Callable[[], None] = lambda: None) -> None:
        self._board, self._rank, self._words, self._end_other_waits = board, rank, board.words, end_other_waits
        self._unfinished: deque[_Call] = deque()
        self._lock = threading.Lock()
        self._failure: str | None = None

    def watch(self, token: int, timeout: timedelta) -> int:
        """Start the clock for a call. Its stream is to report the number that this returns as finished."""
        self.require_health()
        called = self._board.called(self._rank)
        self._words[called] = number = int(self._words[called]) + 1
        with self._lock:
            if not self._unfinished:
                threading.Thread(target=self._patrol, name="einfold watchdog", daemon=True).start()
            self._unfinished.append(_Call(number, token, time.monotonic() + patience(timeout)))
        return number

    def require_health(self) -> None:
        if not self._words[HEALTHY]:
            raise DistBackendError(self._failure or self._explain(int(self._words[self._board.called(self._rank)])))

    def _patrol(self) -> None:
        while call := self._oldest_unfinished():
            if not self._failure and (time.monotonic() > call.deadline or not self._words[HEALTHY]):
                self._words[HEALTHY] = 0  # before any wait ends, so that no rank trusts what this one goes on to send
                self._failure = self._explain(call.number)
                logging.getLogger("einfold.distributed").error(self._failure)
                self._end_other_waits()
            if self._failure:  # again and again, since a live peer may overwrite a flag
                self._words[self._board.flags(self._rank)] = call.token

    def _oldest_unfinished(self) -> _Call | None:
        time.sleep(_POLL_SECONDS)
        with self._lock:
            while self._unfinished and self._unfinished[0].number <= self._words[self._board.finished(self._rank)]:
                self._unfinished.popleft()
            return self._unfinished[0] if self._unfinished else None

    def _explain(self, number: int) -> str:
        absent = [str(rank) for rank in range(self._board.ranks) if self._words[self._board.called(rank)] < number]
        cause = (
            f"rank {', '.join(absent)} has not made it" if absent else "a rank has died, stalled or made another call"
        )
        return (
            f"A distributed product could not finish within its process group's timeout: {cause}. "
            "So that no unfinished result is read, CUDA fails on every rank that waits for it."
        )
