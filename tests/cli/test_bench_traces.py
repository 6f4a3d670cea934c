"""`einfold bench` on traces. Only the first test starts processes; in the others they are scripted."""

import csv
import json
import marshal
import os
import threading
from pathlib import Path

import pytest

from einfold.cli import bench_traces, main
from einfold.core.forks import WORKER_PREFIX
from einfold.engines.cuda.runtime import driver
from einfold.errors import CudaError
from einfold.profiler import replay

LINE = {"eq": "bmk,nkb->nm", "shapes": [[3, 40, 70], [40, 70, 3]], "dtype": "float32", "calls": 2}


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Run `einfold bench` beside two traces: its exit status, output with single spaces, and CSV rows."""
    for thread in threading.enumerate():  # what an earlier test compiles ahead would go to this one's cache
        if thread.name == f"{WORKER_PREFIX}compile":
            thread.join()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EINFOLD_CACHE_DIR", str(tmp_path / "users"))
    Path("one.jsonl").write_text(json.dumps(LINE))
    Path("two.jsonl").write_text(f"{json.dumps(LINE)}\n{json.dumps({'left_out': 'an alpha', 'calls': 3})}")

    def run(arguments):
        status = main(["bench", *arguments.split(), "--csv", "out.csv"])
        rows = list(csv.DictReader(Path("out.csv").read_text().splitlines())) if Path("out.csv").exists() else None
        return status, " ".join("".join(capsys.readouterr()).split()), rows

    return run


class Processes:
    """Stands in for them. Stock has 3 kernels, and a trace needs 2 of those and 1 more."""

    def __init__(self):
        self.started, self.jobs, self.settings = [], [], []
        self.firsts = {"einfold": iter([9, 2, 9, 2]), "numpy": iter([4, 16]), "torch": iter([8, 32])}
        self.changes = {}

    def __call__(self, arguments, settings, message=b""):
        job = marshal.loads(message) if message else {"contestant": " ".join(arguments[2:])}
        name, cache = job["contestant"], Path(settings["EINFOLD_CACHE_DIR"])
        self.started.append(name)
        self.jobs.append(job)
        self.settings.append(settings)
        cache.mkdir(0o700, exist_ok=True)
        for kernel in "abc" if not message else "bcd" if name == "einfold" else "":
            (cache / f"einfold-kernel-{kernel}.bin").touch()
        outcome = {"first": next(self.firsts[name]), "warm": 1, "error": 0.5, "wrong": []} if message else {}
        return json.dumps(outcome | self.changes.get(name, {})).encode()


@pytest.fixture
def processes(monkeypatch):
    monkeypatch.setattr(replay, "_python", scripted := Processes())
    return scripted


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_real_run_fills_every_column_and_leaves_the_users_files_alone(bench, tmp_path, monkeypatch, device):
    monkeypatch.setenv("EINFOLD_RECORD", "recorded.jsonl")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    status, output, [row] = bench(f"one.jsonl --device {device}")
    assert (status, row["status"], row["distinct"], row["calls"]) == (0, "ok", "1", "2"), output
    assert {column for column, value in row.items() if not value} == {"notes"}
    assert int(row["kernels"]) > 0
    assert sorted(os.listdir()) == ["one.jsonl", "out.csv", "two.jsonl"]


def test_the_report_has_the_ratios_to_the_fastest_peer_and_their_mean(bench, processes):
    status, output, rows = bench("one.jsonl two.jsonl --device cpu --torch")
    assert (status, processes.started) == (0, ["einfold", "einfold", "numpy", "torch"] * 2)
    assert [job["library"] for job in processes.jobs[:4]] == ["numpy", "numpy", "numpy", "torch"]
    assert [job["is_checked"] for job in processes.jobs[:4]] == [True, False, False, False]
    assert "one float32 1 9.000 3 2.000 1.000 4.000 1.000 8.000 1.000 2.00 1.00" in output
    assert "! two leaves out 3 of its program's 5 calls: 3 with an alpha." in output
    assert output.endswith("geometric mean 4.00 1.00 worst 2.00 1.00")
    assert [(row["kernels"], row["kept_s"], row["first_speedup"]) for row in rows] == [("3", "2", "2"), ("3", "2", "8")]


def test_repeats_take_turns_and_give_the_median(bench, processes):
    processes.firsts = {"einfold": iter([9, 1, 7, 2]), "numpy": iter([50, 3, 6])}
    _, _, [row] = bench("one.jsonl --device cpu --repeats 3")
    assert processes.started == ["einfold", *["einfold", "numpy"] * 3]
    assert (row["empty_s"], row["kept_s"], row["numpy_first_s"]) == ("9", "2", "6")


def test_precompiled_counts_the_kernels_beyond_stock_and_fills_the_stock_once(bench, processes):
    processes.firsts["einfold"] = iter([9, 5, 2] * 2)
    _, _, rows = bench("one.jsonl two.jsonl --device cpu --precompiled --dtype f64")
    assert [name for name in processes.started if " " in name] == ["precompile --device=cpu --dtype=float64"]
    columns = "dtype", "kernels", "precompiled_s", "more_kernels"
    assert [[row[column] for column in columns] for row in rows] == [["float64", "3", "5", "1"]] * 2


def test_a_built_in_trace_runs_on_its_device_with_no_warm_compiler_cache(bench, processes, monkeypatch):
    monkeypatch.setattr(driver, "device_name", lambda index: "a scripted H100")
    monkeypatch.setenv("CUDA_CACHE_PATH", "users")
    _, _, [row] = bench("GPU_ccsd")
    assert [(job["contestant"], job["library"], job["device"]) for job in processes.jobs] == [
        *[("einfold", "torch", "cuda")] * 2,
        ("torch", "torch", "cuda"),
    ]
    assert [settings["CUDA_CACHE_PATH"] == "users" for settings in processes.settings] == [False, False, True]
    assert (row["trace"], row["distinct"], row["calls"], row["device"]) == ("gpu_ccsd", "37", "555", "a scripted H100")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"wrong": [0]}, "WRONG: 1 of 1 distinct calls differ from the array library's. The first is call 1, bmk"),
        ({"failure": "MemoryError: too much"}, "FAILED: MemoryError: too much"),
    ],
)
def test_a_trace_that_does_not_pass_has_no_times(bench, processes, change, words):
    processes.changes["einfold"] = change
    status, output, [row] = bench("one.jsonl --device cpu")
    assert (status, processes.started, row["empty_s"], row["first_speedup"]) == (1, ["einfold"], "", "")
    assert words in output


def test_a_peer_that_fails_is_left_out(bench, processes):
    processes.changes["numpy"] = {"failure": "TypeError: no"}
    status, _, [row] = bench("one.jsonl --device cpu --torch")
    assert (status, row["numpy_first_s"], row["first_speedup"]) == (0, "", "4")
    assert row["notes"] == "numpy failed: TypeError: no"


def test_a_process_that_dies_is_a_failure(bench, tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text("import os\nos.kill(os.getpid(), 9)")
    monkeypatch.setattr(replay, "SCRIPT", script)
    status, output, _ = bench("one.jsonl --device cpu")
    assert (status, "FAILED: a process was killed by signal 9." in output) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("one.jsonl gemm", "gemm is a suite, and suites and traces are measured in separate runs."),
        ("one.jsonl missing.jsonl", "missing.jsonl is neither a file nor"),
        ("cpu_ccsd gpu_ccsd", "for both the CPU and the GPU"),
        ("gpu_ccsd", "there is no GPU to replay on. No driver."),
        ("one.jsonl --plot out.png", "--plot does not go with a trace."),
        ("traces --quick", "--quick does not go with a trace."),
        ("gemm --precompiled", "--precompiled and --torch are for traces."),
        ("cpu_ccsd --dtype e4m3", "cannot be in float8_e4m3fn"),
        ("cpu_ccsd --torch", "--torch needs torch"),
    ],
)
def test_bad_input_starts_and_writes_nothing(bench, processes, monkeypatch, arguments, complaint):
    def device_name(index):
        raise CudaError("No driver.")

    monkeypatch.setattr(driver, "device_name", device_name)
    monkeypatch.setattr(bench_traces, "find_spec", lambda name: "--torch" not in arguments)
    status, output, rows = bench(arguments)
    assert (status, rows, processes.started) == (2, None, [])
    assert complaint in output
