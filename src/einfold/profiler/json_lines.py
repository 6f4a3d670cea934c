"""Reads files with a JSON object on each line, as people write them. Suites and traces are such files."""

import json
import re
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from einfold.core.dtypes import DType
from einfold.core.json_objects import without_repeats

from .case import dtype_named

MAX_CHARACTERS = 10**8  # about a million lines
MAX_LINE_CHARACTERS = 20_000  # the strides of six tensors of 64 modes take 6,000
_LISTS_OF_BLOCKS = re.compile(r'"[ab]_blocks"\s*:[][\s\d,.+-]*', re.IGNORECASE)  # they do not count toward that

Fields = dict[str, Any]
Reader = Callable[[str, Any], Any]  # takes a field's name and its JSON value
_Item = TypeVar("_Item")

_JSON_NAMES = {str: "string", dict: "object", list: "array", bool: "boolean"}
_LIKE_A_TYPO = 0.7  # by difflib's measure: "btea" is 0.75 like "beta", and "batch" 0.44


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            content = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(content) > MAX_CHARACTERS:
        raise ValueError(f"{path} is too long: the limit is {MAX_CHARACTERS:,} characters.")
    return content


def items_in(
    path: Path, lines: Iterable[str], make: Callable[[Fields], _Item], first_number: int = 1
) -> Iterator[_Item]:
    """What `make` makes of each line's fields. A bad line raises ValueError, with the file and line number."""
    for number, line in enumerate(lines, first_number):
        try:
            if line.strip():
                yield make(_fields_of(line))
        except json.JSONDecodeError as error:
            cause = re.sub("( starting)? at$", "", error.msg)  # json would go on with the position
            raise ValueError(f"{path}:{number}:{error.colno}: a line must be one JSON object. {cause}.") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}:{number}: {error}") from None


def is_of_a_trace(fields: Fields) -> bool:
    """A suite's line may have any notes, but a dense one always has extents."""
    return "extents" not in fields and not fields.keys().isdisjoint(("shapes", "left_out"))


def read_fields(
    given: Fields, readers: Mapping[str, Reader], required: Collection[str], spelled: Collection[str]
) -> Fields:
    """Unknown fields are the user's own notes, unless they look like one of those that are `spelled`."""
    for name in given.keys() - readers.keys():
        _refuse_typo(name, spelled)
    return {name: read(name, given.get(name)) for name, read in readers.items() if name in given or name in required}


def require(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"the line needs {name!r}, as a JSON {_JSON_NAMES[kind]}.")
    return value


def text(name: str, value: Any) -> str:
    words = " ".join(require(name, value, str).split())
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in words):
        raise ValueError(f"{words!r:.80} is not printable text.")
    return words


def labels(name: str, value: Any) -> str:
    return "".join(require(name, value, str).split())


def choice(name: str, value: Any) -> str:
    return text(name, value).lower()


def dtype(name: str, value: Any) -> DType:
    return dtype_named(require(name, value, str))


def whole(number: Any) -> Any:
    """JSON has one kind of number, so 4096.0 and 5e5 are integers too."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def in_lower_case(record: Fields) -> Fields:
    return without_repeats([(key.strip().lower(), value) for key, value in record.items()])


def _fields_of(line: str) -> Fields:
    if len(line) > MAX_LINE_CHARACTERS and (length := len(_LISTS_OF_BLOCKS.sub("", line))) > MAX_LINE_CHARACTERS:
        raise ValueError(f"a line can have at most {MAX_LINE_CHARACTERS:,} characters, not {length:,}.")
    try:
        record = json.loads(line, object_pairs_hook=without_repeats, parse_int=_integer)
    except RecursionError:
        raise ValueError("the line is nested too deeply.") from None
    if not isinstance(record, dict):
        raise ValueError("a line must be one JSON object.")
    return {name: value for name, value in in_lower_case(record).items() if value is not None}


def _integer(digits: str) -> float:
    """Python refuses to read thousands of digits as an integer. No field takes so many, and each says so itself."""
    return int(digits) if len(digits) <= sys.float_info.max_10_exp else float(digits)


def _refuse_typo(name: str, fields: Collection[str]) -> None:
    def normalised(field: str) -> str:
        return "".join(sorted(re.findall("[a-z]+", field)))

    def is_short_for(short: str, long: str) -> bool:
        return len(short) > 3 and long.isalpha() and long.startswith(short)

    known = {normalised(field): field for field in fields}
    alike = [known[each] for each in get_close_matches(normalised(name), known, cutoff=_LIKE_A_TYPO)]
    alike += [field for field in fields if is_short_for(name, field) or is_short_for(field, name)]
    if alike:
        raise ValueError(f"{name!r:.40} is not a field. Did you mean {alike[0]!r}? If not, give it another name.")
