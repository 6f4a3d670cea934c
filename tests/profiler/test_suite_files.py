import json
from dataclasses import replace
from pathlib import Path

import pytest

from einfold.core import dtypes
from einfold.engines.cuda.gpu import H100_RATES
from einfold.profiler import suite
from einfold.profiler.case import Case
from einfold.profiler.suite import shrink

GOOD = {"name": "small", "eq": "mk,kn->mn", "extents": {"m": 3, "k": 4, "n": 5}, "dtype": "float32"}
EXPERTS = {"eq": "tk,enk->tn", "extents": {"t": 9, "e": 2, "k": 4, "n": 5}}
GROUPS = {"label": "t", "by": "e", "sizes": [4, 5]}
PEERS = Path(__file__).parents[2] / "benchmarks" / "h100-peers.csv"


def test_floors_of_the_built_in_cases_are_those_recorded_with_the_peers():
    recorded = set(suite.DENSE) - {"fresh", "inference", "streaming"}
    cases = suite.select(recorded) + suite.select(["tccg"], dtypes=["bf16", "f64"])
    floors = {(case.suite, case.name, case.dtype.name): H100_RATES.floor_seconds(case.problem) * 1e6 for case in cases}
    rows = [line.split(",") for line in PEERS.read_text().splitlines()[1:] if not line.startswith("blocks,")]
    assert floors == pytest.approx({tuple(row[:3]): float(row[3]) for row in rows}, abs=0.06)


def test_gemm_cases_are_grouped_by_alignment():
    for case in suite.read("gemm"):
        assert case.group == ("odd" if any(extent % 8 for extent in case.extents.values()) else "aligned")


def test_a_suite_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "mine.jsonl"
    line = json.dumps(GOOD | {"dtype": "Float32", "eq": "mk, kn -> mn", "extents": {"m": 3.0, "k": 4, "n": 5}})
    path.write_bytes(f"\ufeff{line}\r\n \r\n\r\n{line}".encode())
    assert suite.read(path) == [Case("small", "mk,kn->mn", GOOD["extents"], dtypes.float32, "mine")] * 2


def test_names_and_choices_take_any_letter_case_and_notes_are_ignored(tmp_path):
    options = {"activation": "gelu", "precision": "high", "scales": "vector", "c": "n", "conj": ["a"]}
    plain = GOOD | options | {"strides": {"a": [1, 3]}}
    loud = GOOD | {name: str(value).upper() for name, value in options.items()} | {"c": "n", "conj": "A"}
    loud |= {
        "strides": {"A": [1, 3.0]},
        "comment": "",
        "source": "",
        "note": "",
        "batch": 1,
        "names": [],
        "accuracy": 1,
    }
    path = tmp_path / "mine.jsonl"
    path.write_text(f"{json.dumps(plain)}\n{json.dumps({name.upper(): value for name, value in loud.items()})}")
    first, second = suite.read(path)
    assert first == second


