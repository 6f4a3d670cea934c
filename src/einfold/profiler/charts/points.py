"""What a picture shows of each case, from results or from a saved CSV."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..race import Result, Status
from ..suite import read_text

_COLUMNS = ("suite", "group", "name", "dtype", "status", "device", "einfold_us", "floor_us", "tflops", "gb_per_s")
_PEER_COLUMN = re.compile(r"(?!(?:einfold|plain|floor)_us$)(.+?)(_recorded)?_us")


@dataclass(frozen=True)
class Point:
    """A case that passed. Times are in seconds."""

    suite: str
    group: str
    name: str
    dtype: str
    seconds: float
    floor: float
    flops: float
    bytes: float
    peers: Mapping[str, float]

    @property
    def intensity(self) -> float:
        return self.flops / self.bytes

    @property
    def speedup(self) -> float:
        """For a case that has a peer."""
        return min(self.peers.values()) / self.seconds


@dataclass(frozen=True)
class Measurements:
    device: str
    points: Sequence[Point]
    left_out: int  # the cases that have no time
    recorded: Sequence[str]

    @classmethod
    def of(cls, results: Sequence[Result], device: str, recorded: Sequence[str]) -> Self:
        points = []
        for result in results:
            if result.passed and result.seconds and result.floor:
                case, problem = result.case, result.case.problem
                names = case.suite, case.group, case.name, case.dtype.name
                points.append(Point(*names, result.seconds, result.floor, problem.flops, problem.bytes, result.peers))
        return cls(device, points, len(results) - len(points), recorded)

    @classmethod
    def read(cls, paths: Iterable[Path]) -> Self:
        points, count, devices, recorded = [], 0, set(), set()
        for path in paths:
            rows = csv.DictReader(io.StringIO(read_text(path).lstrip()), restval="")
            try:
                columns = rows.fieldnames or ()
                if missing := [name for name in _COLUMNS if name not in columns]:
                    raise ValueError(f"the header must be comma-separated and name {', '.join(missing)}.")
                peers = list(filter(None, map(_PEER_COLUMN.fullmatch, columns)))
                recorded |= {peer[1] for peer in peers if peer[2]}
                for row in (row for row in rows if row["status"].strip()):
                    count += 1
                    devices.add(row["device"])
                    if row["status"].strip().lower() == Status.OK:
                        points.append(_point(row, {peer[1]: peer[0] for peer in peers}))
            except (ValueError, csv.Error) as error:
                raise ValueError(f"{path}:{max(rows.line_num, 1)}: {error}") from None
        if len(devices) != 1:
            raise ValueError(
                f"a picture needs rows from one device, not from {' and '.join(sorted(devices)) or 'none'}."
            )
        return cls(devices.pop(), points, count - len(points), sorted(recorded))


def _point(row: Mapping[str, str], peer_columns: Mapping[str, str]) -> Point:
    suite, group, name, dtype = (re.sub(r"^'(?=[=+@-])", "", row[column]) for column in _COLUMNS[:4])
    seconds, floor = (_positive(row, column) / 1e6 for column in ("einfold_us", "floor_us"))
    flops, traffic = _positive(row, "tflops") * 1e12 * seconds, _positive(row, "gb_per_s") * 1e9 * seconds
    peers = {peer: _positive(row, column) / 1e6 for peer, column in peer_columns.items() if row[column].strip()}
    return Point(suite, group, name, dtype.lower(), seconds, floor, flops, traffic, peers)


def _positive(row: Mapping[str, str], column: str) -> float:
    with suppress(ValueError):
        if 0 < (value := float(row[column])) < math.inf:
            return value
    raise ValueError(f"{column} must be a positive number, not {row[column]!r}.")
