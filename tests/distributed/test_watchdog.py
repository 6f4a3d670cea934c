"""The board and its watchdog, which need no GPU. The test plays the streams' part."""

import time
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

import pytest
import torch.distributed as dist

from einfold.distributed.board import HEALTHY, Board
from einfold.distributed.watchdog import Watchdog, patience

NOW, NEVER = timedelta(0), timedelta(hours=1)


def wait_until(condition):
    for _ in range(60_000):
        if condition():
            return
        time.sleep(0.001)
    pytest.fail("It never happened.")


def test_a_late_call_ends_every_ranks_waits_and_later_calls_raise(caplog):
    board = Board(bytearray(Board.size_for(3)), 3)
    words, impatient, patient = board.words, Watchdog(board, 0), Watchdog(board, 1)
    assert [patient.watch(71, NEVER), patient.watch(72, NEVER), impatient.watch(71, NOW)] == [1, 2, 1]

    wait_until(lambda: words[board.landed(2, at=0)] == words[board.ready(2, at=1)] == 71)
    assert not words[HEALTHY]
    assert "rank 2 has not made it" in caplog.text
    words[board.finished(0)] = words[board.finished(1)] = 1
    wait_until(lambda: words[board.landed(1, at=1)] == 72)
    words[board.finished(1)] = 2

    assert not words[board.flags(2)].any()
    with pytest.raises(dist.DistBackendError, match="timeout"):
        Watchdog(board, 2).watch(71, NEVER)


def test_a_call_that_has_finished_is_not_late():
    board = Board(bytearray(Board.size_for(2)), 2)
    watchdog = Watchdog(board, 0)
    board.words[board.finished(0)] = 1
    watchdog.watch(71, NOW)
    wait_until(lambda: not watchdog._unfinished)
    assert watchdog.watch(72, NEVER) == 2
    board.words[board.finished(0)] = 2


@pytest.mark.parametrize(("timeout", "seconds"), [(600, 540), (5, 4), (2, 1), (1, 0.5)])
def test_a_short_timeout_too_leaves_time_for_the_failure_to_arrive(timeout, seconds):
    assert patience(timedelta(seconds=timeout)) == seconds


def pin_a_note(group, name):
    board = Board.shared(name, group.rank(), 3, lambda: dist.barrier(group))
    board.words[board.called(group.rank())] = 10 + group.rank()
    dist.barrier(group)
    return [board.words[board.called(rank)] for rank in range(3)]


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs /dev/shm")
def test_processes_share_a_board_and_leave_no_file(pool):
    name = f"einfold-test-{uuid4().hex}"
    assert pool.run(3, pin_a_note, name) == [[10, 11, 12]] * 3
    assert not Path("/dev/shm", name).exists()


def test_other_waits_are_ended_only_after_the_board_is_given_up():
    board, health = Board(bytearray(Board.size_for(1)), 1), []
    Watchdog(board, 0, lambda: health.append(board.words[HEALTHY])).watch(0, NOW)
    wait_until(lambda: health)
    board.words[board.finished(0)] = 1
    assert health == [0]
