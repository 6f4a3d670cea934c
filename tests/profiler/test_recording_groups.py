"""Recording calls with groups and scales."""

import json
from dataclasses import replace

import numpy as np
import pytest
from profiler.test_groups_and_scales import FP8, GENERAL

import einfold
from einfold import Groups, Scale
from einfold.core import dtypes
from einfold.engines.cuda.engine import CudaEngine
from einfold.profiler import recorder, suite, trace
from einfold.profiler.cpu_machine import CpuMachine
from einfold.profiler.harness import Options, measure
from einfold.profiler.routing import Routing

X, W = np.ones((9, 4), np.float32), np.ones((3, 5, 4), np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "calls.jsonl"


@pytest.mark.filterwarnings("error")
def test_every_routing_of_a_product_is_one_readable_case(path):
    with einfold.record(path):
        for groups in (Groups("τ", by="e", sizes=[2, 0, 7]), Groups("τ", by="e", ends=np.array([1, 2, 3], np.int32))):
            einfold.contract("τk,enk->τn", X, W, c=np.ones((3, 1, 5), np.float32), groups=groups)
    [line] = map(json.loads, path.read_text().splitlines())
    assert line == {
        "name": "1_multiply_m9n5k4l3",
        "eq": "mk,enk->mn",
        "extents": {"e": 3, "k": 4, "m": 9, "n": 5},
        "dtype": "float32",
        "c": "en",
        "alignment": dict.fromkeys("abc", 4),
        "groups": {"label": "m", "by": "e"},
    }


@pytest.mark.filterwarnings("error")
def test_the_steps_of_a_call_with_rows_and_block_scales_replay(path):
    scale = Scale(np.ones((3, 5, 2), np.float32), "enk", block={"k": 3})
    with einfold.record(path):
        einfold.contract(
            "tk,enk->tn", X, W, scale_b=scale, groups=Groups("t", by="e", ends=[0, 1, 2], rows=np.arange(2))
        )
    cases = suite.read(path)
    assert cases[-1].groups == Routing("t", "e", source_rows=9)
    assert all(measure(CpuMachine(), case, Options(is_timed=False)).passed for case in cases)


EDGES = [
    FP8,
    replace(FP8, strides={"scale_a": (1, 8)}),
    replace(FP8, dtype=dtypes.bfloat16, b_dtype=dtypes.int8, scale_blocks=(None, (256, 100)), scale_a="m"),
    replace(GENERAL["gathered"], scale_blocks=((1, 5), None)),
    replace(GENERAL["bias"], extents={"t": 1, "e": 1, "n": 3, "k": 5}, groups=Routing("t", "e")),
]


@pytest.mark.parametrize("case", [*GENERAL.values(), *EDGES])
def test_a_problem_with_groups_or_term_scales_has_a_case(monkeypatch, case):
    monkeypatch.setattr(CudaEngine, "scales_terms", lambda *_: True)
    [problem] = case.steps
    [again] = recorder.case_of(problem, "x").steps
    assert (set(again.kept), set(again.k)) == (set(problem.kept), set(problem.k))
    assert (again.grouping, set(again.blocks)) == (problem.grouping, set(problem.blocks))


def test_a_gathered_scale_of_another_operands_label_is_left_out_with_a_warning(path):
    groups = Groups("t", by="e", sizes=[1, 1, 0], rows=np.arange(2))
    with einfold.record(path), pytest.warns(UserWarning, match="not recorded. No case has these"):
        einfold.contract("tk,enk->tn", X, W, scale_a=Scale(np.ones((9, 5), np.float32), "tn"), groups=groups)
    assert not path.read_text()


def test_a_trace_counts_what_it_leaves_out(path):
    with pytest.warns(UserWarning, match="groups"), einfold.record(path, trace=True):
        einfold.einsum("tk,enk->etn", X, W)
        einfold.contract("tk,enk->tn", X, W, groups=Groups("t", by="e", sizes=[2, 0, 7]))
        einfold.contract("tk,enk->etn", X, W, scale_a=Scale(X, "tk"))
    recorded = trace.read(path)
    assert (len(recorded.calls), recorded.left_out) == (1, {"groups": 1, "an epilogue": 1})
