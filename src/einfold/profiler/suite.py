"""Suites: reading and writing them, and choosing and shrinking cases. docs/suites.md describes the format."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, replace
from fnmatch import fnmatchcase
from math import prod
from os.path import isfile
from pathlib import Path
from typing import Any

from einfold.core.dtypes import DType
from einfold.core.problem import Role
from einfold.core.rounding import ceil_div
from einfold.core.sparse.problem import SPARSE_TYPES

from . import json_lines, trace
from .case import DTYPE_FIELDS, BlockShape, Case, dtype_named
from .json_lines import Fields, Reader, in_lower_case, items_in, read_fields, read_text, require, whole
from .routing import Routing
from .sparse_case import AnyCase, Key, SparseCase

BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parent / "suites").glob("*.jsonl"))}
WITH_GROUPS_OR_SCALES = ("grouped", "scaled", "weights")
DENSE = [name for name in BUILT_IN if name not in (*WITH_GROUPS_OR_SCALES, "blocks")]

_REQUIRED = ("name", "eq", "extents", "dtype")
_GRAIN = 8  # steps of this many elements leave an aligned extent or stride aligned, and an odd one odd


def select(
    sources: Iterable[str], *, patterns: Sequence[str] = (), dtypes: Sequence[str] = (), quick: bool = False
) -> list[AnyCase]:
    """The cases of the suites whose names match a pattern, once in each of `dtypes`; `quick` keeps two a suite."""
    overrides = dict.fromkeys(map(dtype_named, dtypes))
    suites = [read(source) for source in dict.fromkeys(sources)]
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for cases in suites for case in cases):
            raise ValueError(f"no case is named {pattern!r}. A pattern matches the whole name; * stands for any text.")
    chosen: list[AnyCase] = []
    for cases in suites:
        if patterns:
            cases = [case for case in cases if any(fnmatchcase(case.name, pattern) for pattern in patterns)]
        if quick and len(cases) > 2:
            cases = [cases[0], cases[len(cases) // 2]]
        if overrides:
            cases = [_in_type(case, dtype) for dtype in overrides for case in cases if _suits(case, dtype)]
        chosen += cases
    if not chosen:
        wanted, possible = (", ".join(map(str, types)) for types in (overrides, SPARSE_TYPES))
        if all(isinstance(case, SparseCase) for cases in suites for case in cases):
            raise ValueError(f"block-sparse cases run in {possible}, and not in {wanted}.")
        raise ValueError(f"none of these cases has an epilogue that suits {wanted}.")
    return chosen


def dense(cases: Iterable[AnyCase], command: str) -> list[Case]:
    """For a command that takes no block-sparse case."""
    found = []
    for case in cases:
        if isinstance(case, SparseCase):
            raise ValueError(f"{command} takes no block-sparse case, such as {case.name:.80} of {case.suite}.")
        found.append(case)
    return found


def _suits(case: AnyCase, dtype: DType) -> bool:
    return dtype in SPARSE_TYPES if isinstance(case, SparseCase) else case.epilogue_suits(dtype)


def _in_type(case: AnyCase, dtype: DType) -> AnyCase:
    if isinstance(case, SparseCase):
        return replace(case, dtype=dtype)
    types: dict[str, Any] = dict.fromkeys(DTYPE_FIELDS.values()) | {"dtype": dtype}
    alignment = {role: max(each, dtype.size) for role, each in case.alignment.items()}
    return replace(case, **types, accumulate=None, alignment=alignment)


def shrink(case: AnyCase, max_bytes: int) -> AnyCase:
    """Trim the longest mode of the largest tensor until the case fits. Short modes are the last to change."""
    if isinstance(case, SparseCase):
        return case.shrunk(max_bytes)
    extents = dict(case.extents)

    def elements(term: str) -> int:
        return prod(extents[label] for label in term)

    def strides() -> dict[Role, tuple[int, ...]]:
        return {
            role: _new_strides(case.labels[role], old, case.extents_of(role), case.extents_of(role, extents))
            for role, old in case.strides.items()
        }

    while case.footprint_at(extents, strides()) > max_bytes and any(extent > 1 for extent in extents.values()):
        longest = max(max(case.terms, key=elements), key=extents.__getitem__)
        extents[longest] = _trimmed(extents[longest])
    groups = case.groups and case.groups.resized(case.extents, extents)
    return replace(case, extents=extents, strides=strides(), groups=groups)


def _trimmed(extent: int) -> int:
    return extent - _GRAIN * max(1, extent // 256) if extent > 2 * _GRAIN else extent - 1


def _new_strides(term: str, strides: Sequence[int], old: Mapping[str, int], new: Mapping[str, int]) -> tuple[int, ...]:
    """Strides for the new extents. Each shrinks with the modes inside it, so the order and any gaps remain."""
    shrunk = list(strides)
    old_reach = new_reach = 1
    for axis in sorted(range(len(term)), key=lambda axis: (abs(strides[axis]), old[term[axis]])):
        if stride := abs(strides[axis]):
            step = ceil_div(stride * new_reach, old_reach)
            if stride != old_reach:
                step += (stride - step) % _GRAIN
            shrunk[axis] = step if strides[axis] > 0 else -step
            old_reach, new_reach = stride * old[term[axis]], step * new[term[axis]]
    return tuple(shrunk)


def is_named_by(subject: str) -> bool:
    """Whether a command's argument is a suite. One such as `ml` would pass for an equation too."""
    return "->" not in subject and (
        subject.lower() in BUILT_IN or subject.lower().endswith(".jsonl") or isfile(subject)
    )


