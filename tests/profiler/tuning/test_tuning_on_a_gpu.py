"""Real tuning. The tuner itself checks each of some hundred candidates against the untuned result."""

import os
import subprocess
import sys

import pytest
from cuda_planning import is_tuned

import einfold
from einfold import testing
from einfold.engines.cuda.decide import tuning_file
from einfold.engines.cuda.engine import CudaEngine

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::RuntimeWarning")]


def integers(*shape, dtype=torch.float16, seed=0):
    return testing.fill_integers(torch.empty(shape, dtype=dtype, device="cuda"), -1, 1, seed=seed)


def test_a_tuned_plan_is_right_and_leaves_the_callers_arrays_alone(tuning_path):
    a, b, c = integers(200, 24, 40), integers(40, 24, 72, seed=1), integers(72, 300, seed=2)
    out = torch.full((300, 200), 7, dtype=torch.float16, device="cuda")
    plan = einfold.plan("mjk,kjn,np->pm", a, b, c, out=out, dtype="float16")
    outcomes = plan.tune(seconds=1)
    assert [(each.candidates > 10, each.speedup >= 1) for each in outcomes] == [(True, True)] * 2
    assert str(plan).count("tuned:") == len(tuning_file.read(tuning_path)) == 2
    assert (out == 7).all()
    testing.assert_equal(plan(a, b, c, out=out), torch.einsum("mjk,kjn,np->pm", a.double(), b.double(), c.double()))
    assert [each.trials for each in plan.tune()] == [(), ()]


def test_a_call_that_was_warm_follows_the_new_choice(tuning_path, monkeypatch):
    a, loaded, load = integers(3000, 40, dtype=torch.float32), [], CudaEngine.load
    einfold.einsum("km->m", a)
    monkeypatch.setattr(CudaEngine, "load", lambda self, schedules: loaded.extend(schedules) or load(self, schedules))
    [outcome] = einfold.plan("km->m", a).tune(seconds=1)
    loaded.clear()
    testing.assert_equal(einfold.einsum("km->m", a), a.sum(0))
    assert [(schedule.choice, is_tuned(schedule)) for schedule in loaded] == [(outcome.choice, True)]


def test_an_epilogue_views_and_a_workspace_limit(tuning_path):
    a, b = integers(300, 520, dtype=torch.bfloat16)[:, 4:516], integers(130, 512, dtype=torch.bfloat16, seed=1)
    bias = integers(130, dtype=torch.float32, seed=2)
    plan = einfold.plan("mk,nk->mn", a, b, c=bias, activation="relu", out_dtype="float32", workspace=0)
    [outcome] = plan.tune(seconds=1)
    assert {trial.workspace_size for trial in outcome.trials} == {plan.workspace_size} == {0}
    testing.assert_equal(plan(a, b, c=bias), (a.double() @ b.double().T + bias).relu())


def test_a_tuned_grouped_plan_serves_any_routing(tuning_path):
    x, w = integers(200, 64, dtype=torch.bfloat16), integers(3, 128, 64, dtype=torch.bfloat16, seed=1)
    groups = einfold.Groups("t", by="e", ends=torch.tensor([150, 150, 200], dtype=torch.int32, device="cuda"))
    plan = einfold.plan("tk,enk->tn", x, w, groups=groups)
    [outcome] = plan.tune(seconds=0.01)
    assert outcome.candidates > 1
    assert "tuned:" in str(plan)
    testing.assert_equal(plan(x, w, groups=groups), torch.cat([x[:150] @ w[0].T, x[150:] @ w[2].T]))


def test_a_plan_with_a_config_is_refused():
    with pytest.raises(ValueError, match="Config"):
        einfold.plan("km->m", integers(8, 8), config=einfold.Config(split_k=2)).tune()


def test_a_problem_too_large_for_the_gpu_is_a_memory_error():
    with pytest.raises(MemoryError, match="not free"):
        einfold.plan("km->m", einfold.Spec((2**24, 2**14), "float32", device="cuda")).tune()


def test_a_recorded_program_is_tuned_by_another_process(tuning_path, tmp_path):
    a, calls = integers(64, 500, 33, dtype=torch.int32)[::2, :, 1:], tmp_path / "calls.jsonl"
    with einfold.record(calls):
        einfold.contract("ikj->ji", a, out_dtype="int32")
    command = [sys.executable, "-m", "einfold", "tune", calls, "--seconds", "1"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, timeout=300)
    plan = einfold.plan("ikj->ji", a, out_dtype="int32")
    assert "tuned:" in str(plan)
    testing.assert_equal(plan(a), a.sum(1).T)
