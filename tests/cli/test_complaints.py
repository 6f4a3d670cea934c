"""Bad input gets one line, which names its real cause, and destroys nothing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from einfold.cli import main

CASE = '{"name": "a", "eq": "ik,kj->ij", "extents": {"i": 2, "j": 2, "k": 2}, "dtype": "f32"}'
PEERS = "suite,name,dtype,torch_us,cutensor_us\nmine,a,float32,2,1\n"
FILES = {"mine.jsonl": CASE, "cut.jsonl": CASE[:11], "peers.csv": PEERS, "old.gemm.csv": "Problem;Provider\n"}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("explain ml --extents b=4", "--extents does not go with the suite ml."),
        ("explain mine.jsonl --extents i=4", "--extents does not go with the suite mine.jsonl."),
        ("explain ik,kj", "label i of 'ik,kj' has no extent."),
        ("tune ml chem --extents b=4", "--extents does not go with the suite ml."),
        ("profile ml --extents b=4", "ml is a suite, which `einfold bench` runs."),
        ("bench --repeats 0", ". See --help."),
        ("bench cut.jsonl", "one JSON object. Unterminated string."),
        ("bench mine.jsonl --recorded peers.csv --max-mb 1", "--recorded does not go with --max-mb"),
        ("bench chem -k foo* --device cpu --max-mb 1 --repeats 1 --csv mine.jsonl", "would overwrite mine.jsonl"),
        ("tune chem --csv mine.jsonl", "would overwrite mine.jsonl"),
        ("bench mine.jsonl --device cpu --csv link.csv", "would overwrite link.csv"),
        ("calibrate --seconds 0", "seconds must be above 0"),
        ("calibrate --save-timings mine.jsonl", "would overwrite mine.jsonl"),
        ("calibrate --from-timings a.json --seconds 5", "--seconds does not go with --from-timings."),
        ("calibrate --from-timings missing.json", "missing.json: No such file"),
        ("tune chem --csv missing/a.csv", "missing/a.csv: No such file"),
        ("profile --mode=dry_run --device=cpu --stages=3 --output=old --append", "does not start with a header"),
    ],
)
def test_the_cause_is_named(tmp_path, monkeypatch, capsys, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    Path("link.csv").hardlink_to("mine.jsonl")
    assert main(arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert complaint in line
    assert {name: Path(name).read_text() for name in FILES} == FILES


def test_no_advice_comes_before_a_complaint(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPENBLAS_CORETYPE", os.environ.get("OPENBLAS_CORETYPE", "Haswell"))
    assert main(["bench", "chem", "--device", "cpu", "--csv", str(path := tmp_path / "missing" / "a.csv")]) == 2
    assert capsys.readouterr().err == f"einfold: {path}: No such file or directory.\n"


def test_the_tests_do_not_follow_the_shell(tmp_path):
    (damaged := tmp_path / "tuning.json").write_text("{")
    shell = {"EINFOLD_DEBUG": "4", "EINFOLD_RECORD": str(tmp_path / "calls.jsonl"), "FORCE_COLOR": "1", "COLUMNS": "20"}
    shell |= {"EINFOLD_TUNING_FILE": str(damaged), "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"{__file__}::test_good_input_gets_no_complaint"
    finished = subprocess.run(command, env=os.environ | shell, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stdout
    assert list(tmp_path.iterdir()) == [damaged]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_good_input_gets_no_complaint(capsys):
    assert main(["explain", "mk,kn->mn", "--extents", "mnk=64", "--device", "h100"]) == 0
    assert main(["profile", "--m=8", "--n=8", "--k=8", "--A=f32", "--device=cpu", "--profiling-enabled=false"]) == 0
    assert main(["layout", "(2,32):(32,1)"]) == 0
    output = capsys.readouterr()
    assert (output.err, "\x1b" in output.out) == ("", False)


def test_calibration_without_torch_says_so(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["calibrate"]) == 2
    output, errors = capsys.readouterr()
    assert not output and errors.count("\n") == 1 and "needs torch" in errors