def read(source: str | Path) -> list[AnyCase]:
    """The cases of a built-in suite or of a file. A bad line raises ValueError, with the file and line number."""
    path = BUILT_IN.get(str(source).lower(), Path(source))
    if not path.exists() and trace.is_named_by(str(source)):
        raise ValueError(f"{source} is a trace, where a suite is needed.")
    if not path.exists():
        suites, traces = ", ".join(BUILT_IN), ", ".join(trace.BUILT_IN)
        raise ValueError(f"{source} is neither a file nor one of the suites {suites}. The traces are {traces}.")
    if cases := list(cases_in(path, read_text(path).split("\n"))):
        return cases
    raise ValueError(f"{path} holds no cases.")


def cases_in(path: Path, lines: Iterable[str], first_number: int = 1) -> Iterator[AnyCase]:
    return items_in(path, lines, lambda given: _case_of(given, path.stem), first_number)


def write(path: Path, cases: Iterable[AnyCase]) -> None:
    path.write_text("".join(f"{line_of(case)}\n" for case in cases), encoding="utf-8")


def _case_of(given: Fields, suite: str) -> AnyCase:
    if json_lines.is_of_a_trace(given):
        raise ValueError("this is a line of a trace, where a suite is needed.")
    is_sparse = "extents" not in given and not given.keys().isdisjoint(_SPARSE_READERS)
    values = _sparse_fields(given) if is_sparse else _dense_fields(given)
    if not values["name"]:
        raise ValueError("a case's 'name' must not be empty.")
    return (SparseCase if is_sparse else Case)(equation=values.pop("eq"), suite=suite, **values)


def _dense_fields(given: Fields) -> Fields:
    for name, value in given.items():
        if (field := _field_that_holds(name, value)) and name != field:
            raise ValueError(f"{name!r:.40} cannot have this value. Did you mean {field!r}?")
    return read_fields(given, _READERS, _REQUIRED, _SPELLED)


def _sparse_fields(given: Fields) -> Fields:
    readers = {name: _READERS[name] for name in ("name", "eq", "dtype", "group")} | _SPARSE_READERS
    if others := given.keys() & _READERS.keys() - readers.keys():  # as notes, they would be ignored in silence
        raise ValueError(f"{min(others)!r} is not a field of a block-sparse case.")
    return read_fields(given, readers, readers.keys() - {"group"}, _SPARSE_READERS)


def _field_that_holds(name: str, value: Any) -> str | None:
    """Notes such as "ngroups" and "blocks" are common, so these two fields are known by their values when misspelt."""
    if isinstance(value, dict) and {"label", "by"} <= set(map(str.lower, value)):
        return "groups"
    has_shapes = isinstance(value, list) and any(isinstance(each, list) for each in value)
    return "scale_blocks" if has_shapes and ("scal" in name or "block" in name) else None


