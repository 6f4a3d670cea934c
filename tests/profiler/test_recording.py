import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from profiler.random_contractions import calls

import einfold
from einfold.cli import main
from einfold.core.problem import ROLES, size
from einfold.frontend.dispatch import forget_warm_calls
from einfold.frontend.program import listeners
from einfold.profiler import recorder, suite
from einfold.profiler.devices import open_machine
from einfold.profiler.harness import Options, measure
from einfold.profiler.inputs import einfold_call, random_inputs
from einfold.profiler.suite import shrink

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
CHECK_ONLY = Options(is_timed=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "calls.jsonl"


@contextmanager
def scheduled():
    """The problems of the steps that run meanwhile."""
    problems = []

    def listener(program):
        problems.extend(step.problem for step in program.steps if size(step.problem.k))

    listeners.append(listener)
    forget_warm_calls()
    try:
        yield problems
    finally:
        listeners.remove(listener)


def essence(problem, aligned=True):
    """All but the labels and the order of the fused modes."""
    fused = problem.fused()
    groups = tuple(tuple(sorted(mode[1:] for mode in modes)) for modes in (fused.m, fused.n, fused.k, fused.l))
    elements = tuple(x and (x.dtype, x.conjugate, aligned and x.alignment) for x in map(fused.element, ROLES))
    return groups, elements, fused.accumulator, fused.scalar, fused.activation, fused.tf32


def rounds_long_integers(problem):
    """As a step of torch's einsum may, where another operand is a float. `contract` cannot."""
    operands = {element.dtype.name for element in (problem.a, problem.b) if element}
    return bool(operands & {"int64", "uint64"}) and problem.accumulator.name in ("float32", "complex64")


def equations(path):
    return [case.equation for case in suite.read(path)]


@pytest.mark.filterwarnings("error", "ignore:A step of .* takes .*int64")
@pytest.mark.parametrize("library", ["numpy", "cpu", CUDA])
def test_a_random_call_reads_back_as_its_own_problems_and_they_pass(path, library):
    machine = open_machine("cuda" if library == "cuda" else "cpu")

    @settings(max_examples=8 if library == "cuda" else 80)
    @given(st.data())
    def check(data):
        call = data.draw(calls(library))
        path.write_text("")
        with scheduled() as problems, einfold.record(path), suppress(TypeError, ValueError, MemoryError):
            call()
        assume(problems and not any(map(rounds_long_integers, problems)))
        cases = suite.read(path)
        recorded = [essence(case.problem) for case in cases]
        assert len(set(recorded)) == len(recorded)
        assert set(recorded) >= set(map(essence, problems))
        assert "max_bytes" in call.keywords or set(recorded) == set(map(essence, problems))  # a last slice is shorter
        for case in cases:
            with scheduled() as replayed:
                result = measure(machine, case, CHECK_ONLY)
            assert result.passed, (path.read_text(), result.notes)
            assert library != "cuda" or list(map(essence, replayed)) == [essence(case.problem)]

    check()


def test_a_built_in_cases_problem_is_the_one_that_its_call_makes():
    for case in suite.select(suite.DENSE):
        assert case.steps == [case.problem]
    machine = open_machine("cpu")
    for case in suite.select(suite.DENSE):
        small = shrink(case, 300)
        with scheduled() as problems:
            call = einfold_call(small, random_inputs(machine, small))
            call(out=np.empty(small.shapes[-1], small.result_dtype.name), precision="highest")
        # NumPy's arrays do not show their alignment, and a CPU has no TF32.
        assert [essence(each, aligned=False)[:-1] for each in problems] == [essence(small.problem, aligned=False)[:-1]]


def test_lines_are_readable_and_bench_runs_them(path, capsys):
    x, weight, bias = torch.ones(8, 6), torch.ones(5, 16)[:, 1:7], torch.ones(5)
    with einfold.record(path):
        einfold.contract("ti,oi->to", x, weight, bias, activation="relu")
        einfold.einsum("λμ->λ", x)
    assert list(map(json.loads, path.read_text().splitlines())) == [
        {
            "name": "1_multiply_m8n5k6",
            "eq": "ti,oi->to",
            "extents": {"i": 6, "o": 5, "t": 8},
            "dtype": "float32",
            "activation": "relu",
            "c": "o",
            "strides": {"b": [16, 1]},
            "alignment": {"b": 4},
        },
        {"name": "2_sum_m8k6", "eq": "mk->m", "extents": {"k": 6, "m": 8}, "dtype": "float32"},
    ]
    assert main(["bench", str(path), "--device", "cpu", "--repeats", "1"]) == 0
    assert "2/2" in capsys.readouterr().out


@pytest.mark.parametrize("device", ["numpy", "cpu", CUDA])
def test_warm_calls_and_plans_are_recorded_only_within_the_block(path, device):
    a, b, c = (np.ones((n, n)) if device == "numpy" else torch.ones(n, n, device=device) for n in (4, 5, 6))
    plan = einfold.plan("ab,cb->ac", b, b)

    def run():
        einfold.einsum("ij,jk->ik", a, a)
        plan(b, b)

    run()
    with einfold.record(path):
        einfold.plan("xy,xy->", c, c)
        run()
        assert equations(path) == ["ij,jk->ik", "ab,cb->ac"]
        run()
        einfold.matmul(a, a)
    einfold.matmul(c, c)
    assert equations(path) == ["ij,jk->ik", "ab,cb->ac"]


def test_a_backward_pass_is_recorded(path):
    a, b = torch.ones(2, 3, requires_grad=True), torch.ones(3, 5, requires_grad=True)
    result = einfold.matmul(a, b)
    with einfold.record(path):
        result.backward(torch.ones(2, 5))
    assert sorted(sorted(case.shapes[-1]) for case in suite.read(path)) == [[2, 3], [3, 5]]


def test_a_jax_function_that_was_compiled_before_is_recorded(path):
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        function, a = jax.jit(lambda a: einfold.einsum("ij,kj->ik", a, a, max_bytes=99)), jax.numpy.ones((3, 7))
        function(a).block_until_ready()
        with einfold.record(path):
            function(a).block_until_ready()
    assert [case.shapes for case in suite.read(path)] == [[(3, 7), (3, 7), (3, 3)]]


def test_the_short_last_slice_is_recorded(path):
    a, b = torch.ones(7, 64), torch.ones(64, 64)
    arguments = "ij,jk,kl->il", a, b, b
    options = {"optimize": [(0, 1), (0, 1)], "max_bytes": 1024}
    assert "slices" in str(einfold.plan(*arguments, **options))
    with einfold.record(path):
        einfold.einsum(*arguments, **options)
    assert {case.extents["i"] for case in suite.read(path)} == {4, 3}


def test_a_step_that_summed_no_operand_first_is_replayed_as_one_step(path):
    a, b = torch.ones(64, 40), torch.ones(40)
    with scheduled() as problems, einfold.record(path):
        einfold.contract("ij,k->ik", a, b, workspace=0)
    [case] = suite.read(path)
    assert list(map(essence, case.steps)) == list(map(essence, problems))
    assert case.strides == {"b": (0, 1)}


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_a_step_that_no_case_describes_is_named_once(path):
    values, out = np.ones(3, complex), np.empty(3)
    complaint = r'einsum\("i->i"\) is not recorded.*imaginary'
    with pytest.warns(UserWarning, match=complaint) as caught, einfold.record(path):
        for label in "ij":
            einfold.einsum(f"{label}->{label}", values, out=out, casting="unsafe")
        einfold.matmul(out, out)
    assert [warning.category for warning in caught].count(UserWarning) == 1
    assert equations(path) == ["k,k->"]


def test_a_suite_that_exists_keeps_its_cases_and_gains_only_new_ones(path):
    mine = '\ufeff\r\n{"name": "mine", "eq": "ab,bc->ac", "extents": {"a": 2, "b": 2, "c": 2}, "dtype": "F32"}'
    path.write_bytes(mine.encode())
    with einfold.record(path):
        for n in (2, 3):
            einfold.matmul(torch.ones(n, n), torch.ones(n, n))
    assert [case.name for case in suite.read(path)] == ["mine", "3_multiply_m3n3k3"]


@pytest.mark.parametrize(
    ("name", "error", "complaint"),
    [("train.py", ValueError, r"train\.py:1"), (".", ValueError, "regular file"), ("no/x.jsonl", OSError, "no/x")],
)
def test_a_file_that_cannot_be_added_to_is_refused_at_once(tmp_path, name, error, complaint):
    (tmp_path / "train.py").write_text("import einfold")
    with pytest.raises(error, match=complaint), einfold.record(tmp_path / name):
        pass
    assert (tmp_path / "train.py").read_text() == "import einfold"
    assert not listeners


def test_the_program_goes_on_when_the_disk_is_full(path, monkeypatch):
    write = os.write
    with einfold.record(path):
        einfold.matmul(np.ones(2), np.ones(2))
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match="stopped recording.*no space"):
            patch.setattr(os, "write", lambda file, data: write(file, data[:9]))
            assert einfold.matmul(np.ones(3), np.ones(3)) == 3
    assert len(suite.read(path)) == 1


