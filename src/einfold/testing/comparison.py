"""What a comparison found."""

import math
from dataclasses import dataclass

Index = tuple[int, ...]


@dataclass(frozen=True)
class Comparison:
    """An element's difference is `|actual - expected|`, and its error is that over `atol + rtol * |expected|`.

    An error above 1 is wrong. It is infinite for a NaN or an Inf that is not matched, and for any difference where the
    tolerance is 0. An index is that of the first such element, and None for empty arrays.
    """

    elements: int
    rtol: float
    atol: float
    wrong_elements: int = 0
    non_finite: int = 0  # the wrong elements whose difference is not finite. They are not in the next three fields.
    mean_difference: float = 0.0
    max_difference: float = 0.0
    max_difference_index: Index | None = None
    worst_error: float = 0.0
    worst_index: Index | None = None
    worst_actual: complex | None = None
    worst_expected: complex | None = None

    @property
    def passed(self) -> bool:
        return self.wrong_elements == 0

    @property
    def wrong_share(self) -> float:
        return self.wrong_elements / max(self.elements, 1)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        limit = f"within rtol={self.rtol:.3g}, atol={self.atol:.3g}" if self.rtol or self.atol else "equal"
        if self.passed:
            lines = [f"All {self.elements:,} elements are {limit}."]
        else:
            share = f"{100 * self.wrong_share:.3g}%"
            lines = [f"{self.wrong_elements:,} of {self.elements:,} elements ({share}) are not {limit}."]
        if self.worst_error:
            times = f": {self.worst_error:.3g} times the tolerance" if math.isfinite(self.worst_error) else ""
            lines.append(f"The worst, at {self.worst_index}, is {self.worst_actual} for {self.worst_expected}{times}.")
        if self.non_finite:
            lines.append(f"In {self.non_finite:,}, a NaN or an Inf is not matched.")
        if self.max_difference:
            lines.append(
                f"The mean difference is {self.mean_difference:.3g}, "
                f"and the largest {self.max_difference:.3g}, at {self.max_difference_index}."
            )
        return "\n".join(lines)
