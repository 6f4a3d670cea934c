"""Whole-number division that rounds up."""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from .array_types import Ints

Whole = TypeVar("Whole", int, "Ints")


def ceil_div(a: Whole, b: Whole | int) -> Whole:
    return -(-a // b)


def round_up(a: Whole, multiple: Whole | int) -> Whole:
    return ceil_div(a, multiple) * multiple
