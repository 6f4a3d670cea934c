"""The tensors that steps read and write: their strides, and the layouts and places of the temporaries."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple, cast

from einfold.arrays import Operand
from einfold.core.problem import Element, Equation, Role
from einfold.core.rounding import round_up

from .call import Call
from .scales import labels_of

# A step names its tensors by slot: these five, then the operands, then the temporaries.
ABSENT, RESULT, ADDEND, SCALE_A, SCALE_B, FIRST_OPERAND = range(6)
EPILOGUE_SLOTS = {"c": ADDEND, "scale_a": SCALE_A, "scale_b": SCALE_B}
_LONG_RUN = 64  # elements
GRAIN = 256  # offsets are multiples of this, so that no temporary straddles cache lines for nothing


class Term(NamedTuple):
    """A tensor as one step sees it. Its strides have no extent-1 modes, and one entry for a diagonal."""

    slot: int
    strides: dict[str, int]
    element: Element
    sign: int = 1

    @classmethod
    def of(cls, slot: int, labels: Sequence[str], operand: Operand, conjugate: bool = False) -> "Term":
        spec, alignment, is_conjugated, is_negated = operand
        shape = spec.shape
        strides: dict[str, int] = {}
        for axis, stride in enumerate(spec.strides):
            if shape[axis] != 1:
                label = labels[axis]
                strides[label] = strides[label] + stride if label in strides else stride
        conjugate = is_conjugated != conjugate and spec.dtype.kind == "complex"
        return cls(slot, strides, Element(spec.dtype, alignment, conjugate), -1 if is_negated else 1)

    @property
    def layout(self) -> list[str]:
        """Its labels, outermost first."""
        return sorted(self.strides, key=lambda label: -abs(self.strides[label]))


NO_TERM = Term(ABSENT, {}, cast(Element, None))  # stands for a tensor that a step lacks


def operand_terms(call: Call, equation: Equation) -> list[Term]:
    conjugated = call.request.conjugated
    return [
        Term.of(FIRST_OPERAND + index, equation.inputs[index], operand, index in conjugated)
        for index, operand in enumerate(call.operands)
    ]


def epilogue_terms(call: Call, equation: Equation) -> dict[Role, Term]:
    """Those of c and the scales that are read. Along a label that is in blocks, a stride steps over a block."""
    terms = {}
    for role, operand in call.epilogue_reads.items():
        terms[role] = Term.of(EPILOGUE_SLOTS[role], labels_of(call, equation, role), operand)
    return terms


def outermost_first(labels: Iterable[str], factors: Sequence[Term]) -> list[str]:
    """A layout for a product that follows its factors': the batch, then A's modes, then B's, each as they lie."""

    def place(label: str) -> tuple[int, int, int]:
        owners = [index for index, term in enumerate(factors) if label in term.strides]
        return (-len(owners), owners[0], -abs(factors[owners[0]].strides[label])) if owners else (0, 0, 0)

    return sorted(labels, key=place)


def suiting_next_step(
    labels: Collection[str],
    factors: Sequence[Term],
    partner: Term | Collection[str],
    kept: Collection[str],
    extents: Mapping[str, int],
) -> list[str]:
    """A layout that makes a product a batch of plain matrices to the step that multiplies it by `partner`.

    That step's result has the `kept` labels. A partner that is yet to be formed is only labels, and will follow suit.
    """
    own = outermost_first(labels, factors)
    a, b = (term.strides.keys() for term in factors)
    is_matrix_product = bool(a - b and b - a and (a & b).difference(labels))
    outermost = [label for label in own if is_matrix_product and label in a and label in b]  # a tile has one of each
    rest = [label for label in own if label not in outermost]
    if isinstance(partner, Term):
        shared = [label for label in partner.layout if label in rest]
    else:
        shared = [label for label in rest if label in partner]
    batch, summed = [label for label in shared if label in kept], [label for label in shared if label not in kept]
    free = [label for label in rest if label not in shared]

    def claim_to_be_innermost(group: list[str]) -> tuple[int, bool]:
        return min(prod(extents[label] for label in group), _LONG_RUN), bool(own) and own[-1] in group

    outer, inner = sorted((summed, free), key=claim_to_be_innermost)
    return outermost + batch + outer + inner


class Temporary(NamedTuple):
    labels: Sequence[str]
    nbytes: int


class Arena(NamedTuple):
    """Where the temporaries lie in the workspace."""

    offsets: tuple[int, ...]  # of each temporary, in order of slot
    tops: list[int]  # for each step, the first offset above the temporaries that are in use
    size: int


def place(temporaries: Mapping[int, Temporary], slots_by_step: Sequence[Sequence[int]]) -> Arena:
    """The largest first, each as low as it fits beside those that are alive at the same time."""
    if not temporaries:
        return Arena((), [0] * len(slots_by_step), 0)
    lifetimes: dict[int, range] = {}
    for index, slots in enumerate(slots_by_step):
        for slot in temporaries.keys() & slots:
            lifetimes[slot] = range(lifetimes[slot].start if slot in lifetimes else index, index + 1)

    offsets = dict.fromkeys(temporaries, 0)
    taken: list[list[tuple[int, int]]] = [[] for _ in slots_by_step]
    for slot, (_, nbytes) in sorted(temporaries.items(), key=lambda item: -item[1].nbytes):
        offset = 0
        for start, end in sorted({span for index in lifetimes[slot] for span in taken[index]}):
            if offset + nbytes <= start:
                break
            offset = max(offset, round_up(end, GRAIN))
        offsets[slot] = offset
        for index in lifetimes[slot]:
            taken[index].append((offset, offset + nbytes))
    ends = [max([0] + [end for _, end in spans]) for spans in taken]
    return Arena(tuple(offsets.values()), [round_up(end, GRAIN) for end in ends], max(ends))