def test_a_written_suite_reads_back_the_same(tmp_path):
    options = {"c": "", "c_dtype": dtypes.float16, "scale_b": "nm", "scale_b_dtype": dtypes.complex64, "conj": ("b",)}
    options |= {"alpha": 1 - 2j, "beta": 0.25, "accumulate": dtypes.complex128}
    options |= {"strides": {"a": (0, -2), "d": (1, 7)}, "alignment": {"b": 8}}
    cases = [Case('="é"', GOOD["eq"], GOOD["extents"], dtypes.complex64, **options), *suite.select(suite.BUILT_IN)]
    suite.write(tmp_path / "mine.jsonl", cases)
    assert suite.read(tmp_path / "mine.jsonl") == [replace(case, suite="mine") for case in cases]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("{", "one JSON object"),
        ("[1]", "one JSON object"),
        pytest.param("[" * 15_000, "(nested too deeply|JSON object)", id="deep"),
        ({"name": None}, "'name'"),
        ({"name": "\x1b[2J"}, "printable"),
        ({"dtype": "uint4"}, "'uint4'"),
        ({"dtype": "c64", "out_dtype": "f32"}, "imaginary part"),
        ({"scales": "block"}, "tensor, vector"),
        ({"bias": "yes"}, "'bias', as a JSON boolean"),
        ({"activation": "tanh"}, "relu, gelu, gelu_tanh, silu"),
        ({"dtype": "c64", "activation": "relu"}, "relu takes .* real"),
        ({"stride": {"a": [1, 3]}}, "Did you mean 'strides'"),
        ({"Btea": 2}, "Did you mean 'beta'"),
        ({"dtype_out": "f16"}, "Did you mean 'out_dtype'"),
        ({"conjugate": "a"}, "Did you mean 'conj'"),
        ({"DTYPE": "f16"}, "'dtype' is given twice"),
        ('{"extents": {"m": 1, "m": 2}}', "'m' is given twice"),
        ({"strides": {"a": [1]}}, "strides of a .* each label of 'mk'"),
        ({"strides": {"a": [1, 0.5]}}, "strides of a"),
        ({"strides": {"a": 1}}, "'strides.a', as a JSON array"),
        ({"strides": {"c": [1]}}, "strides names 'c', which is not one of a, b, d"),
        ({"strides": {"d": [1, 1]}}, "overlaps itself"),
        ({"strides": {"b": [10**12, 1]}}, "too large"),
        ({"alignment": {"a": 3}}, "power of two"),
        ({"conj": ["d"]}, "conj names 'd'"),
        ({"c": "mk"}, "labels of the result"),
        ({"scale_a": "mm"}, "at most once"),
        ({"c": "n", "bias": True}, "one or the other"),
        ({"scale_a": "", "scales": "tensor"}, "one or the other"),
        ({"c_dtype": "f16"}, "there is no c"),
        ({"beta": 2}, "there is no c"),
        ({"alpha": "2"}, "alpha must be a finite number"),
        ({"alpha": float("nan")}, "alpha must be a finite number"),
        ({"alpha": [1, 10**400]}, "alpha must be a finite number"),
        ({"accumulate": "int32"}, "cannot sum float32"),
        ({"precision": "low"}, "highest, high"),
        ({"eq": "mkn->m", "b_dtype": "f16"}, "one operand"),
        ({"eq": "m,k,n->"}, "'m,k,n->'"),
        ({"eq": "mk,kn"}, "'mk,kn'"),
        ({"eq": "mk,kn->mm"}, "output label m"),
        ({"eq": "mk,kn->mz"}, "output label z"),
        ({"extents": {"m": 3, "k": 4}}, "label n"),
        ({"extents": {"m": 3, "k": 4, "n": 5, "mk": 1}}, "'mk'"),
        ({"extents": {"m": 3, "k": 4, "n": 0}}, "extent n"),
        ({"extents": {"m": 3, "k": 4, "n": 2.5}}, "extent n"),
        ({"extents": {"m": 3, "k": 4, "n": True}}, "extent n"),
        ({"extents": {"m": 3, "k": 4, "n": 10**400}}, "extent n"),
        ({"extents": {"m": 10**7, "k": 1, "n": 10**7}}, "too large"),
        (EXPERTS | {"groups": [4, 5]}, "'groups', as a JSON object"),
        (EXPERTS | {"groups": {"by": "e"}}, "'groups.label'"),
        (EXPERTS | {"groups": GROUPS | {"ends": [4, 9]}}, "'ends', which is not one of label, by, sizes"),
        (EXPERTS | {"groups": GROUPS | {"by": "E"}}, "groups.by 'E' is not one of the labels"),
        (EXPERTS | {"groups": GROUPS | {"by": "k"}}, "label t must be in two .*groups.by k in the third"),
        (EXPERTS | {"groups": GROUPS | {"sizes": []}}, "has 0 numbers, but e has extent 2"),
        (EXPERTS | {"groups": GROUPS | {"sizes": [-1, 5]}}, "integers from 0 .* t, not -1"),
        (EXPERTS | {"groups": GROUPS | {"sizes": [5, 5]}}, "add up to 10, but t has extent 9"),
        (EXPERTS | {"groups": GROUPS | {"source_rows": 0}}, "source_rows must be an integer"),
        (EXPERTS | {"groups": GROUPS, "c": "et"}, "cannot have both e and t"),
        (EXPERTS | {"groups": GROUPS, "c": "k"}, "labels of the result 'tn' or e"),
        (EXPERTS | {"group": GROUPS}, "Did you mean 'groups'"),
        (EXPERTS | {"gruops": GROUPS}, "Did you mean 'groups'"),
        ({"scale_blocks": [1, 128]}, "an array or null for each operand"),
        ({"scale_blocks": [[1, 128]]}, "a block or null for each"),
        ({"scale_blocks": [[128], None]}, "for each label of 'mk'"),
        ({"scale_blocks": [None, [0, 1]]}, "for each label of 'kn'"),
        ({"scale_blocks": [None, [2, 1]], "scale_b": "n"}, "one or the other"),
        ({"scale_blocks": [None, [2, 1]], "scale_b_dtype": "c64"}, "real float"),
        ({"block_scales": [None, [2, 1]]}, "Did you mean 'scale_blocks'"),
        ({"extents": {"m": 200_000, "k": 200_000, "n": 200_000}}, "too large"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, complaint):
    path = tmp_path / "bad.jsonl"
    path.write_text(f"{json.dumps(GOOD)}\n\n{line if isinstance(line, str) else json.dumps(GOOD | line)}\n")
    with pytest.raises(ValueError, match=rf"bad\.jsonl:3:.*{complaint}"):
        suite.read(path)


