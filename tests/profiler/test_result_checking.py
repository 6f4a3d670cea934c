from dataclasses import replace

import numpy as np
import pytest

from einfold import dtypes
from einfold.profiler import checking, suite
from einfold.profiler.case import Case, dtype_named
from einfold.profiler.checking import Reference
from einfold.profiler.inputs import einfold_call, random_inputs
from einfold.profiler.machine import open_machine

EXTENTS = {"a": 7, "b": 9, "i": 5, "k": 300}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request, monkeypatch):
    monkeypatch.setattr(checking, "PIECE", 200)
    return open_machine(request.param)


def solved(machine, case):
    """A reference, and a peer's result to check against it."""
    inputs = random_inputs(machine, case)
    reference = Reference(machine, case, inputs)
    result = reference.poisoned()
    result[...] = next(iter(machine.peers(case, inputs).values()))()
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
    assert "NaN" in str(verdict)


@pytest.mark.parametrize(
    "equation", ["aakb,ik->bai", "abk,ik->", "abik,->kb", "abk,ik->abik", "abik->kiba", "aabik->b"]
)
def test_the_pieces_of_a_reference_add_up(machine, equation):
    reference, result = solved(machine, Case("case", equation, EXTENTS, dtypes.float64))
    assert reference.check(result).passed


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64"])
def test_integers_must_be_exact(machine, dtype):
    case = Case("case", "akb,ik->bia", EXTENTS, dtype_named(dtype))
    inputs = random_inputs(machine, case)
    reference = Reference(machine, case, inputs)
    assert reference.check(reference.poisoned()).wrong_elements == 9 * 5 * 7
    result = einfold_call(case, inputs)()
    assert reference.check(result).passed
    assert result.any()
    assert dtype != "bool" or not result.all()
    result[8, 2, 3] ^= True
    verdict = reference.check(result)
    assert (verdict.wrong_elements, verdict.worst_index) == (1, (8, 2, 3))


@pytest.mark.parametrize("equation", ["ab->ab", "ab->ba", "aab->ba"])
def test_every_contestant_copies_what_could_be_a_view(machine, equation):
    case = Case("case", equation, {"a": 4, "b": 5}, dtypes.int8)
    inputs = random_inputs(machine, case)
    reference = Reference(machine, case, inputs)
    results = [run() for run in (einfold_call(case, inputs), *machine.peers(case, inputs).values())]
    inputs.operands[0][...] = 0
    for result in results:
        assert reference.check(result).passed
        assert result.flags.c_contiguous if machine.device == "cpu" else result.is_contiguous()


@pytest.mark.parametrize("case", suite.read("inference"), ids=lambda case: case.name)
def test_every_contestant_computes_the_same_epilogue(machine, monkeypatch, case):
    monkeypatch.setattr(checking, "PIECE", 2**16)
    case = replace(case, extents={"m": 128, "n": 256, "k": 64})
    inputs = random_inputs(machine, case)
    reference, ours = Reference(machine, case, inputs), einfold_call(case, inputs)
    assert reference.check(ours()).passed
    if case.has_epilogue:
        assert not reference.check(ours(c=None, scale_b=None)).passed
    expected = machine.convert(ours(), dtypes.float64)
    for run in machine.peers(case, inputs).values():  # which may round between its steps
        assert abs(machine.convert(run(), dtypes.float64) - expected).max() <= 2**-6 * abs(expected).max()


@pytest.mark.parametrize(("dtype", "narrower"), [(dtypes.float32, np.float16), (dtypes.float64, np.float32)])
def test_a_result_from_narrower_operands_fails(dtype, narrower):
    machine, case = open_machine("cpu"), Case("case", "akb,ik->bia", EXTENTS, dtype)
    inputs = random_inputs(machine, case)
    a, b = inputs.operands
    result = np.einsum(case.equation, a.astype(narrower).astype(a.dtype), b)
    assert not Reference(machine, case, inputs).check(result).passed
