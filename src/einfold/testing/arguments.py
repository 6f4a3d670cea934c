"""Checks of the numbers that callers pass."""

import math
from numbers import Integral


def check_count(name: str, count: int, least: int) -> None:
    if not isinstance(count, Integral) or count < least:
        raise ValueError(f"{name} must be an integer, {least} or more, not {count!r}.")


def check_size(name: str, size: float) -> float:
    if not 0 <= size < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {size!r}.")
    return float(size)
