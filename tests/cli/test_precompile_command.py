"""`einfold precompile`, on few and small kernels."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from einfold.cli import main
from einfold.core import disk_cache, dtypes
from einfold.engines import engine_for
from einfold.engines.cpu.engine import CpuEngine
from einfold.engines.cuda.runtime import compiler
from einfold.engines.cuda.runtime.launch import launches_of
from einfold.frontend.planner import plan_call
from einfold.profiler import precompiler, suite

LINE = {"eq": "bmk,nkb->nm", "shapes": [[3, 40, 70], [40, 70, 3]], "dtype": "float64"}
CASE = {"name": "small", "eq": "m,m->m", "extents": {"m": 8}, "dtype": "float32", "alpha": 2}
PROGRAM = """
import numpy as np, einfold
from einfold.core import disk_cache
einfold.einsum("bmk,nkb->nm", np.ones((3, 40, 70), "f"), np.ones((40, 70, 3), "f"))
print(len(disk_cache.compiled_here))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EINFOLD_CACHE_DIR", str(tmp_path / "cache"))
    Path("trace.jsonl").write_text(f"{json.dumps(LINE)}\n{json.dumps({'left_out': 'an epilogue'})}")
    Path("suite.jsonl").write_text(json.dumps(CASE))
    return tmp_path / "cache"


@pytest.fixture
def kernel():
    return next(iter(engine_for("cpu").stock_kernels(dtypes.float32)))


def test_a_program_compiles_nothing_after_its_trace_was_precompiled(folder, capsys):
    assert main(["precompile", "trace.jsonl", "--dtype", "f32", "--device", "cpu"]) == 0
    printed, count = capsys.readouterr(), len(disk_cache.sizes())
    assert count > 0
    assert f": {count} needed, {count} compiled in " in printed.out
    assert printed.out.endswith(f"They are in {folder}\n")
    assert printed.err == "einfold: trace leaves out 1 of its program's 2 calls: 1 with an epilogue.\n"
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], env=settings) == b"0\n"


def test_a_named_gpu_needs_no_gpu(monkeypatch, capsys):
    assert main(["precompile", "suite.jsonl", "--device", "A100"]) == 0
    assert "Kernels for sm_80 with NVRTC {}.{}: ".format(*compiler.nvrtc_version()) in capsys.readouterr().out
    monkeypatch.setattr(compiler, "compile_source", Mock(side_effect=AssertionError("It was not in the cache.")))
    [step] = plan_call(suite.read("suite.jsonl")[0].call("a100")).steps
    assert [compiler.binary(launch.source, "sm_80")[:4] for launch in launches_of(step.schedule)] == [b"\x7fELF"]


@pytest.mark.parametrize("device", ["cpu", "h100"])
def test_a_block_sparse_case_has_its_kernels_compiled(monkeypatch, device):
    case = {"name": "z2", "eq": "ik,kj->ij", "dtype": "f64", "sections": dict.fromkeys("ijk", (30, 20))}
    Path("sparse.jsonl").write_text(json.dumps(case | {"a_blocks": [[0, 0], [1, 1]], "b_blocks": [[0, 1], [1, 0]]}))
    monkeypatch.setattr(precompiler, "compile_all", compile_all := Mock(return_value=0))
    assert main(["precompile", "sparse.jsonl", "--device", device]) == 0
    engine, kernels = engine_for(device), compile_all.call_args.args[0]
    schedule = engine.schedule_sparse(
        suite.read("sparse.jsonl")[0].problem, engine.allowed_threads(1, shares_cores=False)
    )
    assert set(kernels) >= set(engine.kernels(schedule)) != set()


def test_types_alone_give_their_stock_and_only_missing_kernels_count(monkeypatch, capsys):
    first, second, third = list(engine_for("cpu").stock_kernels(dtypes.float32))[:3]
    stocks = {dtypes.float32: [first, second], dtypes.int8: [second, third]}
    monkeypatch.setattr(CpuEngine, "stock_kernels", lambda engine, dtype: stocks[dtype])
    engine_for("cpu").compile(second)
    assert main(["precompile", "--dtype", "f32", "--dtype", "int8", "--device", "cpu"]) == 0
    assert ("3 needed, 2 compiled" in capsys.readouterr().out, len(disk_cache.sizes())) == (True, 3)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "name a suite or a trace, or a type with --dtype."),
        ("--dtype f17", "dtype 'f17' is not one of"),
        ("--dtype f32 --device v100", "The device must be one of"),
        ("trace.jsonl gpu_dmgr --device h100", "gpu_dmgr is neither a file nor"),
    ],
)
def test_bad_input_writes_nothing(folder, capsys, arguments, complaint):
    assert main(["precompile", *arguments.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert (complaint in line, folder.exists()) == (True, False)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(Path.touch, "File exists"), (lambda folder: (folder.mkdir(), folder.chmod(0o777)), "other users may write to")],
)
def test_a_cache_that_cannot_be_written_is_an_error_before_any_work(folder, monkeypatch, capsys, spoil, cause):
    spoil(folder)
    monkeypatch.setattr(precompiler, "plan_call", planner := Mock())
    assert (main(["precompile", "suite.jsonl", "--device", "cpu"]), planner.call_count) == (2, 0)
    assert capsys.readouterr().err.startswith(f"einfold: Kernels cannot be stored in {folder}: {cause}")


def test_a_cache_that_fails_later_is_an_error_too(folder, kernel):
    folder.touch()
    with pytest.raises(OSError, match=r"Kernels cannot be stored in .*: Not a directory"):
        precompiler.compile_all([kernel], None, Mock())


class OnArrival:
    """A kernel that makes a call in the worker that receives it."""

    def __init__(self, function, *arguments):
        self._call = function, arguments

    def __reduce__(self):
        return self._call


def test_ctrl_c_ends_workers_that_are_busy(kernel):
    others, workers = set(multiprocessing.active_children()), set()

    def interrupt():
        workers.update(set(multiprocessing.active_children()) - others)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        precompiler.compile_all([kernel, OnArrival(time.sleep, 60)], None, interrupt)
    assert {worker.exitcode for worker in workers} <= {-signal.SIGKILL, -signal.SIGTERM}
    assert workers


def test_a_worker_that_dies_is_an_error():
    with pytest.raises(OSError, match="A compiling process was killed"):
        precompiler.compile_all([OnArrival(os._exit, 9)], None, Mock())
