"""Reading a CSV file of times. An error names the file and the line."""

import csv
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from .suite import read_text


@contextmanager
def rows_of(path: Path, columns: Sequence[str]) -> Iterator["csv.DictReader[str]"]:
    """The file must have these columns. A ValueError in the block is blamed on the row that was read last."""
    text = read_text(path)
    table = text.lstrip()
    rows = csv.DictReader(io.StringIO(table), restval="")
    try:
        if missing := [name for name in columns if name not in (rows.fieldnames or ())]:
            raise ValueError(f"the header must be comma-separated and name {', '.join(missing)}.")
        yield rows
    except (ValueError, csv.Error) as error:
        blank_lines = text.count("\n", 0, len(text) - len(table))
        raise ValueError(f"{path}:{blank_lines + max(rows.reader.line_num, 1)}: {error}") from None


def positive(row: Mapping[str, str], column: str) -> float:
    with suppress(ValueError):
        if 0 < (value := float(row[column])) < math.inf:
            return value
    raise ValueError(f"{column} must be a positive number, not {row[column]!r}.")
