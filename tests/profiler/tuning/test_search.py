"""The search, on the emulator: what it tries, whom it trusts, and what it keeps."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import pytest
from cuda_planning import plan_problem, schedule_for
from emulated_machine import EmulatedMachine, column_sums

from einfold.cli import main
from einfold.core.config import Config
from einfold.engines.cuda.decide import tuning_file
from einfold.engines.cuda.decide.choice import Choice
from einfold.profiler import tuning
from einfold.profiler.tuning import Job, tune

PROBLEM = column_sums().problem


def tuned(machine, path, *jobs, **options):
    with ThreadPoolExecutor(2) as workers:
        outcomes = dict(tune(jobs or [Job(PROBLEM)], machine, workers, path, **options))
    return [outcomes[index] for index in range(len(outcomes))]


def untuned_choice(machine):
    return plan_problem(PROBLEM, machine.gpu).choice


@cache
def far_slices():
    """Two steps from the planner's, whatever that is."""
    return 8 * untuned_choice(EmulatedMachine(None)).split_k


def nearer_to_far_serial_slices(choice, round_):
    return (
        100
        + 10 * abs(choice.split_k - far_slices())
        + 5 * (choice.reduction != "serial")
        + 50 * (choice.kernel != "reduce")
    )


def test_it_climbs_to_a_choice_that_is_no_neighbour_of_the_untuned_one(tuning_path):
    machine = EmulatedMachine(nearer_to_far_serial_slices)
    [outcome] = tuned(machine, tuning_path)
    best = Choice("reduce", split_k=far_slices(), reduction="serial", stock=outcome.choice.stock)
    assert outcome.choice == best
    assert best not in machine.timer.rounds[0] + machine.timer.rounds[1]
    assert outcome.seconds == pytest.approx(100e-6)
    assert outcome.untuned_seconds == pytest.approx(nearer_to_far_serial_slices(untuned_choice(machine), 0) / 1e6)
    assert not outcome.faults
    assert schedule_for(PROBLEM, machine.gpu, Config(), None).choice == best


@pytest.mark.parametrize("last_time", [99.5, 120])
def test_a_winner_that_does_not_win_again_is_dropped(tuning_path, last_time):
    def lucky_until_alone(choice, round_):
        if choice == untuned_choice(machine):
            return 100
        return last_time if round_ > 1 and len(machine.timer.rounds[-1]) == 2 else 50 + choice.split_k

    machine = EmulatedMachine(lucky_until_alone)
    [outcome] = tuned(machine, tuning_path)
    assert (outcome.choice, outcome.speedup) == (untuned_choice(machine), 1)


@pytest.mark.parametrize("flaw", ["leaves out a block", "reads the wrong place", "writes beyond D"])
def test_a_wrong_candidate_is_reported_and_never_timed(tuning_path, monkeypatch, flaw):
    bind = tuning.bind

    def flawed(problem, gpu, choice):
        schedule = bind(problem, gpu, choice)
        if choice.reduction != "parallel" or choice == untuned_choice(machine):
            return schedule
        first, last = schedule.passes
        if flaw == "leaves out a block":
            return replace(schedule, passes=(replace(first, blocks=first.blocks - 1), last))
        if flaw == "reads the wrong place":
            return replace(schedule, passes=(first, replace(last, places={**last.places, "a": first.places["a"]})))
        return bind(problem.with_modes(longer), gpu, choice)

    longer = {mode: mode._replace(extent=mode.extent + 4 * bool(mode.d)) for mode in PROBLEM.kept + PROBLEM.k}
    monkeypatch.setattr(tuning, "bind", flawed)
    machine = EmulatedMachine(lambda choice, round_: 10 if choice.reduction == "parallel" else 100)
    [outcome] = tuned(machine, tuning_path)
    wrong = {trial.choice for trial in outcome.faults}
    assert wrong
    assert all(choice.reduction == "parallel" for choice in wrong)
    assert not wrong & {choice for timed in machine.timer.rounds for choice in timed}


def test_a_workspace_limit_bounds_the_candidates_and_has_its_own_entry(tuning_path):
    machine = EmulatedMachine(lambda choice, round_: 100 / choice.split_k)
    free, limited = tuned(machine, tuning_path, Job(PROBLEM), Job(PROBLEM, 400))
    assert max(trial.workspace_size for trial in limited.trials) <= 400 < max(t.workspace_size for t in free.trials)
    assert schedule_for(PROBLEM, machine.gpu, Config(), 400).choice == limited.choice != free.choice
    assert schedule_for(PROBLEM, machine.gpu, Config(), 2**30).choice == free.choice
    assert schedule_for(PROBLEM, machine.gpu, Config(), 0).workspace_size == 0


def test_candidates_that_do_not_fit_in_free_memory_are_left_out(tuning_path):
    machine = EmulatedMachine(lambda choice, round_: 100 / choice.split_k, free_bytes=1000)
    [outcome] = tuned(machine, tuning_path)
    others = [trial.workspace_size for trial in outcome.trials if trial.choice != untuned_choice(machine)]
    assert 0 < max(others) <= 1000


