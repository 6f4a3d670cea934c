"""Thin products, whose larger operand is read where it lies."""

import numpy as np
import pytest
from cpu_forcing import forced, in_kernels, small_ints
from numpy.testing import assert_array_equal

import einfold
from einfold import Spec
from einfold.engines.cpu.kernels import records
from einfold.engines.cpu.runtime import tables


def among_nans(values):
    inside = (slice(1, -1),) * (values.ndim - 1) + (slice(16, -16),)
    padded = np.full(
        [extent + 2 * each.start for extent, each in zip(values.shape, inside, strict=True)], np.nan, values.dtype
    )
    padded[inside] = values
    return padded[inside]


def reads_in_place(plan):
    """For a whole block."""
    written = tables.Tables(plan._program.steps[0].schedule.passes[0])
    return bool(records.Block.from_address(records.Nest.from_address(written.nest).blocks).is_in_place)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtype", "route"),
    [
        ("bik,bjk->bij", [(8, 3, 128), (8, 301, 128)], "float32", "thin product, with vectors"),
        ("bik,bkj->bij", [(8, 3, 301), (8, 301, 128)], "float32", "thin product, with tiles"),
        ("abce,bfgc->afge", [(90, 5, 2, 103), (5, 5, 2, 2)], "float64", "thin product, with tiles"),
        ("bik,bjk->bij", [(8, 30, 128), (8, 301, 128)], "float32", "packed panels"),
        ("bik,bjk->bij", [(8, 3, 128), (8, 301, 128)], "float16", "packed panels"),
        ("bik,bjk->bij", [(8, 3, 128), (8, 301, 128)], "bool", "packed panels"),
    ],
)
def test_which_products_are_thin(subscripts, shapes, dtype, route):
    assert f"route {route}" in str(einfold.plan(subscripts, *(Spec(shape, dtype) for shape in shapes)))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(("mainloop", "subscripts"), [("dots", "mjk,nk->nmj"), ("thin tiles", "kmj,nk->nmj")])
def test_every_edge_reads_only_the_operand(mainloop, subscripts, dtype):
    for run, columns in zip([8, 9, 15, 16, 17, 24, 33, 41, 7, 3], range(2, 12), strict=True):
        extents = {"m": 3, "n": columns, "j": 5 if mainloop == "dots" else run, "k": run if mainloop == "dots" else 5}
        a, b = (among_nans(small_ints([*map(extents.get, x)], dtype)) for x in subscripts[:6].split(","))
        with forced(mainloop, lambda extent: extent):
            plan = einfold.plan(subscripts, a, b)
        assert reads_in_place(plan) == (run * a.itemsize >= 32)
        assert_array_equal(plan(a, b), np.einsum(subscripts, a, b))


@pytest.mark.parametrize(("rows", "is_in_place"), [(40, True), (29, False)])
def test_vectors_that_overlap_are_packed_if_the_sum_has_several_steps(rows, is_in_place):
    a, b = small_ints((7, rows), "float32"), small_ints((3, 7), "float32")
    with forced("thin tiles", lambda extent: 4 if extent == 7 else extent):
        plan = einfold.plan("km,nk->nm", a, b)
    assert reads_in_place(plan) == is_in_place
    assert_array_equal(plan(a, b), b @ a)


def test_a_conjugated_operand_is_packed():
    a, b = small_ints((2, 300, 64), "complex64"), small_ints((2, 3, 64), "complex64")
    with in_kernels():
        for conj_a, route in [(False, "thin product"), (True, "packed panels")]:
            plan = einfold.plan("bik,bjk->bij", a, b, conj_a=conj_a, conj_b=True)
            assert f"route {route}" in str(plan)
            assert_array_equal(plan(a, b), (a.conj() if conj_a else a) @ b.conj().mT)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("subscripts", ["kmj,k->mj", "kmj->mj", "mjk->mj", "mj,n->nmj"])
def test_sums_vectors_and_outer_products_read_only_the_operand(subscripts, dtype):
    """Runs that end in an overlapping vector, over several steps, and sums longer than one chain."""
    for run, depth in [(64, 9), (67, 65), (131, 203), (1030, 4), (65, 1101)]:
        extents = {"m": 5, "j": run, "k": depth + 32 * subscripts.startswith("mjk"), "n": 7}
        terms = subscripts.partition("->")[0].split(",")
        operands = [among_nans(small_ints([*map(extents.get, term)], dtype)) for term in terms]
        with in_kernels():
            plan = einfold.plan(subscripts, *operands)
        assert reads_in_place(plan)
        assert_array_equal(plan(*operands), np.einsum(subscripts, *operands))


@pytest.mark.parametrize("run", [64, 72, 83, 200])
@pytest.mark.parametrize(("a_gap", "d_gap"), [(0, 0), (8, 0), (0, 8), (3, 3)])
def test_an_outer_product_whose_runs_are_adjacent_in_some_tensors(run, a_gap, d_gap):
    a, b = small_ints((3, run + a_gap), "float32")[:, :run], small_ints((9,), "float32")
    padded, expected = np.full((2, 9, 3, run + d_gap), 7, "float32")
    expected[..., :run] = np.einsum("mj,n->nmj", a, b)
    with in_kernels():
        plan = einfold.plan("mj,n->nmj", a, b, out=padded[..., :run])
    assert "thin product" in str(plan)
    plan(a, b, out=padded[..., :run])
    assert_array_equal(padded, expected)
