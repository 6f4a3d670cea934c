"""The tuning file: later calls follow it, it travels, and nothing that is wrong with it costs more than the tuning."""

import json
import multiprocessing
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
from cuda_planning import plan_problem, schedule_for
from hypothesis import given, settings
from hypothesis import strategies as st

import einfold
from einfold import Config, Spec
from einfold.cli import main
from einfold.engines.cuda.decide import tuning_file
from einfold.engines.cuda.decide.choice import Choice
from einfold.engines.cuda.decide.tuning_file import Entry, Key
from einfold.engines.cuda.gpu import H100, KNOWN
from einfold.profiler import suite
from einfold.profiler.case import Case, dtype_named

VERSION_1 = Path(__file__).parents[1] / "stored" / "tuned_on_an_h100.json"  # by `einfold tune`. Never edit it.
PROBLEM = Case("", "mk,kn->mn", {"m": 512, "n": 384, "k": 4096}, dtype_named("f16")).problem.fused()
UNUSUAL = plan_problem(PROBLEM, H100, Config(tile=(128, 24, 32), stages=5, split_k=7, reduction="serial")).choice


def planned(equation="mk,kn->mn", m=512, dtype="float16", device="h100", **options):
    operands = Spec((m, 4096), dtype, device=device), Spec((4096, 384), dtype, device=device)
    return str(einfold.plan(equation, *operands, **options))


def save(path, choice=UNUSUAL):
    tuning_file.add(path, Key.of(H100, PROBLEM), Entry(choice, 20e-6, 25e-6))


def test_a_plan_follows_the_file_whatever_its_labels(tuning_path):
    assert "tuned" not in planned()
    save(tuning_path)
    assert "tile 128x24x32 = (x:128) x (z:24) x (y:32)" in (text := planned("xy,yz->xz"))
    assert "stages 5 | split-K 7 serial" in text
    assert "tuned: 20.0 us, and 25.0 us untuned" in text


@pytest.mark.parametrize(
    "other",
    [
        {"m": 513},
        {"dtype": "bfloat16"},
        {"equation": "mk,kn->nm"},
        {"device": "a100"},
        {"activation": "relu"},
        {"out_dtype": "float32"},
        {"config": Config(stages=4)},
        {"workspace": 1000},
    ],
    ids=str,
)
def test_another_problem_or_gpu_or_a_config_does_not(tuning_path, other):
    save(tuning_path)
    assert "tuned" not in planned(**other)


def test_explain_says_that_a_choice_was_tuned(tuning_path, capsys):
    save(tuning_path)
    main(["explain", "mk,kn->mn", "--extents", "m=512,n=384,k=4096", "--dtype", "f16", "--device", "h100"])
    assert "quickest when this problem was tuned" in capsys.readouterr().out


