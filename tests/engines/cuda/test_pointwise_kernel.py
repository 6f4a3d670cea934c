"""The pointwise kernel: each length of a thread's run, in any type and with any strides."""

import numpy as np
import pytest
from devices import on_every_device
from forcing import Forced
from harness import IN_PLACE, Case, check
from hypothesis import given, settings
from hypothesis import strategies as st
from views import Tensor

pytestmark = on_every_device

EXTENTS = {"l": 7, "m": 19, "n": 35}
RUNS = [{}, {"l": 4}, {"m": 4}, {"n": 4}, {"m": 8}, {"n": 8}]


def pointwise(device, runs, *arguments, **keywords):
    check(device, *arguments, **keywords, how=Forced("pointwise", runs))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "complex128"])
@pytest.mark.parametrize("terms", [1, 2, 11])
def test_every_run_with_a_ragged_end(device, dtype, terms):
    for runs in RUNS + [{"m": 16}, {"n": 16}] * (dtype == "bfloat16" and terms == 1):
        pointwise(device, runs, "lmk,nkl->mln", EXTENTS | {"k": terms}, dtype, alpha=2)


@pytest.mark.parametrize(
    ("a", "b", "d"),
    [
        ("bool",) * 3,
        ("int8", "uint8", "int32"),
        ("float8_e4m3fn", "float16", "float8_e5m2"),
        ("float32", "complex64", "complex64"),
    ],
)
def test_other_types(device, a, b, d):
    for runs in {}, {"n": 8}:
        pointwise(device, runs, "mk,kn->mn", EXTENTS | {"k": 3}, a, b, d=d)


@pytest.mark.parametrize("equation", ["lmn->nlm", "mkn->nm", "mm->m", "k->", "->"])
def test_one_operand(device, equation):
    for runs in [{}] + [{"m": 4}] * ("m" in equation):
        pointwise(device, runs, equation, EXTENTS | {"k": 9}, Tensor("float32", step=2, flip="mk"), alpha=0.5)


@pytest.mark.parametrize("c", [IN_PLACE, Tensor("float32", broadcast="m"), Tensor("float32", order="nm", flip="n")])
def test_the_whole_epilogue(device, c):
    scales = {"scale_a": Tensor("float32", broadcast="n"), "scale_b": Tensor("float32", broadcast="m")}
    for runs in {}, {"m": 8}, {"n": 4}:
        pointwise(device, runs, "mk,kn->mn", EXTENTS | {"k": 3}, "float32", c=c, beta=2, **scales, activation="relu")


@pytest.mark.parametrize("conjugated", ["a", "b"])
def test_a_conjugate_stays_with_its_operand_when_they_are_exchanged(device, conjugated):
    a, b = (Tensor("complex128", conjugate=role == conjugated) for role in "ab")
    for runs in {"m": 8}, {"n": 8}:
        pointwise(device, runs, "m,n->mn", EXTENTS, a, b, alpha=1j)


def test_the_terms_that_fill_a_batch_add_nothing(device):
    """They are the last term again, and here that is Inf."""
    case = Case("mk,nk->mn", EXTENTS | {"k": 3}, "float64")
    a, b = (view.array for view in case.operands)
    b[...] = np.abs(b) + 1
    a[4, 2] = np.inf
    for runs in {}, {"m": 4}:
        case.check(device, Forced("pointwise", runs))


@st.composite
def cases(draw):
    kept = "abcdef"[: draw(st.integers(1, 6))]
    extents = {label: draw(st.integers(2, 5)) for label in kept} | {"k": draw(st.integers(1, 10))}
    homes = {label: draw(st.sampled_from(["a", "b", "ab"])) for label in kept}
    operands = ([*(label for label in kept if role in homes[label]), "k"] for role in "ab")
    terms = ["".join(draw(st.permutations(labels))) for labels in (*operands, kept)]
    a, b, d = (Tensor("float64", pad=draw(st.integers(0, 1)), flip=term[: draw(st.integers(0, 1))]) for term in terms)
    label = draw(st.sampled_from(kept))
    run = draw(st.sampled_from([1, 4] if homes[label] == "ab" else [1, 4, 8]))
    return Case("{},{}->{}".format(*terms), extents, a, b, d=d), Forced("pointwise", {label: run})


@settings(max_examples=40)
@given(cases())
def test_random_modes_and_strides(device, drawn):
    case, forced = drawn
    case.check(device, forced)
