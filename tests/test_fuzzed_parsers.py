"""Whatever a parser is given, it gives a result or a documented exception, with a message that can be read.

`EINFOLD_FUZZED_INPUTS=6000 pytest tests/test_fuzzed_parsers.py --hypothesis-show-statistics` is the long run.
"""

import io
import itertools
import json
import os
import re
from contextlib import redirect_stderr, redirect_stdout
from functools import reduce
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

import einfold
from einfold import layout
from einfold.cli import main, profile
from einfold.profiler import json_lines, suite
from einfold.profiler.cutlass import space, values

INPUTS = int(os.environ.get("EINFOLD_FUZZED_INPUTS", "100"))
of_a_function, of_a_command = settings(max_examples=INPUTS), settings(max_examples=INPUTS // 4)
LONGEST_MESSAGE = 2000

NUMBERS = [
    *["0", "1", "2", "3", "8", "64", "007", "-1", "+1", "-0", "1.0", "0.5", "1e3", "1e999", "5e-324", "nan", "-inf"],
    *["1j", "0x10", "1_0", "\u0663", "\uff11", "\u00b2", "9" * 400, "9" * 5000],
    *(str(2**bits + step) for bits in (31, 32, 63, 64) for step in (-1, 0)),
]
ODDITIES = [*"\0\t\n\r\x1b\x7f\x85\xa0\u2028\ufeff\ud800\udcff\ue000\u0301\u0130\u212a\U0010ffff ξ'\"\\%{}[]", "[/]"]
PUNCTUATION = [*"(),:<>=*._-+", "->", "...", "{}", "null", "true"]
TOKEN = re.compile(r"[0-9]+|[a-zA-Z_][a-zA-Z_0-9]{2,}|\.\.\.|->|.", re.DOTALL)
any_text = st.text(st.characters(exclude_categories=()), max_size=12)


@st.composite
def mutants(draw, samples):
    """A sample of the grammar, with up to three changes to its tokens. One in ten is any text."""
    if draw(st.integers(0, 9)) == 9:
        return draw(any_text)
    tokens = TOKEN.findall(draw(st.sampled_from(samples)))
    words = st.sampled_from(TOKEN.findall("".join(samples)))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(tokens)))
        span = slice(at, at + draw(st.integers(0, 3)))
        match draw(st.sampled_from(["number", "word", "symbol", "repeat", "nest"])):
            case "number" if places := [place for place, token in enumerate(tokens) if token.isdigit()]:
                tokens[draw(st.sampled_from(places))] = draw(st.sampled_from(NUMBERS))
            case "symbol":
                tokens[span] = [draw(st.sampled_from(PUNCTUATION + ODDITIES + NUMBERS))]
            case "repeat":
                tokens[span] = ["".join(tokens[span])[:20] * draw(st.sampled_from([0, 2, 3, 70, 3000]))]
            case "nest":
                (left, right), depth = draw(st.sampled_from(["()", "[]"])), draw(st.sampled_from([1, 2, 17, 3000]))
                tokens[span] = [left * depth, *tokens[span], right * depth]
            case _:
                tokens[at : at + 1] = [draw(words)]
    return "".join(tokens)


def attempt(call, *documented):
    """The result, or None after a documented exception."""
    try:
        result = call()
    except documented as error:
        assert 0 < len(str(error)) <= LONGEST_MESSAGE
        assert "set_int_max_str_digits" not in str(error) and "recursion" not in str(error)
        event("refused")
        return None
    event("accepted")
    return result


def command(*arguments):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        status = main(arguments)
    complaint = errors.getvalue()
    assert status in (0, 1, 2)
    if status == 2:
        assert complaint.startswith("einfold: ") and complaint[:-1].isprintable()
        assert len(complaint) <= 5 * LONGEST_MESSAGE  # an escape has up to ten characters
    event("refused" if status == 2 else "accepted")


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), 0)


# Equations

