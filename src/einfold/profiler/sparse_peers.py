"""The peers of a block-sparse case on a CPU: a loop in NumPy, and TeNPy's `tensordot`."""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from einfold.arrays import Array
from einfold.core.array_types import Ints
from einfold.core.sparse.index_arrays import starts_of
from einfold.integrations.tenpy import from_blocks
from einfold.testing import Run

from .pair_loop import MAX_TIMED_PAIRS, Operands, loop_over_pairs
from .sparse_case import SparseCase
from .sparse_checking import as_blocks

_MODULI = 2, 1_000_003  # modulo a large prime, a U(1) charge loses nothing
_MAX_CHARGES = 4  # for each modulus
_MAX_SECTIONS = 2000  # solving for the charges takes up to the cube of this


def binders(case: SparseCase) -> dict[str, Callable[[SparseCase, Operands], Run]]:
    """By name, the functions that make a run for this case."""
    found: dict[str, Callable[[SparseCase, Operands], Run]] = {}
    if case.pair_count <= MAX_TIMED_PAIRS:
        found["numpy"] = _numpy
    if find_spec("tenpy") and _tenpy_takes(case):
        found["tenpy"] = _tenpy
    return found


def _as_tensordot(case: SparseCase) -> tuple[list[list[int]], list[int]]:
    """The summed axes of each operand, and the permutation that follows. The case has no batch label."""
    a, b, d = case.terms
    kept = [label for label in a + b if label in d]
    return [[term.index(label) for label in a if label in b] for term in (a, b)], [kept.index(label) for label in d]


def _numpy(case: SparseCase, operands: Operands) -> Run:
    """On small blocks `tensordot` is several times quicker than `einsum`."""
    if case.labelled.groups["l"]:
        return loop_over_pairs(case, operands, partial(np.einsum, case.equation, optimize=True), np.ascontiguousarray)
    (of_a, of_b), order = _as_tensordot(case)

    def multiply(a: Array, b: Array) -> Array:
        return np.tensordot(a, b, (of_a, of_b)).transpose(order)

    return loop_over_pairs(case, operands, multiply, np.ascontiguousarray)


def _tenpy_takes(case: SparseCase) -> bool:
    """It has no batch labels, and divides by the sizes of blocks."""
    extents = [extent for sections in case.sections.values() for extent in sections]
    return not case.labelled.groups["l"] and all(extents) and len(extents) <= _MAX_SECTIONS


def _tenpy(case: SparseCase, operands: Operands) -> Run:
    """It makes its arrays in its first call, which is never timed."""
    arrays, (axes, order) = cache(lambda: tenpy_arrays(case, operands)), _as_tensordot(case)

    def run() -> Any:
        from tenpy.linalg.np_conserved import tensordot

        return tensordot(*arrays(), axes).itranspose(order)

    return run


def tenpy_arrays(case: SparseCase, operands: Operands) -> list[Any]:
    """With charges that the blocks conserve. Without them, TeNPy would try each block row with each block column."""
    from tenpy.linalg.charges import ChargeInfo, LegCharge

    counts = np.array([len(sections) for sections in case.sections.values()])
    first = dict(zip(case.sections, starts_of(counts).tolist(), strict=False))
    charges = [_conserved_charges(case, first, modulus)[:_MAX_CHARGES] for modulus in _MODULI]
    info, table = ChargeInfo(np.repeat(_MODULI, list(map(len, charges)))), np.concatenate(charges).T
    legs = {
        label: LegCharge.from_qind(info, np.cumsum([0, *sections]), table[first[label] :][: len(sections)].copy())
        for label, sections in case.sections.items()
    }
    (a, b, _), (of_a, of_b) = case.terms, as_blocks(case, operands)
    return [from_blocks(of_a, [legs[x] for x in a]), from_blocks(of_b, [legs[x].conj() for x in b])]


def _conserved_charges(case: SparseCase, first: dict[str, int], modulus: int) -> Ints:
    """A basis of the ways to give each section a charge so that all the blocks of an operand have the same total.

    Sections are numbered through all the labels, from `first`. Each label's first has charge 0. The basis starts
    complete, and each block that some of it does not satisfy takes one step of Gaussian elimination.
    """
    basis = np.delete(np.eye(sum(map(len, case.sections.values())), dtype=np.int64), list(first.values()), axis=0)
    for term, keys in zip(case.terms[:2], case.keys, strict=False):
        leader, *others = keys + np.array([first[label] for label in term])
        for sections in others:
            excess = (basis[:, sections] - basis[:, leader]).sum(axis=1) % modulus
            if len(broken := np.flatnonzero(excess)):
                pivot = broken[0]
                basis[broken] = (basis[broken] * excess[pivot] - np.outer(excess[broken], basis[pivot])) % modulus
                basis = np.delete(basis, pivot, axis=0)
    return basis