def test_a_note_that_is_named_like_groups_stays_a_note(tmp_path):
    path = tmp_path / "mine.jsonl"
    path.write_text(json.dumps(GOOD | {"ngroups": 4, "subgroup": "x", "blocks": 2}))
    assert suite.read(path)[0].is_plain


def test_patterns_and_dtypes_select_cases():
    cases = suite.select(["gemm", "ml"], patterns=["sq4096_t?", "lora*"], dtypes=["F16", "float64"])
    assert [f"{case.name} {case.dtype}" for case in cases] == [
        "sq4096_tn float16",
        "sq4096_tt float16",
        "sq4096_tn float64",
        "sq4096_tt float64",
        "lora_down_r16 float16",
        "lora_down_r16 float64",
    ]


def test_a_dtype_replaces_all_of_a_cases_types_and_leaves_out_what_it_cannot_do():
    cases = suite.select(["inference"], dtypes=["c64"])
    assert {dtype for case in cases for dtype in (*case.operand_dtypes, case.result_dtype)} == {dtypes.complex64}
    assert {case.name for case in suite.read("inference")} - {case.name for case in cases} == {"bf16_bias_gelu"}
    with pytest.raises(ValueError, match="suits complex64"):
        suite.select(["inference"], patterns=["*gelu"], dtypes=["c64"])


def test_floors_count_each_tensor_in_its_own_type():
    problems = {case.name: case.problem for case in suite.read("inference")}
    assert problems["e4m3_vector_scales"].bytes == (1 + 1 + 2) * 8192**2 + 2 * 4 * 8192
    assert H100_RATES.floor_seconds(problems["int8"]) == pytest.approx(
        H100_RATES.floor_seconds(problems["bf16_plain"]) / 2
    )
    assert Case("diagonal", "ii->i", {"i": 9}, dtypes.int8).problem.bytes == 2 * 9


def test_shrinking_fits_every_case_and_keeps_its_alignment():
    for case in suite.select([*suite.DENSE, *suite.WITH_GROUPS_OR_SCALES]):
        small = shrink(case, 20 * 10**6)
        assert 10 * 10**6 <= small.footprint <= 20 * 10**6
        for label, extent in small.extents.items():
            assert extent < 16 or extent % 8 == case.extents[label] % 8


def test_shrinking_keeps_the_order_and_the_gaps_of_strides():
    strides = {"a": (1, 4099), "b": (0, -2), "c": (1,), "d": (1, 4096)}
    case = Case("case", "mk,kn->mn", dict.fromkeys("mnk", 4096), dtypes.float16, c="n", strides=strides)
    small = shrink(case, 10**6)
    m = small.extents["m"]
    assert 0.9 * 10**6 < small.footprint <= 10**6
    assert small.strides == strides | {"a": (1, m + 3), "d": (1, m)}


def test_a_case_that_fits_is_not_shrunk():
    case = suite.read("gemm")[0]
    assert shrink(case, case.footprint) == case