EQUATIONS = ["ik,kj->ij", "ii", "ij->ji", "...k,kj->...j", "a...,...a", "bik, bkj -> bij", "iJ,Jk,kl", ",i->", "ξk,kη"]


def operands_for(ranks):
    return [np.arange(2.0**rank).reshape((2,) * rank) + index for index, rank in enumerate(ranks)]


@of_a_function
@given(mutants(EQUATIONS), st.sampled_from([0, 0, 0, 1]))
def test_subscripts_are_read_as_numpy_reads_them(text, spare_modes):
    terms = text.partition("->")[0].split(",")[:5]
    operands = operands_for(min(len(re.sub("[ .]", "", term)) + spare_modes, 5) for term in terms)
    result = attempt(lambda: einfold.einsum(text, *operands), ValueError)
    plan = attempt(lambda: einfold.plan(text, *operands), ValueError)
    assert (plan is None) == (result is None)
    if len(operands) <= 2:
        product = attempt(lambda: einfold.contract(text, *operands), ValueError)
        assert result is None or np.array_equal(product, result)
    if text.isascii() and "\0" not in text:  # NumPy stops at a NUL
        try:
            expected = np.einsum(text, *operands)
        except ValueError:
            expected = None
        assert np.array_equal(result, expected)


odd_values = st.sampled_from([..., -1, 2**63, -(10**5000), 10**5000, 1.0, "a", None, True, np.int8(1), [0], b"\1"])
# Hypothesis could not print some of these, so they are made late.
odd_sequences = st.sampled_from(
    [itertools.count, lambda: range(10**30), lambda: nested(5000), lambda: [0] * 10**5 + [""], lambda: {0: 1, "a": 2}]
)


@st.composite
def sublist_makers(draw):
    if draw(st.integers(0, 9)) == 9:
        return draw(odd_sequences)
    items = draw(st.lists(st.integers(0, 3), min_size=2, max_size=2))
    if draw(st.integers(0, 3)) == 3:
        at = draw(st.integers(0, 2))
        items[at : at + draw(st.integers(0, 2))] = [draw(odd_values)]
    return lambda: items


@of_a_function
@given(st.lists(sublist_makers(), min_size=1, max_size=3), st.none() | sublist_makers())
def test_sublists_are_read_as_numpy_reads_them(inputs, output):
    def arguments():
        pairs = zip(operands_for([2] * len(inputs)), (make() for make in inputs), strict=True)
        return [*itertools.chain(*pairs), *([output()] if output else [])]

    result = attempt(lambda: einfold.einsum(*arguments()), ValueError, TypeError)
    assert (attempt(lambda: einfold.plan(*arguments()), ValueError, TypeError) is None) == (result is None)
    if result is not None:
        assert np.array_equal(result, np.einsum(*arguments()))


axes = st.integers(-3, 3) | st.sampled_from([2**31, 2**63, -(2**64), 1.5, None, "ab", range(10**30), {"a": 0, "b": 1}])


@of_a_function
@given(st.recursive(axes, lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner), max_leaves=4))
def test_axes_are_read_as_numpy_reads_them(axes):
    a, b = operands_for([3, 2])
    if (result := attempt(lambda: einfold.tensordot(a, b, axes), ValueError, TypeError)) is not None:
        assert np.array_equal(result, np.tensordot(a, b, axes))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda x: ("," * 10**7, x), "may have 500,000 characters"),
        (lambda x: (x, itertools.count()), "may have 64 labels"),
        (lambda x: (x, [0, 1], itertools.repeat(...)), "may have 64 labels"),
        (lambda x: (x, [0, 10**5000]), r"from 0 to 2\^63"),
    ],
)
def test_an_equation_past_a_limit_is_refused_unread(arguments, words):
    with pytest.raises(ValueError, match=words):
        einfold.einsum(*arguments(np.ones((2, 2))))


def test_a_mask_is_no_sublist():
    with pytest.raises(TypeError, match=r"integers and Ellipsis, not \[True, False\]"):
        einfold.einsum(np.ones((2, 2)), [True, False])


