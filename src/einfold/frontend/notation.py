"""Einsum notation: from subscripts, sublists or axes to a label for every mode."""

import operator
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import lru_cache
from itertools import chain, count, islice
from string import ascii_letters
from typing import Any, NamedTuple

from numpy.exceptions import AxisError
from numpy.lib.array_utils import normalize_axis_tuple

from einfold.arrays.spec import MAX_MODES
from einfold.core.problem import Equation, Labels, Shape

ELLIPSIS = "..."
MAX_CHARACTERS = 500_000  # enough for the most operands, each with the most modes
_MAX_LABEL = 2**63 - 1
_EQUATIONS_KEPT = 1024  # Labels depend on no extents, so a call with new ones finds them here.


class Subscripts(NamedTuple):
    """Labels as the caller wrote them: ellipses are not yet expanded, and an implicit output is None."""

    inputs: tuple[Labels, ...]
    output: Labels | None

    def __str__(self) -> str:
        terms = (*self.inputs, self.output or ())
        gap = "" if all(len(label) == 1 or label == ELLIPSIS for term in terms for label in term) else " "
        inputs = ",".join(gap.join(term) for term in self.inputs)
        return inputs if self.output is None else f"{inputs}->{gap.join(self.output)}"


@lru_cache(_EQUATIONS_KEPT)
def parse(text: str) -> Subscripts:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"The subscripts may have {MAX_CHARACTERS:,} characters, not {len(text):,}.")
    inputs, arrow, output = text.partition("->")
    return Subscripts(tuple(map(_parse_term, inputs.split(","))), _parse_term(output) if arrow else None)


def _parse_term(term: str) -> Labels:
    if term.isalpha():
        return tuple(term)
    labels = tuple(re.findall(r"\.\.\.|[^ ]", term))
    for label in labels:
        if label == ".":
            raise ValueError("The subscripts have a '.' that is not part of an ellipsis, '...'.")
        if label.isascii() and not label.isalpha() and label != ELLIPSIS:
            raise ValueError(f"The subscripts have a stray {label!r}. Labels are letters or non-ASCII characters.")
    return labels


def from_sublists(inputs: Iterable[Any], output: Any) -> Subscripts:
    """Each integer is labelled by its digits. An `output` of None is implicit."""
    return Subscripts(tuple(map(_parse_sublist, inputs)), None if output is None else _parse_sublist(output))


def _parse_sublist(sublist: Any) -> Labels:
    try:
        items = [item if item is Ellipsis else _integer(item) for item in islice(sublist, MAX_MODES + 2)]
    except TypeError:
        shown = reprlib.repr(sublist)
        raise TypeError(f"A sublist must be a sequence of integers and Ellipsis, not {shown}.") from None
    numbers = [item for item in items if item is not Ellipsis]
    if len(items) > MAX_MODES + 1:
        raise ValueError(f"A sublist may have {MAX_MODES} labels and an Ellipsis, and this one has more.")
    if any(abs(number) > _MAX_LABEL for number in numbers):
        raise ValueError("A sublist's labels must be from 0 to 2^63 - 1.")
    if any(number < 0 for number in numbers):
        raise ValueError(f"The sublist {reprlib.repr(sublist)} has a negative label.")
    return tuple(ELLIPSIS if item is Ellipsis else str(item) for item in items)


def _integer(item: Any) -> int:
    if isinstance(item, bool):  # as in NumPy: it is likelier a mask than a label
        raise TypeError
    return operator.index(item)


def of_matmul(shapes: Sequence[Shape]) -> Subscripts:
    a, b = shapes
    if not a or not b:
        raise ValueError("Both operands need at least one mode.")
    _require_equal("k", a[-1], b[-2] if len(b) > 1 else b[0])
    m, n = "m" * (len(a) > 1), "n" * (len(b) > 1)
    return parse(f"...{m}k,...k{n}->...{m}{n}")


def of_gemm(text: str, shapes: Sequence[Shape]) -> Subscripts:
    """As in `matmul`, the summed mode does not broadcast."""
    a, b = shapes
    if len(a) > 1 and len(b) > 1:
        _require_equal("k", a[-1], b[-2])
    return parse(text)


