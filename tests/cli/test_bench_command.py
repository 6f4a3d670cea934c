import csv
import json
from collections import Counter

import pytest
import torch
from rich.console import Console
from threadpoolctl import threadpool_info, threadpool_limits

from einfold import contract
from einfold.cli import main
from einfold.profiler import cpu_machine, devices, inputs, suite
from einfold.profiler.harness import Result, Status
from einfold.profiler.report import Report

NAMES = ["=1+1", "[bold]x[/red]"]


class ScriptedMachine(cpu_machine.CpuMachine):
    """Real results with made-up times: torch takes 2 times as long as einfold on the first case, then 8 times."""

    def __init__(self):
        super().__init__()
        self.name = "a scripted H100"
        self.torch_times = iter([200e-6, 800e-6])

    def time(self, runs, repeats=None):
        times = {"einfold": 100e-6, "plain": 80e-6, "numpy": 1e-3, "torch": next(self.torch_times)}
        return {name: times[name] for name in runs}

    def floor_seconds(self, case):
        return 20e-6 if case.group == "far" else 50e-6


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Run `einfold bench` on a suite of two cases: its exit status, output with single spaces, and CSV rows."""
    monkeypatch.chdir(tmp_path)
    case = {"eq": "akb,ik->bia", "extents": {"a": 8, "b": 9, "i": 16, "k": 32}, "dtype": "float32"}

    def write(changes):
        lines = [json.dumps(case | {"name": name} | change) for name, change in zip(NAMES, changes, strict=True)]
        (tmp_path / "mine.jsonl").write_text("\n".join(lines))

    write([{}, {}])

    def run(*flags, device="cpu", changes=({}, {})):
        write(changes)
        status = main(["bench", "mine.jsonl", "--device", device, "--csv", "out.csv", *flags])
        with open("out.csv") as file:
            return status, " ".join(capsys.readouterr().out.split()), list(csv.DictReader(file))

    return run


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(cpu_machine, "CpuMachine", ScriptedMachine)
    monkeypatch.delitem(cpu_machine._BY_MODULE, "pytblis")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_real_run_fills_every_column(bench, device):
    status, _, rows = bench("--repeats", "1", device=device)
    assert status == 0
    assert [row["status"] for row in rows] == ["ok", "ok"]
    assert {column for row in rows for column, value in row.items() if not value} == {"group", "plain_us", "notes"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_groups_and_8_bit_weights_are_timed_beside_their_peers(bench, device):
    experts = {"eq": "tk,enk->tn", "extents": {"t": 40, "e": 3, "n": 64, "k": 64}, "dtype": "bf16"}
    experts["groups"] = {"label": "t", "by": "e", "sizes": [7, 0, 33]}
    weights = {"eq": "mk,nk->mn", "extents": {"m": 8, "n": 64, "k": 64}, "dtype": "bf16", "b_dtype": "int8"}
    status, _, rows = bench("--repeats", "1", device=device, changes=[experts, weights | {"scale_b": "n"}])
    assert (status, [row["notes"] for row in rows]) == (0, ["", ""])
    peers = ("numpy", "numpy") if device == "cpu" else ("loop", "widened")
    assert all(float(row[f"{peer}_us"]) > 0 for row, peer in zip(rows, peers, strict=True))


def test_every_cpu_peer_runs_with_einfolds_threads(bench, monkeypatch):
    pytblis = pytest.importorskip("pytblis")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    status, output, rows = bench("--repeats", "1", changes=[{}, {"dtype": "int32"}])
    counts = torch.get_num_threads(), pytblis.get_num_threads()
    monkeypatch.undo()
    cpu_machine.installed_peers()
    assert (status, counts) == (0, (1, 1))
    assert "Device: a CPU, on 1 of its cores." in output
    assert [[bool(row[f"{peer}_us"]) for peer in ("numpy", "torch", "pytblis")] for row in rows] == [
        [True, True, True],
        [True, True, False],
    ]


def test_numpy_runs_with_no_more_threads_than_einfold(monkeypatch):
    monkeypatch.setattr(cpu_machine, "thread_count", lambda: 1)
    monkeypatch.setattr(cpu_machine, "_BY_MODULE", {"numpy": cpu_machine._numpy})
    with threadpool_limits(2, "blas"):
        cpu_machine.installed_peers()
        assert {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"} == {1}


def test_a_pinned_blas_is_pointed_out(monkeypatch, capsys):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Nehalem")
    assert main(["bench", "chem", "-k", "foo*", "--device", "cpu", "--max-mb", "1", "--repeats", "1"]) == 0
    assert "OPENBLAS_CORETYPE=Nehalem may slow NumPy" in capsys.readouterr().err


def test_rows_and_means(bench, scripted):
    status, output, rows = bench()
    assert status == 0
    assert "[bold]x[/red] float32 100.0 1000.0 800.0 50.0 0.001 0.2 50% 8.00" in output
    assert "mine float32 2/2 50% 50% 10.00 4.00 4.00 2.00" in output
    assert [(row["name"], row["speedup"]) for row in rows] == [("'=1+1", "2"), (NAMES[1], "8")]


def test_a_suite_of_several_groups_has_a_mean_and_a_worst_of_its_own(bench, scripted):
    _, output, _ = bench(changes=[{"dtype": "int32"}, {"group": "far"}])
    assert output.endswith("vs best peer worst mine all 2/2 32% 20% 10.00 4.00 4.00 2.00")


def test_a_type_has_a_mean_only_where_it_has_several_cases(capsys):
    results = [Result(case, Status.OK, floor=1.0, seconds=2.0) for case in suite.read("streaming")]
    Report(Console(), [result.case for result in results], ()).summarise(results)
    rows = [line.split()[1:3] for line in capsys.readouterr().out.splitlines() if line.startswith("streaming")]
    counts = Counter(result.case.dtype.name for result in results)
    expected = [[dtype, f"{count}/{count}"] for dtype, count in counts.items() if count > 1]
    assert rows == [*expected, ["all", f"{len(results)}/{len(results)}"]]


def test_the_plain_product_is_timed_beside_a_fused_one_and_is_no_peer(bench, scripted):
    _, output, rows = bench(changes=[{"bias": True, "activation": "gelu"}, {}])
    assert "+25.0% on the 80.0 us without bias or activation" in output
    assert [(row["plain_us"], row["speedup"]) for row in rows] == [("80", "2"), ("", "8")]


@pytest.mark.gpu
def test_a_case_that_torch_has_no_kernel_for_keeps_its_share_of_the_floor(bench):
    status, _, rows = bench("--repeats", "1", "--dtype", "int32", device="cuda")
    assert status == 0
    assert all(row["share_of_floor"] and not row["speedup"] and "torch failed" in row["notes"] for row in rows)


def test_recorded_times_are_scaled_by_torch_and_drift_is_flagged(bench, scripted, tmp_path):
    lines = ["suite,name,dtype,torch_us,cutensor_us", "mine,=1+1,float32,220,110", f"mine,{NAMES[1]},float32,400,500"]
    (tmp_path / "peers.csv").write_text("\n".join(lines))
    _, output, rows = bench("--recorded", "peers.csv")
    assert [(row["cutensor_recorded_us"], row["speedup"], row["notes"]) for row in rows] == [
        ("100", "1", ""),
        ("1000", "8", "torch is +100% off its recorded time"),
    ]
    assert "cuTENSOR was not run" in output
    assert "In 1 of the cases" in output


def test_a_wrong_result_fails_the_run(bench, scripted, monkeypatch):
    def one_element_off(*arguments, **keywords):
        contract(*arguments, **keywords)[1, 2, 3] += 0.01

    monkeypatch.setattr(inputs, "contract", one_element_off)
    status, output, rows = bench()
    assert status == 1
    assert "(1, 2, 3)" in output
    assert [(row["status"], row["speedup"]) for row in rows] == [("wrong", "")] * 2


def test_a_failing_peer_is_reported_and_left_out(bench, scripted, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("too many dims")

    monkeypatch.setattr("torch.einsum", refuse)
    status, output, rows = bench()
    assert status == 0
    assert "torch failed: RuntimeError: too many dims" in output
    assert (rows[0]["torch_us"], rows[0]["speedup"]) == ("", "10")


@pytest.mark.parametrize(
    ("error", "exit_status", "statuses"), [(KeyboardInterrupt, 130, ["ok"]), (MemoryError, 1, ["ok", "failed"])]
)
def test_rows_survive_trouble_in_a_later_case(bench, scripted, monkeypatch, error, exit_status, statuses):
    calls = []

    def trouble_on_the_second_case(*arguments, **keywords):
        if len(calls) == 2:  # the first case was checked and warmed up
            raise error
        calls.append(contract(*arguments, **keywords))

    monkeypatch.setattr(inputs, "contract", trouble_on_the_second_case)
    status, output, rows = bench()
    assert (status, [row["status"] for row in rows]) == (exit_status, statuses)
    assert f"mine float32 1/{len(statuses)}" in output


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--bogus", "--bogus"),
        ("--repeats 0", "--repeats"),
        ("--device tpu", "tpu"),
        ("--device cuda", "no GPU"),
        ("--dtype int3", "int3"),
        ("-k nothing*", "nothing*"),
        ("nosuch", "nosuch"),
        ("--csv missing/out.csv", "missing/out.csv"),
        ("--recorded mine.jsonl", "mine.jsonl has no header"),
        ("--recorded bad.csv", "bad.csv:2: torch_us"),
        ("--recorded spaced.csv", "spaced.csv:5: torch_us"),
        ("--recorded peers.csv", "H100"),
        ("--recorded peers.csv --csv ./peers.csv", "overwrite"),
    ],
)
def test_bad_input_is_one_line(bench, tmp_path, monkeypatch, capsys, flags, complaint):
    monkeypatch.setattr(devices, "gpu_obstacle", lambda: "there is no GPU")
    header = "suite,name,dtype,torch_us,cutensor_us\n"
    (tmp_path / "peers.csv").write_text(header + "mine,x,float32,2,1\n")
    (tmp_path / "bad.csv").write_text(header + "mine,x,float32,0,1\n")
    (tmp_path / "spaced.csv").write_text(f"\n{header}\n\nmine,x,float32,0,1\n")
    assert main(["bench", "mine.jsonl", *flags.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert complaint in line


def test_info_names_versions_and_devices(capsys):
    assert main(["info"]) == 0
    names = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert {"einfold", "numpy", "NVRTC", "CPU", "GPU"} <= names