def test_the_longest_sublist():
    assert einfold.einsum(np.full((1,) * 64, 3.0), [..., *range(63), 2**63 - 1], []) == 3


# Layouts

LAYOUTS = [
    "8",
    "(4,(2,2)):(_1,(4,8))",
    "(8,8):(-8,0)",
    "((),(1,4))",
    "Sw<3,3,3> o (8,64):(64,1)",
    "Sw<2,4,3> o smem_ptr[16b](unset) o _0 o (8,32):(32,1)",
    "swizzle<1,0,-2> ∘ 3 ∘ (4,4)",
]


@of_a_function
@given(mutants(LAYOUTS))
def test_a_layout_that_is_read_can_be_written_and_read_again(text):
    parsed = attempt(lambda: layout.parse(text), ValueError)
    if parsed is not None and len(str(parsed)) <= layout.layouts.MAX_CHARACTERS:
        assert layout.parse(str(parsed)) == parsed


def test_the_message_for_a_long_layout_is_short_and_names_the_cause():
    with pytest.raises(ValueError, match=r"is not nested like the shape \(2,2\)") as raised:
        layout.parse(f"(2,2):({'4,' * 3000}8)")
    assert len(str(raised.value)) <= LONGEST_MESSAGE


@of_a_command
@given(mutants(LAYOUTS), st.dictionaries(st.sampled_from(["dtype", "access"]), mutants(["f16", "16", "ldmatrix"])))
def test_the_layout_command(text, flags):
    command("layout", *(f"--{name}={value}" for name, value in flags.items()), "--", text)


# Sweeps

SIZES = ["64", "8,16", "16:64:16", "rand:16:64:2:8", "randlg2:1:64:2"]
TENSORS = ["f16:column", "*:*", "f32:row:128,s8:t", "void", "cf64"]
SCALARS = ["1", "0,2.5", "0:1:0.25", "1+2j", "1+i2"]
VALUES = {
    **dict.fromkeys(space.AXES, SIZES),
    **dict.fromkeys("ABCD", TENSORS),
    **dict.fromkeys(["alpha", "beta", "epsilon", "nonzero-floor"], SCALARS),
    **dict.fromkeys(["dtype", "accum"], ("f32", "bf16,tf32", "*", "int8")),
    **dict.fromkeys(["seed", "profiling_iterations", "cluster_m", "stages"], ("1", "2")),
    "split_k_mode": ["serial,stream", "parallel"],
    "op_class": ["simt", "tensorop"],
    "dist": ["uniform,min:-4,max:4,scale:0", "gaussian,stddev:1,scale:-1", "sequential,delta:2", "identity"],
    "tags": ["a:1,b:two"],
    "providers": ["cublas,torch"],
    "verbose": ["true", "false"],
}
EXTENTS = ["i=64,jk=32", "ijk=8,16", "i=16:64:16 j=8 k=rand:1:64:2"]
own_flags = st.sampled_from(list(VALUES)).flatmap(lambda name: mutants(VALUES[name]).map(f"--{name}={{}}".format))
foreign_flags = st.builds("--{}={}".format, mutants([*profile._FOREIGN, *profile._ALIASES]), mutants(SIZES))
equations_with_extents = st.tuples(mutants(["ik,kj->ij", "ijk->ki"]), mutants(EXTENTS))


def two_rows(sweep, every_row=space.Space.__iter__):
    return itertools.islice(every_row(sweep), 2)


@of_a_command
@given(
    st.lists(own_flags, max_size=3) | st.lists(foreign_flags, max_size=1),
    st.none() | equations_with_extents,
    st.sampled_from(["h100", "cpu"]),
)
def test_the_profile_command(flags, equation, device):
    problem = [f"--extents={equation[1]}", "--", equation[0]] if equation else []
    with patch.object(values, "MAX_ROWS", 1000), patch.object(space.Space, "__iter__", two_rows):
        command("profile", *flags, "--mode=dry_run", f"--device={device}", *problem)


