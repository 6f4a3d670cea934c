"""Those who are told of each Program as it runs, on any thread. With none, a call at most tests the list."""

from collections.abc import Callable

from .program import Program

listeners: list[Callable[[Program], None]] = []


def announce(program: Program) -> None:
    for listener in tuple(listeners):  # one may leave meanwhile
        listener(program)
