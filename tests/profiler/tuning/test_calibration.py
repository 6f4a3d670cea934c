"""`einfold calibrate`: the fit, on times from a simulated GPU; its two files; and the command, on the emulator."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from math import exp
from random import Random
from types import SimpleNamespace

import pytest
from emulated_machine import EmulatedMachine, column_sums
from gpu_models import H20, RTX_4090

from einfold.cli import main
from einfold.core import dtypes
from einfold.engines.cuda.decide import calibration_file
from einfold.engines.cuda.decide.calibration_file import calibrated, with_constants
from einfold.engines.cuda.decide.choice import Choice
from einfold.engines.cuda.decide.planner import route_for
from einfold.engines.cuda.engine import CudaEngine
from einfold.engines.cuda.gpu import H100
from einfold.engines.cuda.runtime import driver
from einfold.profiler import tuning
from einfold.profiler.calibration import fitting, measuring
from einfold.profiler.calibration.problems import generated_case, sampled_routes
from einfold.profiler.calibration.timings import Sample, Timings
from einfold.profiler.case import Case

TRUE_CONSTANTS = {"per_tile": 4000, "per_async_copy": 45, "load_latency": 3000, "copy_share": 0.5, "mma_f64_rate": 80}
# Those of the generated problems that are quick to plan.
NUMBERS = 0, 2, 3, 7, 13, 14, 15, 21, 22, 26, 29, 36, 40, 43, 47, 57, 68, 79


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EINFOLD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "worker_processes", lambda: ThreadPoolExecutor(1))
    return tmp_path / "cache"


@pytest.fixture
def workers():
    with ThreadPoolExecutor(1) as workers:
        yield workers


@cache
def simulated_samples():
    """Designs that are picked by an H100's rates, and timed on a GPU with other rates and 1% of noise."""
    true, random, samples = with_constants(H100, TRUE_CONSTANTS), Random(0), []
    for number in NUMBERS:
        case = generated_case(number, H100)
        problem = case.problem.fused()
        routes = (route_for(problem, true, each.choice) for each in sampled_routes(problem, H100, H100, number))
        samples.append(Sample(case, {each.choice: each.seconds * exp(random.gauss(0, 0.01)) for each in routes}))
    return samples


def test_the_fit_recovers_other_rates_and_picks_better_designs(workers):
    training, held_out = fitting.split(simulated_samples())
    assert not {each.case.name for each in training} & {each.case.name for each in held_out}
    fitted = fitting.fit(training, H100, workers, [*TRUE_CONSTANTS, "per_box", "per_late_factor"])
    assert {name: getattr(fitted.rates, name) for name in TRUE_CONSTANTS} == pytest.approx(TRUE_CONSTANTS, rel=0.2)
    assert fitted.rates.per_late_factor == H100.rates.per_late_factor  # no design depends on it
    before, after = (fitting.score(held_out, gpu, workers) for gpu in (H100, fitted))
    assert after.regret < 1.01 < before.regret and after.error < 1.03 < before.error


@pytest.mark.parametrize("gpu", [H20, RTX_4090], ids=lambda gpu: gpu.name)
def test_generated_problems_suit_the_gpu(gpu):
    cases = [generated_case(number, gpu) for number in range(14)]
    assert all(3e-6 <= gpu.rates.floor_seconds(case.problem) < 1e-3 and case.footprint < 2**29 for case in cases)
    assert cases[5] == generated_case(5, gpu)


def test_only_a_peak_that_is_far_off_is_corrected():
    measured = H100.peaks._replace(half_flops=650e12, double_flops=1e12, bandwidth=4e12)
    gpu = Timings(H100, measured, []).corrected_gpu
    assert gpu.peaks == measured._replace(half_flops=800e12) and not gpu.has_fast_f64


