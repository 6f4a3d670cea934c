"""Reading saved times, as `bench --csv` writes them or as a spreadsheet or an editor leaves them.

Anything ambiguous raises ValueError, with the file and the line. No row, and no column of numbers, is dropped silently.
"""

import csv
import io
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from .case import dtype_named
from .harness import Result, Status
from .json_lines import read_text

# The columns of `Report.csv_row`, but for the peers'.
_TEXT_COLUMNS = ("suite", "group", "name", "dtype", "status", "eq", "extents", "device", "notes")
_NUMBER_COLUMNS = (
    *("einfold_us", "plain_us", "floor_us"),
    *("speedup", "share_of_floor", "tflops", "gb_per_s", "error", "peak_gb_per_s"),
)
_DELIMITERS = ",;\t"
_PEER_COLUMN = re.compile(r"(.+?)(_recorded)?_us")

_DRAWN_COLUMNS = ("suite", "group", "name", "dtype", "status", "device", "einfold_us", "floor_us", "tflops", "gb_per_s")


@dataclass(frozen=True)
class SavedRow:
    place: str  # the file and the line
    cells: Mapping[str, str]
    marks: Collection[str]  # the file's decimal marks

    def error(self, complaint: object) -> ValueError:
        return ValueError(f"{self.place}: {complaint}")

    def text(self, column: str) -> str:
        if not self.cells[column]:
            raise self.error(f"{column} is empty. Each row below the header must be one case.")
        return self.cells[column]

    def dtype(self) -> str:
        name = self.text("dtype")
        try:
            return dtype_named(name).name
        except ValueError as error:
            raise self.error(error) from None

    def positive(self, column: str) -> float:
        """A number such as 1,234 is refused unless the file's only decimal mark is the comma."""
        text = self.text(column)
        readings, mark = _readings(text), "," if "," in text else "."
        if len(set(readings.values())) > 1 and set(self.marks) != {mark}:
            small, large = sorted(readings.values(), key=abs)
            advice = f"Write {text}0 for the one, or {large:g} for the other."
            raise self.error(f"{column} {text!r} may mean {small:g} or {large:g}. {advice}")
        value = readings.get(mark, next(iter(readings.values()), 0))
        if not 0 < value < math.inf:
            raise self.error(f"{column} must be a positive number, not {text!r:.40}.")
        return value


class _Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


def read_table(path: Path, required: Sequence[str]) -> tuple[list[SavedRow], dict[str, str]]:
    """The rows, and each peer's column. The file must have the required columns, and a row."""
    lines = io.StringIO(read_text(path)).readlines()
    header = _find_header(path, lines, required)
    records = dict(_records(path, lines, header, required))
    if not records:
        raise ValueError(f"{path} has no rows below its header.")
    _check_widths(path, header, records)
    padded = [(cells + [""] * len(header.columns))[: len(header.columns)] for cells in records.values()]
    columns = list(zip(header.columns, zip(*padded, strict=True), strict=True))
    peers = _peers(f"{path}:{header.line}", columns)
    numeric = {*_NUMBER_COLUMNS, *peers.values()}
    numbers = (_readings(cell) for name, cells in columns if name in numeric for cell in cells)
    marks = {mark for readings in numbers if len(readings) == 1 for mark in readings}  # from the unambiguous ones
    if not marks and header.delimiter != ";":  # where semicolons part the cells, a point often marks thousands
        marks = {"."}
    rows = [
        SavedRow(f"{path}:{line}", dict(zip(header.columns, cells, strict=True)), marks)
        for line, cells in zip(records, padded, strict=True)
    ]
    return rows, peers


def _column_name(cell: str) -> str:
    """As `bench` names it: `NumPy (µs)` is `numpy_us`."""
    return "_".join(re.findall(r"[^\W_]+", cell.casefold().replace("\N{GREEK SMALL LETTER MU}", "u")))


def _cells_of(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):  # a title may be any text
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return []


def _find_header(path: Path, lines: Sequence[str], required: Sequence[str]) -> _Header:
    """It is the first line that has every column. The lines above it are a title."""
    nearest, missing = 0, list(required)
    for line, text in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            columns = list(map(_column_name, _cells_of(text, delimiter)))
            if not (absent := [name for name in required if name not in columns]):
                header = _Header(line, delimiter, columns)
                _check_title(path, lines[: line - 1], header, required)
                return header
            if len(absent) < len(missing):
                nearest, missing = line, absent
    if len(required) - len(missing) > 1:
        raise ValueError(f"{path}:{nearest}: the header has no column {', '.join(missing)}.")
    raise ValueError(f"{path} has no header: no line names {', '.join(required)} between commas, semicolons or tabs.")


def _check_title(path: Path, title: Sequence[str], header: _Header, required: Sequence[str]) -> None:
    """Sorting a sheet can move its header down among the rows."""
    for line, text in enumerate(title, 1):
        if sum(bool(cell.strip()) for cell in _cells_of(text, header.delimiter)) >= min(len(required), 6):
            raise ValueError(f"{path}:{line}: this row is above the header, which is on line {header.line}.")


