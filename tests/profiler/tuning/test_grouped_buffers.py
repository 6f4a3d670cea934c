"""The data on which candidates with groups and block scales are timed."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
from profiler.test_groups_and_scales import GENERAL, TorchOnTheCpu

from einfold.core.dtypes import int32, int64
from einfold.core.problem import Indices
from einfold.engines.cuda.engine import CudaEngine
from einfold.profiler.checking import GuardedBuffers


def vector_at(address, form, count):
    kind = {int32: ctypes.c_int32, int64: ctypes.c_int64}[form.dtype]
    return [kind.from_address(address + index * form.stride * form.dtype.size).value for index in range(count)]


@pytest.fixture
def problem(monkeypatch):
    monkeypatch.setattr(CudaEngine, "scales_terms", lambda *_: True)
    return replace(GENERAL["gathered"]).problem


@pytest.mark.parametrize(
    ("form", "are_sizes", "expected"),
    [
        (Indices(int32), False, [3, 3, 8, 9]),
        (Indices(int64, 3), True, [3, 0, 5, 1]),
        (Indices(int32, -2), False, [3, 3, 8, 9]),
    ],
)
def test_runs_and_rows_have_the_problems_form_and_are_valid(problem, form, are_sizes, expected):
    grouping = problem.grouping._replace(runs=form, are_sizes=are_sizes, rows=form)
    buffers = GuardedBuffers(TorchOnTheCpu(), replace(problem, grouping=grouping), [3, 0, 5, 1])
    *_, runs, rows = buffers.addresses(0)
    assert vector_at(runs, form, 4) == expected
    assert set(vector_at(rows, form, 11)) == set(range(6))


def test_without_sizes_the_groups_cover_every_row(problem):
    buffers = GuardedBuffers(TorchOnTheCpu(), problem)
    ends = vector_at(buffers.addresses(0)[-2], Indices(int32), 4)
    assert ends[-1] == 11
    assert (np.diff(ends) >= 0).all()


def test_a_gathered_operand_and_its_scale_have_all_of_their_source_rows(problem):
    buffers = GuardedBuffers(TorchOnTheCpu(), replace(problem, grouping=problem.grouping._replace(source_rows=1000)))
    assert 1000 * 5 * 4 < len(buffers._buffers["a"]) < 1100 * 5 * 4
    assert 1000 * 3 * 4 < len(buffers._buffers["scale_a"]) < 1100 * 3 * 4
