"""Reading suites, which are files of one JSON case a line, and choosing cases from them."""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..dtypes import DType
from .case import Case, dtype_named

BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parent / "suites").glob("*.jsonl"))}

_FIELDS = {"name": str, "eq": str, "extents": dict, "dtype": str}
_OPTIONAL_FIELDS = {
    "group": str,
    "b_dtype": str,
    "out_dtype": str,
    "scales": str,
    "bias": bool,
    "activation": str,
    "precision": str,
}
_JSON_NAMES = {str: "string", dict: "object", bool: "boolean"}


def select(
    sources: Iterable[str], *, patterns: Sequence[str] = (), dtypes: Sequence[str] = (), quick: bool = False
) -> list[Case]:
    """The cases of the suites whose names match a pattern, once in each of `dtypes`; `quick` keeps two a suite."""
    overrides = dict.fromkeys(map(dtype_named, dtypes))
    suites = [read(source) for source in dict.fromkeys(sources)]
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for cases in suites for case in cases):
            raise ValueError(f"no case is named {pattern!r}. A pattern matches the whole name; * stands for any text.")
    chosen: list[Case] = []
    for cases in suites:
        if patterns:
            cases = [case for case in cases if any(fnmatchcase(case.name, pattern) for pattern in patterns)]
        if quick and len(cases) > 2:
            cases = [cases[0], cases[len(cases) // 2]]
        chosen += _in_types(cases, overrides) if overrides else cases
    if not chosen:
        raise ValueError(f"none of these cases has an epilogue that suits {', '.join(map(str, overrides))}.")
    return chosen


def read(source: str | Path) -> list[Case]:
    """The cases of a built-in suite or of a file. A bad line raises ValueError, with the file and line number."""
    path = BUILT_IN.get(str(source).lower(), Path(source))
    if not path.exists():
        raise ValueError(f"{source} is neither a file nor one of the suites {', '.join(BUILT_IN)}.")
    cases = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        try:
            if line.strip():
                cases.append(_parse(line, path.stem))
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}:{number}:{error.colno}: a line must be one JSON object. {error.msg}.") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}:{number}: {error}") from None
    if not cases:
        raise ValueError(f"{path} holds no cases.")
    return cases


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _in_types(cases: Sequence[Case], dtypes: Iterable[DType]) -> list[Case]:
    return [
        replace(case, dtype=dtype, b_dtype=None, out_dtype=None)
        for dtype in dtypes
        for case in cases
        if case.epilogue_suits(dtype)
    ]


def _parse(line: str, suite: str) -> Case:
    record = json.loads(line)
    if not isinstance(record, dict):
        raise ValueError("a line must be one JSON object.")
    given = {field: kind for field, kind in _OPTIONAL_FIELDS.items() if record.get(field) is not None}
    for field, kind in (_FIELDS | given).items():
        if not isinstance(record.get(field), kind):
            raise ValueError(f"a case needs {field!r}, as a JSON {_JSON_NAMES[kind]}.")
    name, group = _one_line(record["name"]), _one_line(record.get("group") or "")
    if not name:
        raise ValueError("a case's 'name' must not be empty.")
    equation = "".join(record["eq"].split())
    extents = {label: _whole(extent) for label, extent in record["extents"].items()}
    options: dict[str, Any] = {field: record[field] for field in given if field != "group"}
    options |= {field: dtype_named(record[field]) for field in ("b_dtype", "out_dtype") if field in given}
    return Case(name, equation, extents, dtype_named(record["dtype"]), suite, group, **options)


def _one_line(text: str) -> str:
    text = " ".join(text.split())
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError(f"{text!r} is not printable text.")
    return text


def _whole(number: Any) -> Any:
    """JSON has one kind of number, so 4096.0 and 5e5 are integers too."""
    return int(number) if isinstance(number, float) and number.is_integer() else number
