"""Comparing with cuTENSOR where it is not installed, through times recorded beside torch's on an H100."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from .csv_reading import positive, rows_of
from .race import Result

PEER = "cutensor"
MAX_DRIFT = 0.15

_KEY_COLUMNS, _TIME_COLUMNS = ("suite", "name", "dtype"), ("torch_us", "cutensor_us")


class Times(NamedTuple):
    torch: float
    cutensor: float


@dataclass(frozen=True)
class RecordedPeers:
    """Seconds by suite, case name and dtype. torch, timed both then and now, is the control."""

    times: Mapping[tuple[str, ...], Times]

    @classmethod
    def read(cls, path: Path) -> Self:
        times = {}
        with rows_of(path, _KEY_COLUMNS + _TIME_COLUMNS) as rows:
            for row in rows:
                key = tuple(row[name].strip() for name in _KEY_COLUMNS)
                times[key] = Times(*(positive(row, name) / 1e6 for name in _TIME_COLUMNS))
        return cls(times)

    def drift(self, result: Result) -> float | None:
        """How much slower torch is now than it was then, as a fraction. None if either time is missing."""
        then = self._times_of(result)
        return result.peers["torch"] / then.torch - 1 if then and "torch" in result.peers else None

    def has_drifted(self, result: Result) -> bool:
        return abs(self.drift(result) or 0) > MAX_DRIFT

    def applied_to(self, result: Result) -> Result:
        """Add cuTENSOR as a peer: its recorded time, scaled as torch's has changed."""
        if not result.passed:
            return result
        then, drift = self._times_of(result), self.drift(result)
        if then is None or drift is None:
            return replace(result, notes=(*result.notes, "no recorded time applies"))
        flags = (f"torch is {drift:+.0%} off its recorded time",) if self.has_drifted(result) else ()
        return replace(result, peers={**result.peers, PEER: then.cutensor * (1 + drift)}, notes=result.notes + flags)

    def _times_of(self, result: Result) -> Times | None:
        return self.times.get((result.case.suite, result.case.name, result.case.dtype.name))