def test_calls_are_planned_by_the_stored_fit_of_their_own_model(monkeypatch):
    problem = Case("product", "mk,nk->mn", {"m": 128, "n": 128, "k": 8192}, dtypes.bfloat16).problem
    monkeypatch.setattr(driver, "open_device", [SimpleNamespace(gpu=H100), SimpleNamespace(gpu=H20)].__getitem__)
    assert CudaEngine.named("cuda:0").schedule(problem).choice.reduction == "parallel"
    calibration_file.write(fitted := with_constants(H100, {"second_pass_seconds": 8e-5}))
    assert (CudaEngine.named("cuda:0").gpu, CudaEngine.named("cuda:1").gpu) == (fitted, H20)
    assert CudaEngine.named("cuda:0").schedule(problem).choice.reduction != "parallel"
    calibration_file.location(H100).unlink()
    assert CudaEngine.named("cuda:0").gpu == H100


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"format": "einfold tuning"}, 'lacks "format": "einfold calibration"'),
        ({"version": 2}, "its version is 2"),
        ({"gpu": "NVIDIA L4"}, 'it is for "NVIDIA L4" with 132'),
        ({"multiprocessors": 114}, "with 114 multiprocessors"),
        ({"peaks": {}}, "the peaks must be an object with bandwidth"),
        ({"peaks": H100.peaks._replace(clock=0)._asdict()}, "clock must be a number from"),
        ({"constants": []}, "constants must be an object"),
        ({"constants": {"overlap": 300}}, "no constant 'overlap'"),
        *(({"constants": {"per_tile": x}}, "per_tile must be a number") for x in (-1, 1e300, float("nan"), "9", True)),
        (b'{"format": "einfold calib', "it is damaged"),
        (b"\xff\xfe\xfd", "it is damaged"),
        (bytes(2**17), "at most 65,536 bytes"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_bad_file_is_named_and_left_out(change, complaint):
    calibration_file.write(with_constants(H100, {"per_tile": 2000}))
    path = calibration_file.location(H100)
    path.write_bytes(
        change if isinstance(change, bytes) else json.dumps(json.loads(path.read_text()) | change).encode()
    )
    with pytest.warns(RuntimeWarning, match=f"{path.name} cannot be used: .*{complaint}.*planned without it"):
        assert calibrated(H100) is H100


@pytest.fixture
def saved_timings(tmp_path):
    Timings(H100, H100.peaks, simulated_samples()).write(path := tmp_path / "timings.json")
    return path


@pytest.mark.parametrize(
    ("constants", "flags", "is_stored"),
    [(TRUE_CONSTANTS, [], True), (TRUE_CONSTANTS, ["--dry-run"], False), ({"per_partial_store": 1e5}, [], False)],
)
def test_a_fit_is_stored_unless_it_is_worse(saved_timings, monkeypatch, capsys, constants, flags, is_stored):
    monkeypatch.setattr(fitting, "fit", lambda samples, start, workers: with_constants(start, constants))
    if constants is not TRUE_CONSTANTS:
        calibration_file.write(with_constants(H100, TRUE_CONSTANTS))
    earlier = calibrated(H100)
    assert main(["calibrate", "--from-timings", str(saved_timings), *flags]) == 0
    assert calibrated(H100) == (with_constants(H100, constants) if is_stored else earlier)
    assert ("Delete that file to undo this." if is_stored else "not stored") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("einfold timings", "other", 'lacks "format": "einfold timings"'),
        ('"multiprocessors": 132', '"multiprocessors": 0', "multiprocessors must be a number from 1"),
        ("[9, 0]", '"9.0"', "capability must be a list"),
        ('"us": ', '"us": -', "in problem 1, us must be a number"),
        ('"bfloat16"', '"bfloat17"', "in problem 1, dtype 'bfloat17'"),
        ('"kernel": ', '"widens": true, "kernel": ', "None of the timed designs"),
    ],
)
def test_bad_timings_are_named(saved_timings, capsys, old, new, complaint):
    saved_timings.write_text(saved_timings.read_text().replace(old, new))
    assert main(["calibrate", "--from-timings", str(saved_timings)]) == 2
    assert complaint in capsys.readouterr().err and calibrated(H100) is H100


def test_too_few_problems_are_refused(tmp_path, capsys):
    Timings(H100, H100.peaks, [Sample(column_sums(), {Choice("general"): 1e-5})]).write(tmp_path / "few.json")
    assert main(["calibrate", "--from-timings", str(tmp_path / "few.json")]) == 2
    assert "needs the times of 12 problems, and there are only 1" in capsys.readouterr().err


def test_the_command_times_on_the_gpu_and_anyone_can_repeat_its_fit(tmp_path, monkeypatch, capsys):
    def microseconds(key, _):
        return 10 + 20 / key.split_k if isinstance(key, Choice) else 0.01

    machine, path = EmulatedMachine(microseconds), tmp_path / "timings.json"
    monkeypatch.setattr("einfold.cli.calibrate.open_for_tuning", lambda job: machine)
    monkeypatch.setattr(measuring, "generated_case", lambda number, gpu: column_sums(600 + 8 * number))
    monkeypatch.setattr(measuring, "_PEAK_EXTENT", 64)
    monkeypatch.setattr(measuring, "_PEAK_BYTES", 2**14)
    assert main(["calibrate", "--seconds", "0.001", "--save-timings", str(path)]) == 0
    report, timings, fitted = capsys.readouterr().out, Timings.read(path), calibrated(machine.gpu)

    assert (timings.measured.half_flops, timings.measured.bandwidth) == pytest.approx((2 * 64**3 / 1e-8, 2**14 / 1e-8))
    assert len(timings.samples) == fitting.FEWEST_PROBLEMS
    for _, seconds in timings.samples:
        assert seconds == pytest.approx({choice: microseconds(choice, 0) / 1e6 for choice in seconds}, rel=1e-3)
    assert "4 held-out problems" in report and fitted.rates != machine.gpu.rates

    calibration_file.location(fitted).unlink()
    assert main(["calibrate", "--from-timings", str(path)]) == 0
    assert calibrated(machine.gpu) == fitted