def line_of(case: AnyCase) -> str:
    """It has only the fields that differ from their defaults, and no end of line."""
    record = {}
    for field in fields(case):
        value = getattr(case, field.name)
        is_default = value == field.default if field.default_factory is MISSING else not value
        if field.name != "suite" and not is_default:
            record["eq" if field.name == "equation" else field.name] = value
    if isinstance(case, Case) and case.groups:
        record["groups"] = {name: value for name, value in case.groups._asdict().items() if value is not None}
    return json.dumps(record, default=_as_json, ensure_ascii=False)


def _as_json(value: Any) -> Any:
    if isinstance(value, DType):
        return value.name
    if isinstance(value, complex):
        return [value.real, value.imag]
    return dict(value) if isinstance(value, Mapping) else sorted(value)


def _number(name: str, value: Any) -> complex:
    parts = value if isinstance(value, list) and len(value) == 2 else [value]
    if any(type(part) not in (int, float) or not abs(part) <= sys.float_info.max for part in parts):
        raise ValueError(f"{name} must be a finite number, or [real, imaginary], not {value!r:.40}.")
    return complex(*parts) if len(parts) == 2 else parts[0]


def _extents(name: str, value: Any) -> dict[str, int]:
    return {label: whole(extent) for label, extent in require(name, value, dict).items()}


def _alignment(name: str, value: Any) -> dict[str, int]:
    return in_lower_case(_extents(name, value))


def _strides(name: str, value: Any) -> dict[str, tuple[int, ...]]:
    by_role = in_lower_case(require(name, value, dict))
    return {role: tuple(map(whole, require(f"{name}.{role:.40}", each, list))) for role, each in by_role.items()}


def _roles(name: str, value: Any) -> tuple[str, ...]:
    return tuple(
        json_lines.choice(name, role) for role in ([value] if isinstance(value, str) else require(name, value, list))
    )


def _groups(name: str, value: Any) -> Routing:
    given = {field: each for field, each in in_lower_case(require(name, value, dict)).items() if each is not None}
    if unknown := given.keys() - Routing._fields:
        raise ValueError(f"{name} has {min(unknown)!r:.40}, which is not one of {', '.join(Routing._fields)}.")
    label, by = (json_lines.labels(f"{name}.{field}", given.get(field)) for field in ("label", "by"))
    sizes = tuple(map(whole, require(f"{name}.sizes", given["sizes"], list))) if "sizes" in given else None
    return Routing(label, by, sizes, whole(given.get("source_rows")))


def _scale_blocks(name: str, value: Any) -> tuple[BlockShape | None, ...]:
    if not all(shape is None or isinstance(shape, list) for shape in require(name, value, list)):
        raise ValueError(f"{name} needs an array or null for each operand, as in [[1, 128], [128, 128]].")
    return tuple(None if shape is None else tuple(map(whole, shape)) for shape in value)


def _sections(name: str, value: Any) -> dict[str, tuple[int, ...]]:
    by_label = require(name, value, dict)
    return {label: tuple(map(whole, require(f"{name}.{label:.40}", each, list))) for label, each in by_label.items()}


def _keys(name: str, value: Any) -> tuple[Key, ...]:
    if not all(isinstance(key, list) for key in require(name, value, list)):
        raise ValueError(f"{name} needs an array of indices for each block, as in [[0, 0], [1, 2]].")
    return tuple(tuple(map(whole, key)) for key in value)


_SPARSE_READERS: dict[str, Reader] = {"sections": _sections, "a_blocks": _keys, "b_blocks": _keys}
_READERS: dict[str, Reader] = {
    "name": json_lines.text,
    "eq": json_lines.labels,
    "extents": _extents,
    "group": json_lines.text,
    **dict.fromkeys((*DTYPE_FIELDS.values(), "accumulate"), json_lines.dtype),
    **dict.fromkeys(("c", "scale_a", "scale_b"), json_lines.labels),
    **dict.fromkeys(("scales", "activation", "precision"), json_lines.choice),
    **dict.fromkeys(("alpha", "beta"), _number),
    "bias": lambda name, value: require(name, value, bool),
    "conj": _roles,
    "strides": _strides,
    "alignment": _alignment,
    "groups": _groups,
    "scale_blocks": _scale_blocks,
}
_SPELLED = [field for field in _READERS if field not in ("name", "eq", "extents", "group", "groups", "scale_blocks")]