def test_a_long_problem_gets_few_candidates(tuning_path):
    [quick] = tuned(EmulatedMachine(lambda choice, round_: 10), tuning_path)
    [slow] = tuned(EmulatedMachine(lambda choice, round_: 1e6), tuning_path, again=True)
    assert slow.candidates <= 8 < quick.candidates


def test_a_problem_is_tuned_once_unless_asked_again(tuning_path):
    machine = EmulatedMachine(nearer_to_far_serial_slices)
    first, twin = tuned(machine, tuning_path, Job(PROBLEM), Job(PROBLEM))
    rounds = len(machine.timer.rounds)
    [recalled] = tuned(machine, tuning_path)
    assert first is twin
    assert (recalled.choice, recalled.trials, len(machine.timer.rounds)) == (first.choice, (), rounds)
    assert tuned(machine, tuning_path, again=True)[0].trials


@pytest.fixture
def command_on_the_emulator(monkeypatch):
    def use(script):
        monkeypatch.setattr("einfold.cli.tune.open_for_tuning", lambda: EmulatedMachine(script))
        monkeypatch.setattr(tuning, "worker_processes", lambda: ThreadPoolExecutor(2))

    return use


def test_the_command_reports_and_saves_every_trial(tuning_path, tmp_path, command_on_the_emulator, capsys):
    command_on_the_emulator(nearer_to_far_serial_slices)
    suite, trials = tmp_path / "mine.jsonl", tmp_path / "trials.csv"
    suite.write_text('\r\n{"name": "=sums", "eq": "km->m", "extents": {"k": 600, "m": 40}, "dtype": "F32"}\r\n')
    assert main(["tune", str(suite), "--csv", str(trials)]) == 0
    assert f"reduce, split-K {far_slices()} serial" in capsys.readouterr().out
    rows = list(csv.DictReader(trials.read_text().splitlines()))
    assert {row["name"] for row in rows} == {"'=sums"}
    quickest = min(rows, key=lambda row: float(row["us"]))
    [entry] = tuning_file.read(tuning_path).values()
    assert Choice.from_json(json.loads(quickest["choice"])) == entry.choice


def test_the_command_tunes_a_grouped_case_with_its_sizes(tuning_path, tmp_path, command_on_the_emulator, monkeypatch):
    command_on_the_emulator(lambda *_: 100)
    monkeypatch.setattr(tuning, "_CLIMBS", 0)  # two kernels are enough, and each takes seconds to compile
    monkeypatch.setattr(tuning, "_FEWEST_IN_A_ROUND", 2)
    routings, buffers = [], tuning.GuardedBuffers
    monkeypatch.setattr(tuning, "GuardedBuffers", lambda *given: routings.append(given[-1]) or buffers(*given))
    groups = {"label": "t", "by": "e", "sizes": [5, 0, 12], "source_rows": 7}
    case = {"name": "x", "eq": "tk,enk->tn", "extents": {"t": 20, "e": 3, "n": 16, "k": 32}, "dtype": "bf16"}
    (tmp_path / "mine.jsonl").write_text(json.dumps(case | {"groups": groups}))
    assert main(["tune", str(tmp_path / "mine.jsonl"), "--seconds", "0.001"]) == 0
    assert set(map(tuple, routings)) == {(5, 0, 12)}
    assert len(tuning_file.read(tuning_path)) == 1


def test_ctrl_c_keeps_what_is_tuned(tuning_path, command_on_the_emulator, capsys):
    def until_one_is_saved(choice, round_):
        if tuning_file.read(tuning_path):
            raise KeyboardInterrupt
        return 100

    command_on_the_emulator(until_one_is_saved)
    assert main(["tune", "km->m", "--extents", "k=600,700,m=40", "--dtype", "f32"]) == 130
    assert len(tuning_file.read(tuning_path)) == 1
    assert "Saved 1 of 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["nosuch"], "nosuch"),
        (["km->m"], "label k"),
        (["km->m", "--extents", "k=0,m=4"], "--extents k"),
        (["km->m", "--extents", "k=1:1000,m=1:1000"], "limit"),
        (["km->m", "gemm", "--extents", "km=4"], "alone"),
        (["km->m", "--extents", "km=4", "--dtype", "f17"], "f17"),
        (["km->m", "--extents", "km=4", "--seconds", "nan"], "seconds"),
        (["km->m", "--extents", "km=4", "--file", "/dev/null"], "regular file"),
    ],
)
def test_bad_input_is_one_line_and_nothing_is_written(tuning_path, command_on_the_emulator, capsys, arguments, named):
    command_on_the_emulator(nearer_to_far_serial_slices)
    assert main(["tune", *arguments, "--csv", str(tuning_path.with_name("trials.csv"))]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert named in line
    assert not list(tuning_path.parent.iterdir())
