import numpy as np
import pytest

from einfold import dtypes
from einfold.profiler import checking
from einfold.profiler.case import Case, dtype_named
from einfold.profiler.checking import Reference
from einfold.profiler.machine import open_machine
from einfold.profiler.race import operands

EXTENTS = {"a": 7, "b": 9, "i": 5, "k": 300}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request, monkeypatch):
    monkeypatch.setattr(checking, "PIECE", 200)
    return open_machine(request.param)


def solved(machine, case):
    """A reference, and a peer's result to check against it."""
    a, b = operands(machine, case)
    reference = Reference(machine, case, a, b)
    result = reference.poisoned()
    result[...] = next(iter(machine.peers(case, a, b).values()))()
    return reference, result


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32", "f64", "c64", "c128"])
def test_a_right_result_passes_and_one_wrong_element_fails(machine, dtype):
    reference, result = solved(machine, Case("case", "akb,ik->bia", EXTENTS, dtype_named(dtype)))
    assert reference.check(result).passed
    result[8, 2, 3] += 1  # about one of its 300 terms
    verdict = reference.check(result)
    assert (verdict.passed, verdict.wrong_elements, verdict.worst_index) == (False, 1, (8, 2, 3))


def test_an_unwritten_element_fails(machine):
    reference, result = solved(machine, Case("case", "akb,ik->bia", EXTENTS, dtypes.float32))
    result[0, 4, 6] = reference.poisoned()[0, 4, 6]
    verdict = reference.check(result)
    assert (verdict.wrong_elements, verdict.worst_index) == (1, (0, 4, 6))
    assert "unwritten" in str(verdict)


@pytest.mark.parametrize("equation", ["aakb,ik->bai", "abk,ik->", "abik,->kb", "abk,ik->abik"])
def test_the_pieces_of_a_reference_add_up(machine, equation):
    reference, result = solved(machine, Case("case", equation, EXTENTS, dtypes.float64))
    assert reference.check(result).passed


@pytest.mark.parametrize(("dtype", "narrower"), [(dtypes.float32, np.float16), (dtypes.float64, np.float32)])
def test_a_result_from_narrower_operands_fails(dtype, narrower):
    machine, case = open_machine("cpu"), Case("case", "akb,ik->bia", EXTENTS, dtype)
    a, b = operands(machine, case)
    result = np.einsum(case.equation, a.astype(narrower).astype(a.dtype), b)
    assert not Reference(machine, case, a, b).check(result).passed