def _records(
    path: Path, lines: Sequence[str], header: _Header, required: Sequence[str]
) -> Iterator[tuple[int, list[str]]]:
    """The line and the cells of each row that is not empty. Files that were joined repeat their header."""
    # Only a strict reader notices a quote that is never closed, but it takes no spaces after one that is.
    body = (re.sub(rf'" +(?={header.delimiter}|$)', '"', line) for line in lines[header.line :])
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for record in reader:
            names = list(map(_column_name, record))
            if set(required) <= set(names):
                if names != header.columns:
                    raise ValueError(f"{path}:{line}: a second header has other columns. Save it as another file.")
            elif any(cell.strip(f"{_DELIMITERS} \xa0") for cell in record):
                yield line, [re.sub(r"^'(?=[=+@-])", "", cell.strip()) for cell in record]  # as CsvWriter adds
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}:{line}: a quote is not closed at the end of its cell ({error}).") from None


def _check_widths(path: Path, header: _Header, records: Mapping[int, Sequence[str]]) -> None:
    """A cell too many moves the others into the wrong columns. Empty ones at the end of every row move nothing."""
    width, shortest = len(header.columns), min(map(len, records.values()))
    for line, cells in records.items():
        if len(cells) > max(width, shortest) or any(cells[width:]):
            raise ValueError(
                f"{path}:{line}: the row has {len(cells)} cells, and the header {width}. "
                f"A cell that holds {header.delimiter!r} needs quotes."
            )


def _peers(place: str, columns: Sequence[tuple[str, Sequence[str]]]) -> dict[str, str]:
    """Every other column must be known, or hold no numbers: it could be a peer's under another name."""
    names = [name for name, _ in columns]
    peers: dict[str, str] = {}
    for position, (name, cells) in enumerate(columns, 1):
        if name and names.count(name) > 1:
            raise ValueError(f"{place}: there are two columns {name!r:.40}.")
        if name in (*_TEXT_COLUMNS, *_NUMBER_COLUMNS):
            continue
        if match := _PEER_COLUMN.fullmatch(name):
            if match[1] in peers:
                raise ValueError(f"{place}: {peers[match[1]]} and {name} are times of the same peer.")
            peers[match[1]] = name
        elif position == 1 and not name and all(map(str.isdecimal, cells)):
            continue  # the rows' numbers, as pandas and R write them
        elif any(_readings(re.sub(r"\s?\w?s$", "", cell)) for cell in cells):  # with or without a unit of time
            raise ValueError(
                f"{place}: column {position}, {name!r:.40}, holds numbers but is not known. "
                "A peer's times are microseconds, in a column such as numpy_us. Rename it or delete it."
            )
    return peers


def _number_pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}'\s][0-9]{{3}})+"
    return re.compile(rf"([+-]?(?:{whole}|(?=[{mark}][0-9])))(?:[{mark}]([0-9]*))?([eE][+-]?[0-9]+)?")


_BY_DECIMAL_MARK = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def _readings(text: str) -> dict[str, float]:
    """A number's value under each decimal mark. "1,234" has two, "0,5" has one, and other text has none."""
    return {
        mark: float(f"{re.sub('[^0-9+-]', '', match[1])}.{match[2] or 0}{match[3] or ''}")
        for mark, pattern in _BY_DECIMAL_MARK.items()
        if (match := pattern.fullmatch(text))
    }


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
    """What a picture shows, from saved files or from the results of this process."""

    device: str
    points: Sequence[Point]
    left_out: int  # the cases that have no time
    recorded: Sequence[str]
    bandwidth: float | None = None  # the highest that was saved

    @classmethod
    def of(cls, results: Sequence[Result], device: str, recorded: Sequence[str]) -> Self:
        points = []
        for result in results:
            if result.passed and result.seconds and result.floor:
                case = result.case
                names = case.suite, case.group, case.name, case.dtype.name
                points.append(Point(*names, result.seconds, result.floor, case.flops, case.bytes, result.peers))
        return cls(device, points, len(results) - len(points), recorded)

    @classmethod
    def read(cls, paths: Iterable[Path]) -> Self:
        points, count, recorded, bandwidths = [], 0, set(), []
        devices: dict[str, SavedRow] = {}
        for path in paths:
            rows, peers = read_table(path, _DRAWN_COLUMNS)
            count += len(rows)
            recorded |= {peer for peer, column in peers.items() if column.endswith("_recorded_us")}
            for row in rows:
                if (status := row.text("status")).lower() not in list(Status):
                    raise row.error(f"status {status!r:.40} is not one of {', '.join(Status)}.")
                if status.lower() == Status.OK:
                    points.append(_point(row, peers))
                devices.setdefault(row.text("device").casefold(), row)
                if row.cells.get("peak_gb_per_s"):
                    bandwidths.append(row.positive("peak_gb_per_s") * 1e9)
        if not devices:
            raise ValueError("a picture needs at least one CSV file.")
        first, *others = devices.values()
        if others:
            names = " and ".join(sorted(row.text("device") for row in devices.values()))
            raise others[0].error(f"a picture needs rows from one device, not from {names}.")
        return cls(first.text("device"), points, count - len(points), sorted(recorded), max(bandwidths, default=None))


def _point(row: SavedRow, peer_columns: Mapping[str, str]) -> Point:
    names = row.cells["suite"], row.cells["group"], row.text("name"), row.dtype()
    seconds, floor = (row.positive(column) / 1e6 for column in ("einfold_us", "floor_us"))
    flops, traffic = row.positive("tflops") * 1e12 * seconds, row.positive("gb_per_s") * 1e9 * seconds
    peers = {peer: row.positive(column) / 1e6 for peer, column in peer_columns.items() if row.cells[column]}
    return Point(*names, seconds, floor, flops, traffic, peers)