@pytest.mark.parametrize("saved", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n")])
def test_version_1_still_leads_to_its_schedules(tuning_path, saved):
    tuning_path.write_bytes(saved(VERSION_1.read_text()).encode())
    stored = [Choice.from_json(entry["choice"]) for entry in json.loads(VERSION_1.read_text())["entries"]]
    gpu, entries = replace(H100, name="NVIDIA H100 80GB HBM3"), tuning_file.read(tuning_path)
    problems = [case.problem for case in suite.select(suite.DENSE) if Key.of(gpu, case.problem.fused()) in entries]
    assert [schedule_for(problem, gpu, Config(), None).choice for problem in problems] == stored


DAMAGE = {
    "is damaged": lambda text: text[: len(text) // 2],
    "is not UTF-8 text": lambda text: "\udcff" + text,
    "is damaged: .*recursion": lambda text: "[" * 100_000,
    "is not a tuning file": lambda text: '{"name": "a case"}',
    "has version 2": lambda text: text.replace('"version": 1', '"version": 2'),
    'its version is "1", and must be a number': lambda text: text.replace('"version": 1', '"version": "1"'),
    "its version is missing": lambda text: text.replace('"version": 1,', ""),
    "'entries' is given twice": lambda text: text.replace("\n]}", '], "entries": []}'),
    "entry 2 has the gpu and the problem of an earlier one": lambda text: text.replace(
        "\n]}", "," + text.splitlines()[1].replace('"stages": 5', '"stages": 4') + "]}"
    ),
    "entry 1 needs untuned_us": lambda text: text.replace("untuned_us", "untuned"),
    'entry 1 needs a positive number for us, not "20"': lambda text: text.replace('"us": 20.0', '"us": "20"'),
    "entry 1 needs a positive number for us, not NaN": lambda text: text.replace('"us": 20.0', '"us": NaN'),
    "entry 1, a choice cannot have 'stages'": lambda text: text.replace('"stages": 5', '"stages": -5'),
    "entry 1, a choice cannot have 'kernel'": lambda text: text.replace('"wgmma"', '"#include <x>"'),
}


@pytest.mark.parametrize("complaint", DAMAGE)
def test_a_damaged_file_is_reported_and_left_as_it_is(tuning_path, capsys, complaint):
    untuned = planned()
    save(tuning_path)
    damaged = DAMAGE[complaint](tuning_path.read_text()).encode(errors="surrogateescape")
    tuning_path.write_bytes(damaged)
    with pytest.warns(RuntimeWarning, match=complaint):
        assert planned() == untuned
    with pytest.raises(ValueError, match=complaint):
        save(tuning_path)
    assert main(["tune", "splitk"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert str(tuning_path) in line
    assert tuning_path.read_bytes() == damaged


def test_a_choice_that_does_not_suit_is_reported_and_not_run(tuning_path):
    untuned = planned()
    save(tuning_path, replace(UNUSUAL, tile=(128, 25, 32)))
    with pytest.warns(RuntimeWarning, match="cannot be followed"):
        assert planned() == untuned


values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 300) | st.floats() | st.sampled_from(["AB", "box", "serial", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["kernel", "tile"]), inner),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def fuzzed_path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "tuning.json"


@settings(max_examples=200)
@given(st.sampled_from([*Choice.__dataclass_fields__, "other"]), values)
def test_any_value_in_a_choice_gives_a_plan_and_at_most_a_warning(fuzzed_path, name, value):
    record = {**Key.of(H100, PROBLEM)._asdict(), "choice": UNUSUAL.to_json() | {name: value}, "us": 1, "untuned_us": 2}
    fuzzed_path.write_text(json.dumps({"format": "einfold tuning", "version": 1, "entries": [record]}))
    tuning_file._parsed.cache_clear()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        patch.setenv("EINFOLD_TUNING_FILE", str(fuzzed_path))
        warnings.simplefilter("always")
        assert ("tuned" in planned()) != bool(caught)


def add_twenty(path, tuner, start):
    start.wait()
    for number in range(20):
        tuning_file.add(path, Key(f"GPU {tuner}", f"problem {number}"), Entry(Choice("reduce"), 1e-6, 2e-6))


def test_tuners_at_once_lose_no_entry_and_a_reader_sees_only_whole_files(tuning_path):
    context = multiprocessing.get_context("spawn")
    start = context.Barrier(3)
    tuners = [context.Process(target=add_twenty, args=(tuning_path, tuner, start)) for tuner in range(3)]
    for tuner in tuners:
        tuner.start()
    counts = []
    while any(tuner.is_alive() for tuner in tuners):
        counts.append(len(tuning_file.read(tuning_path)))
        tuners[0].join(0.002)
    assert counts == sorted(counts)
    assert len(tuning_file.read(tuning_path)) == 60


def test_adding_keeps_other_gpus_a_link_and_the_files_mode(tuning_path):
    shipped = tuning_path.with_name("shipped.json")
    tuning_file.add(shipped, Key.of(KNOWN["a100"], PROBLEM), Entry(Choice("reduce"), 1e-6, 2e-6))
    shipped.chmod(0o640)
    tuning_path.symlink_to(shipped)
    save(tuning_path)
    assert {key.gpu for key in tuning_file.read(shipped)} == {"A100", "H100"}
    assert (tuning_path.is_symlink(), shipped.stat().st_mode & 0o777) == (True, 0o640)


@pytest.mark.parametrize(
    ("device", "options", "named"),
    [("cpu", {}, "'cpu'"), ("h100", {}, "'h100'"), ("h100", {"seconds": 0}, "seconds")],
)
def test_only_a_plan_for_a_present_gpu_is_tuned(tuning_path, device, options, named):
    with pytest.raises(ValueError, match=named):
        einfold.plan("km->m", Spec((8, 8), "float32", device=device)).tune(**options)
    assert not tuning_path.exists()
