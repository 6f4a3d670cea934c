"""The CPU's routes, and its blocks, made small here so that every mode has several and a ragged last one."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import einfold
from einfold.cpu import planner


def small_ints(shape, dtype="float64"):
    values = np.random.default_rng(shape).integers(-2, 3, (2, *shape))
    return np.asarray(values[0] + 1j * values[1] if "complex" in dtype else values[0]).astype(dtype)


def peak_bytes(call):
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("subscripts", "a_shape", "b_shape"),
    [
        ("ik,kj->ij", (200, 300), (300, 100)),
        ("ki,jk->ji", (300, 200), (100, 300)),
        ("abkl,klj->abj", (10, 20, 15, 20), (15, 20, 100)),
        ("ibk,bkj->bij", (100, 4, 100), (4, 100, 100)),
        ("ik,k->i", (300, 300), (300,)),
    ],
)
def test_a_gemm_in_disguise_is_not_copied(subscripts, a_shape, b_shape):
    a, b = small_ints(a_shape), small_ints(b_shape)
    expected = np.einsum(subscripts, a, b)
    out = np.zeros(expected.shape)
    assert "route BLAS\n  copies 0" in str(einfold.plan(subscripts, a, b))
    assert peak_bytes(lambda: einfold.contract(subscripts, a, b, alpha=2, out=out)) < 16_000
    assert_array_equal(out, 2 * expected)


def test_the_plan_names_what_is_copied():
    a, b = small_ints((4, 5, 6)), small_ints((5, 7))
    assert "copies A, D through panels" in str(einfold.plan("ikl,kj->ilj", a, b))
    assert "route NumPy loops" in str(einfold.plan("ikl,kj->ilj", a.astype(int), b.astype(int)))


@pytest.mark.parametrize("subscripts", ["bik,bkj->bij", "bik,bij->bij"])
def test_scales_and_the_activation_follow_the_blocks(subscripts):
    a, b, rows, columns = small_ints((3, 7, 7)), small_ints((3, 7, 9)), small_ints((3, 7, 1)), small_ints((9,))
    with mock.patch.multiple(planner, MATMUL_PANEL_BYTES=128, LOOPS_PANEL_BYTES=128):
        plan = einfold.plan(subscripts, a, b, scale_a=rows, scale_b=columns, activation="relu")
        result = plan(a, b, scale_a=rows, scale_b=columns)
    assert_array_equal(result, np.maximum(rows * columns * np.einsum(subscripts, a, b), 0))


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16"])
def test_narrow_integers_are_exact_and_wrap_in_blas(dtype):
    limits = np.iinfo(dtype)
    a = np.random.default_rng(0).integers(limits.max // 2, limits.max, (2, 1 << 22), dtype)
    exact = np.einsum("ik,jk", a, a, dtype=np.int64)
    assert "route BLAS" in str(einfold.plan("ik,jk", a, a))
    assert_array_equal(einfold.gemm(a, a.T, accumulate="int64", out_dtype="int64"), exact)
    assert_array_equal(einfold.gemm(a, a.T, out_dtype="int32"), exact.astype(np.int32))


def test_panels_do_not_grow_with_the_problem():
    a = np.broadcast_to(np.float32(1), (2, 1 << 24))
    assert peak_bytes(lambda: einfold.einsum("ik,jk", a, a)) < planner.PANELS_ALIVE * planner.MATMUL_PANEL_BYTES


@given(st.data())
def test_blocks_cover_every_mode(data):
    extents = {label: data.draw(st.integers(2, 5)) for label in "abcde"}
    terms = [
        "".join(data.draw(st.lists(st.sampled_from("abcde"), unique=True))) for _ in range(data.draw(st.integers(1, 2)))
    ]
    labels = data.draw(st.permutations(sorted(set("".join(terms)))))
    output = "".join(labels[: data.draw(st.integers(0, len(labels)))])
    subscripts = f"{','.join(terms)}->{output}"
    dtype = data.draw(st.sampled_from(["int64", "float32", "float64", "complex128"]))
    *operands, c = (small_ints([extents[label] for label in term], dtype) for term in (*terms, output))
    expected = 2 * np.einsum(subscripts, operands[0].conj(), *operands[1:]) - 3 * c
    panel = data.draw(st.sampled_from([64, 128, 512]))
    with mock.patch.multiple(planner, MATMUL_PANEL_BYTES=panel, LOOPS_PANEL_BYTES=panel):
        plan = einfold.plan(subscripts, *operands, c=c, alpha=2, beta=-3, conj_a=True)
        assert_array_equal(plan(*operands, c=c, out=c), expected)