def of_tensordot(axes: Any, shapes: Sequence[Shape]) -> Subscripts:
    a, b = shapes
    if not isinstance(axes, Iterable):
        depth = operator.index(axes)
        if not 0 <= depth <= min(len(a), len(b)):
            raise ValueError(f"axes must be from 0 to {min(len(a), len(b))}, not {depth}.")
        axes = range(-depth, 0), range(depth)
    if isinstance(axes, Mapping | Set) or len(pair := list(islice(axes, 3))) != 2:
        raise ValueError(f"axes must be an integer or a pair, not {reprlib.repr(axes)}.")
    a_axes, b_axes = read_axes(pair[0], len(a)), read_axes(pair[1], len(b))
    if len(a_axes) != len(b_axes):
        raise ValueError(f"axes names {len(a_axes)} modes of operand 0 but {len(b_axes)} of operand 1.")
    subscripts = _summing(a_axes, b_axes, len(a), len(b))
    for a_axis, b_axis in zip(a_axes, b_axes, strict=True):
        if a[a_axis] != b[b_axis]:
            _require_equal(f"{subscripts.inputs[0][a_axis]} (axes {a_axis} and {b_axis})", a[a_axis], b[b_axis])
    return subscripts


@lru_cache(_EQUATIONS_KEPT)
def _summing(a_axes: tuple[int, ...], b_axes: tuple[int, ...], a_rank: int, b_rank: int) -> Subscripts:
    names = (ascii_letters[index] if index < len(ascii_letters) else str(index) for index in count())
    a_labels = tuple(islice(names, a_rank))
    shared = {b_axis: a_labels[a_axis] for a_axis, b_axis in zip(a_axes, b_axes, strict=True)}
    b_labels = tuple(shared.get(axis) or next(names) for axis in range(b_rank))
    return Subscripts((a_labels, b_labels), tuple(x for x in a_labels + b_labels if x not in shared.values()))


def read_axes(axes: Any, modes: int) -> tuple[int, ...]:
    """One axis or several, each counted from the first mode."""
    try:
        return normalize_axis_tuple(axes, modes, "axes")
    except OverflowError:
        raise AxisError(f"axes: an axis is out of bounds for array of dimension {modes}") from None


def read_permutation(axes: Any, modes: int) -> tuple[int, ...]:
    """`transpose`'s axes. None reverses the modes."""
    order = read_axes(range(modes)[::-1] if axes is None else axes, modes)
    if len(order) != modes:
        raise ValueError(f"axes must name all {modes} modes.")
    return order


def _require_equal(label: str, in_a: int, in_b: int) -> None:
    if in_a != in_b:
        raise ValueError(f"Index {label} is {in_a} in operand 0 but {in_b} in operand 1.")


def bind(subscripts: Subscripts, shapes: Sequence[Shape], *, may_sum_ellipsis: bool) -> Equation:
    """Match the subscripts to the operands. The modes under an ellipsis are labelled "...0", "...1" and so on."""
    inputs, broadcast = _input_labels(subscripts.inputs, *map(len, shapes))
    extents = extents_of(inputs, shapes)
    return Equation(inputs, _output_labels(subscripts, broadcast, may_sum_ellipsis), extents, tuple(shapes))


def labels_with(
    extra: str, subscripts: Subscripts, shapes: Sequence[Shape], *, may_sum_ellipsis: bool
) -> tuple[tuple[Labels, ...], Labels]:
    """The inputs' and the output's, as `bind` gives them. The output may have the `extra` label, which no input has."""
    inputs, broadcast = _input_labels(subscripts.inputs, *map(len, shapes))
    if subscripts.output is not None:
        subscripts = Subscripts((*subscripts.inputs, (extra,)), subscripts.output)
    return inputs, _output_labels(subscripts, broadcast, may_sum_ellipsis)


def labels_of_tensor(name: str, written: str | Labels, rank: int, equation: Equation) -> Labels:
    """For an array that is labelled apart from the subscripts. Its ellipsis stands for the last modes of theirs."""
    term = _parse_term(written) if isinstance(written, str) else written
    broadcast = tuple(sorted((x for x in equation.extents if x.startswith(ELLIPSIS)), key=lambda x: (len(x), x)))
    labels = _expand(term, broadcast[max(len(broadcast) + len(term) - 1 - rank, 0) :])
    if len(labels) != rank:
        raise ValueError(f"{name} has {rank} modes, but its labels, {''.join(term)}, name {len(labels)}.")
    return labels


