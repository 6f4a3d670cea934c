"""What a picture shows of each case, from results or from a saved CSV."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..csv_reading import positive, rows_of
from ..race import Result, Status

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
            with rows_of(path, _COLUMNS) as rows:
                peers = list(filter(None, map(_PEER_COLUMN.fullmatch, rows.fieldnames or ())))
                recorded |= {peer[1] for peer in peers if peer[2]}
                for row in (row for row in rows if row["status"].strip()):
                    count += 1
                    devices.add(row["device"])
                    if row["status"].strip().lower() == Status.OK:
                        points.append(_point(row, {peer[1]: peer[0] for peer in peers}))
        if len(devices) != 1:
            raise ValueError(
                f"a picture needs rows from one device, not from {' and '.join(sorted(devices)) or 'none'}."
            )
        return cls(devices.pop(), points, count - len(points), sorted(recorded))


def _point(row: Mapping[str, str], peer_columns: Mapping[str, str]) -> Point:
    suite, group, name, dtype = (re.sub(r"^'(?=[=+@-])", "", row[column]) for column in _COLUMNS[:4])
    seconds, floor = (positive(row, column) / 1e6 for column in ("einfold_us", "floor_us"))
    flops, traffic = positive(row, "tflops") * 1e12 * seconds, positive(row, "gb_per_s") * 1e9 * seconds
    peers = {peer: positive(row, column) / 1e6 for peer, column in peer_columns.items() if row[column].strip()}
    return Point(suite, group, name, dtype.lower(), seconds, floor, flops, traffic, peers)