def test_recording_stops_at_its_limit(path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_PROBLEMS", 2)
    with pytest.warns(UserWarning, match="limit is 2") as caught, einfold.record(path):
        for n in range(2, 7):
            einfold.matmul(np.ones(n), np.ones(n))
    assert (len(caught), len(suite.read(path))) == (1, 2)


def test_threads_write_each_problem_once(path):
    start = Barrier(4)

    def work(_):
        start.wait()
        for n in range(2, 22):
            einfold.matmul(np.ones(n), np.ones(n))

    with einfold.record(path), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert [case.name for case in suite.read(path)] == [f"{n - 1}_multiply_k{n}" for n in range(2, 22)]


def start(program, recording):
    source = str(Path(einfold.__file__).parents[1])
    environment = os.environ | {"EINFOLD_RECORD": str(recording), "PYTHONPATH": source}
    command = sys.executable, "-c", f"import os, numpy as np, einfold\n{program}"
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def test_processes_share_a_file_that_outlives_their_crash(path):
    program = "os.fork()\nfor n in range(2, 42): einfold.matmul(np.ones(n), np.ones(n))\nos._exit(9)"
    for process in [start(program, path) for _ in range(2)]:
        process.communicate()
        assert process.returncode == 9
    assert [case.name for case in suite.read(path)] == [f"{n - 1}_multiply_k{n}" for n in range(2, 42)]
    assert list(path.parent.iterdir()) == [path]


def test_a_child_that_was_forked_under_the_lock_does_not_keep_it(path):
    program = """
from einfold.profiler import recorder
append, (until_exit, parent) = recorder.append, os.pipe()

def fork_and_append(file, line):
    if not os.fork():
        os.close(parent)
        os.read(until_exit, 1)
        os._exit(0)
    append(file, line)

recorder.append = fork_and_append
for n in (2, 3): einfold.matmul(np.ones(n), np.ones(n))
"""
    with start(program, path) as process:
        try:
            process.communicate(timeout=120)
        finally:
            process.kill()
    assert [case.name for case in suite.read(path)] == ["1_multiply_k2", "2_multiply_k3"]


def test_recording_imports_no_module_that_only_unix_has(path):
    program = f"""
import filelock, sys
sys.modules["fcntl"] = None
with einfold.record({str(path)!r}): einfold.matmul(np.ones(2), np.ones(2))
"""
    assert start(program, "").communicate()[1] == ""
    assert [case.name for case in suite.read(path)] == ["1_multiply_k2"]


def test_a_bad_setting_is_pointed_out_and_the_program_runs(tmp_path):
    process = start("einfold.matmul(np.ones(2), np.ones(2))", tmp_path / "missing" / "calls.jsonl")
    assert "is ignored: [Errno 2]" in process.communicate()[1]
    assert process.returncode == 0