@lru_cache(_EQUATIONS_KEPT)
def _input_labels(terms: tuple[Labels, ...], *ranks: int) -> tuple[tuple[Labels, ...], Labels]:
    """Each operand's, and those that the ellipsis stands for."""
    if len(terms) != len(ranks):
        raise ValueError(f"The subscripts name {len(terms)} operands, but {len(ranks)} were given.")
    widths = list(map(_ellipsis_width, count(), terms, ranks))
    broadcast = tuple([f"{ELLIPSIS}{axis}" for axis in range(max(widths))])
    endings = [broadcast[len(broadcast) - width :] for width in widths]  # an ellipsis broadcasts from the right
    return tuple(map(_expand, terms, endings)), broadcast


@lru_cache(_EQUATIONS_KEPT)
def _output_labels(subscripts: Subscripts, broadcast: Labels, may_sum_ellipsis: bool) -> Labels:
    written = _implicit_output(subscripts.inputs) if subscripts.output is None else subscripts.output
    if len(set(written)) < len(written):
        repeated = next(label for label, uses in Counter(written).items() if uses > 1)
        raise ValueError(f"Index {repeated} appears more than once in the output.")
    if broadcast and ELLIPSIS not in written and not may_sum_ellipsis:
        raise ValueError("The operands have modes under an ellipsis, but the output has no '...' to hold them.")
    output, known = _expand(written, broadcast), set(chain(broadcast, *subscripts.inputs))
    if unknown := [label for label in output if label not in known]:
        raise ValueError(f"Index {unknown[0]} is in the output but in no operand.")
    if len(output) > MAX_MODES:
        raise ValueError(f"A tensor may have {MAX_MODES} modes, but the output has {len(output)}.")
    return output


def _ellipsis_width(index: int, term: Labels, rank: int) -> int:
    ellipses = term.count(ELLIPSIS)
    if ellipses > 1:
        raise ValueError(f"Operand {index} has more than one ellipsis.")
    named = len(term) - ellipses
    if named > rank or (named < rank and not ellipses):
        raise ValueError(f"Operand {index} has {rank} modes, but its subscripts name {named}.")
    return rank - named


def _expand(term: Labels, broadcast: Labels) -> Labels:
    if ELLIPSIS not in term:
        return term
    at = term.index(ELLIPSIS)
    return term[:at] + broadcast + term[at + 1 :]


def _implicit_output(inputs: Iterable[Labels]) -> Labels:
    uses = Counter(label for term in inputs for label in term if label != ELLIPSIS)
    once = [label for label in uses if uses[label] == 1]
    return ELLIPSIS, *sorted(once, key=lambda label: (len(label), label))  # by length, so that 9 precedes 10


def extents_of(inputs: Sequence[Labels], shapes: Sequence[Shape]) -> dict[str, int]:
    extents: dict[str, int] = {}
    for index, term in enumerate(inputs):
        shape = shapes[index]
        for axis, label in enumerate(term):
            extent = shape[axis]
            if extents.setdefault(label, extent) != extent or shape[term.index(label)] != extent:
                _check_broadcast(label, extent, index, inputs, shapes, extents[label])
                extents[label] *= extent  # one of the two is 1
    return extents


def _check_broadcast(
    label: str, extent: int, index: int, inputs: Sequence[Labels], shapes: Sequence[Shape], known: int
) -> None:
    """For a mode of operand `index` whose label has had another extent."""

    def first_in(operand: int) -> int | None:
        return shapes[operand][inputs[operand].index(label)] if label in inputs[operand] else None

    if first_in(index) != extent:
        raise ValueError(f"The repeated index {label!r} is both {first_in(index)} and {extent} in operand {index}.")
    if 1 not in (known, extent):
        source = next(operand for operand in range(index) if first_in(operand) == known)
        raise ValueError(f"Index {label} is {known} in operand {source} but {extent} in operand {index}.")
