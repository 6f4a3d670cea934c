"""Rounding of whole numbers."""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from .array_types import Ints

Whole = TypeVar("Whole", int, "Ints")


def ceil_div(a: Whole, b: Whole | int) -> Whole:
    return -(-a // b)


def round_up(a: Whole, multiple: Whole | int) -> Whole:
    return ceil_div(a, multiple) * multiple


def floor_power_of_two(number: int) -> int:
    """The largest that is no greater than the number, and 1 for 0."""
    return 1 << (number or 1).bit_length() - 1