@of_a_command
@given(mutants(["ik,kj->ij", "ij,jk,ki", "ijk->ki"]), mutants(["i=64,jk=32", "ijk=8"]))
def test_the_explain_command(equation, extents):
    with patch("einfold.frontend.request.MAX_OPERANDS", 8):  # thousands are a good input, but a slow one
        command("explain", "--device=h100", f"--extents={extents}", "--", equation)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--m=" + "1," * 10**6, "--m: a list can have at most 100,000 characters"),
        ("--alpha=\u0663", "not a number"),
        ("--alpha=1_0", "not a number"),
        ("--mode=" + "x" * 10**5, "--mode.*x \\[...\\] x.*dry_run"),
        ("--output=no\nsuch\x1b/folder", r"no\\nsuch\\x1b"),
    ],
    ids=["long list", "foreign digit", "underscore", "long value", "control characters"],
)
def test_a_complaint_is_one_short_line_with_the_cause(flag, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["profile", "--mode=dry_run", "--device=h100", flag]) == 2
    complaint = capsys.readouterr().err
    assert re.fullmatch(f"einfold: .*{words}.*\n", complaint) and len(complaint) < 1000


# Suites

PLAIN = {"name": "one", "eq": "mk,kn->mn", "extents": {"m": 8, "n": 16, "k": 4}, "dtype": "bf16"}
RECORDS = [
    PLAIN,
    PLAIN | {"bias": True, "activation": "gelu", "scales": "vector", "out_dtype": "f32", "note": [1]},
    PLAIN | {"dtype": "c64", "c": "n", "c_dtype": "f32", "alpha": [1, 2], "beta": 0.5, "conj": ["a", "c"]},
    PLAIN | {"strides": {"a": [1, 8], "d": [32, 1]}, "alignment": {"b": 2}, "precision": "high", "group": "g"},
    PLAIN | {"eq": "mkn->m", "dtype": "int8", "accumulate": "int64", "scale_a": "m", "scale_a_dtype": "f64"},
]
WORDS = sorted(set(re.findall(r'"([^"]*)"', json.dumps(RECORDS))) | {"", "bool", "e4m3", "b_dtype", "scale_b"})
json_values = st.recursive(
    st.sampled_from([None, True, 0, 1, -3, 2.5, 10**12, 2**64, 10**400, 1e308, float("nan"), *WORDS]) | any_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=4,
)
fields = st.sampled_from(sorted(suite._READERS))
borrowed_fields = st.lists(st.sampled_from([item for record in RECORDS for item in record.items()]), max_size=3)
changed_records = st.builds(
    lambda record, changes: json.dumps(record | dict(changes)),
    st.sampled_from(RECORDS),
    st.dictionaries(fields, json_values, max_size=2) | borrowed_fields,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("suites") / "fuzzed.jsonl"


@of_a_function
@given(mutants(list(map(json.dumps, RECORDS))) | changed_records, st.sampled_from([(), ("bool",), ("c128", "e5m2")]))
def test_a_suite_that_is_read_can_be_written_and_read_again(path, line, dtypes):
    path.write_bytes(line.encode(errors="surrogatepass"))
    if cases := attempt(lambda: suite.select([str(path)], dtypes=dtypes), ValueError):
        suite.write(path, cases)
        assert list(map(suite.line_of, suite.read(path))) == list(map(suite.line_of, cases))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (json.dumps(PLAIN | {str(key): 0 for key in range(10**4)}), "at most 20,000 characters"),
        (json.dumps(PLAIN).replace("8", "8" * 5000), "extent m must be an integer from 1"),
    ],
    ids=["long", "digits"],
)
def test_a_line_past_a_limit(path, line, words):
    path.write_text(line)
    with pytest.raises(ValueError, match=f"fuzzed.jsonl:1: .*{words}"):
        suite.read(path)


def test_a_file_past_the_limit(path, monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_CHARACTERS", 100)
    path.write_text("\n" * 101)
    with pytest.raises(ValueError, match="the limit is 100 characters"):
        suite.read(path)
