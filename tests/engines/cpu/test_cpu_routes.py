"""Which route a problem takes, what the plan says of it, and the memory that it needs."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from cpu_forcing import in_kernels, on_threads, small_ints
from numpy.testing import assert_array_equal

import einfold
from einfold import Spec
from einfold.engines import engine_for
from einfold.engines.cpu.decide import cost_model, planner
from einfold.engines.cpu.decide.design import SCRATCH_BYTES


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def printed(subscripts, *shapes, dtype="float32", threads=4, **options):
    with on_threads(threads):
        return str(einfold.plan(subscripts, *(Spec(shape, dtype) for shape in shapes), **options))


@pytest.mark.parametrize(
    ("subscripts", "a_shape", "b_shape"),
    [
        ("ik,kj->ij", (200, 300), (300, 100)),
        ("ki,jk->ji", (300, 200), (100, 300)),
        ("abkl,klj->abj", (10, 20, 15, 20), (15, 20, 100)),
        ("ibk,bkj->bij", (4000, 2, 400), (2, 400, 5)),
        ("ik,k->i", (300, 300), (300,)),
    ],
)
def test_a_gemm_in_disguise_is_not_copied(subscripts, a_shape, b_shape):
    a, b = small_ints(a_shape), small_ints(b_shape)
    expected = np.einsum(subscripts, a, b)
    out = np.zeros(expected.shape)
    assert "route BLAS\n  copies 0" in str(einfold.plan(subscripts, a, b))
    einfold.contract(subscripts, a, b, alpha=2, out=out)
    assert peak_bytes(lambda: einfold.contract(subscripts, a, b, alpha=2, out=out)) < 16_000
    assert_array_equal(out, 2 * expected)


@pytest.mark.parametrize("batch", [1, 3, 40])
def test_a_long_gemm_is_many_calls_of_blas(batch):
    a, b = small_ints((batch, 61, 20)), small_ints((batch, 20, 47))
    limits = mock.patch.multiple(planner, CALL_FLOP_BYTES=80_000 * batch, LEAST_BLOCK=2)
    with limits, on_threads(1), mock.patch.object(planner, "_suits_blas", return_value=True):
        plan = einfold.plan("bik,bkj->bij", a, b, alpha=2)
    with on_threads(1), mock.patch.object(np, "matmul", wraps=np.matmul) as matmul:
        assert_array_equal(plan(a, b), 2 * a @ b)
    assert 11 <= matmul.call_count <= 22


@pytest.mark.parametrize(
    ("route", "subscripts", "shapes"),
    [
        ("NumPy", "ikl,kj->ilj", [(4, 5, 6), (5, 7)]),
        ("BLAS", "ik,kj->ij", [(9000, 9000), (9000, 9000)]),
        ("BLAS", "ik,k->i", [(4096, 4096), (4096,)]),
        ("BLAS", "k,kj->j", [(4096,), (4096, 4096)]),
        ("packed panels", "ik,kj->ij", [(100, 10**5), (10**5, 100)]),
        ("packed panels", "akic,kjcb->ijab", [(90, 20, 20, 90), (20, 20, 90, 90)]),
        ("packed panels", "ik,kj->ij", [(9000, 20), (20, 9000)]),
        ("packed panels", "ik,kj->ij", [(400, 100), (100, 400)]),
        ("BLAS", "ik,kj->ij", [(100, 100), (100, 100)]),
        ("packed panels", "bik,bkj->bij", [(900, 90, 90), (900, 90, 90)]),
        ("packed panels", "ik,kj->ij", [(300, 10**7), (10**7, 300)]),  # one call of BLAS would outlast Ctrl-C
        ("thin product", "abc->ca", [(200, 200, 200)]),
        ("loop nest", "abc->ca", [(200, 200, 12)]),
        ("loop nest", "bik,bkj->bij", [(10**6, 3, 3), (10**6, 3, 3)]),
        ("loop nest", "ij,ij->i", [(3000, 3000), (3000, 3000)]),
    ],
)
def test_the_plan_names_the_route(route, subscripts, shapes):
    assert f"route {route}" in printed(subscripts, *shapes)


@pytest.mark.parametrize(("threads", "length", "route"), [(2, 10**8, "BLAS"), (3, 10**8, "loop"), (2, 10**9, "loop")])
def test_a_long_dot_stays_in_blas_on_few_threads_unless_it_would_outlast_ctrl_c(threads, length, route):
    assert f"route {route}" in printed("k,k->", (length,), (length,), threads=threads)


@pytest.mark.parametrize(("threads", "extent", "route"), [(4, 40, "packed"), (4, 30, "BLAS"), (2, 40, "BLAS")])
def test_a_small_complex_product_wakes_few_of_blass_threads(threads, extent, route):
    assert f"route {route}" in printed("ik,kj", *[(extent, extent)] * 2, dtype="complex128", threads=threads)


def test_a_long_sum_is_split_among_the_threads_if_there_is_workspace():
    shapes = (8, 3000, 3000), (3000, 8, 3000)
    assert "split-K 1\n" not in printed("ikl,kjl->ij", *shapes)
    assert "split-K 1\n" in printed("ikl,kjl->ij", *shapes, workspace=0)
    assert "threads 1, split-K 1\n" in printed("ikl,kjl->ij", *shapes, threads=1)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("akic,kjcb->ijab", [(3001, 101, 103, 2003), (101, 107, 2003, 1009)]),
        ("ikl,kjl->ij", [(500, 10**5, 10**5), (10**5, 500, 10**5)]),
        ("abc->ca", [(100_003, 100_019, 100_043)]),
        ("k,k->", [(10**15,), (10**15,)]),
    ],
)
def test_memory_does_not_grow_with_the_problem(subscripts, shapes):
    (step,) = einfold.plan(subscripts, *(Spec(shape, "float32") for shape in shapes))._program.steps
    schedule, load = step.schedule, engine_for("cpu").load
    load([schedule])  # compiles
    design = schedule.passes[0].design
    per_thread = design.scratch_bytes + schedule.workspace_size / design.threads
    assert per_thread + peak_bytes(lambda: load([schedule])) < 16e6


@pytest.mark.parametrize(
    ("route", "subscripts", "shapes", "most_bytes"),
    [
        ("NumPy", "kil,lj->ijk", [(32, 128, 8), (8, 8)], 2 << 20),  # the largest that it takes
        ("BLAS", "ki,jk,jl->il", [(200, 300), (250, 200), (250, 300)], 16_000),
        ("packed panels", "kil,ljk->ji", [(20, 300, 20), (20, 300, 20)], 16_000),
        ("loop nest", "ikl->li", [(300, 30, 30)], 16_000),
    ],
)
def test_little_is_allocated_outside_the_workspace(route, subscripts, shapes, most_bytes):
    operands = [small_ints(shape, "complex128") for shape in shapes]
    expected = np.einsum(subscripts, *operands, optimize=True)
    options = {"out": np.zeros_like(expected, order="C"), "max_bytes": 1 << 20}
    plan = einfold.plan(subscripts, *operands, **options)
    assert f"route {route}" in str(plan)
    assert_array_equal(einfold.einsum(subscripts, *operands, **options), expected)
    assert peak_bytes(lambda: einfold.einsum(subscripts, *operands, **options)) < plan.workspace_size + most_bytes


def test_overlapping_windows_do_not_overfill_the_panels():
    line = small_ints((200,), "float32")
    a = np.lib.stride_tricks.as_strided(line, (8,) * 6 + (2,), (4,) * 7)
    model = cost_model.Model
    planner._design_of_class.cache_clear()
    with mock.patch.object(model, "estimate", autospec=True, side_effect=model.estimate) as estimate:
        assert_array_equal(einfold.plan("...k,...k->...", a, a)(a, a), (a * a).sum(-1))
    assert max(model.estimate(*call.args).scratch_bytes for call in estimate.call_args_list) <= SCRATCH_BYTES


def test_offsets_pass_32_bits():
    memory = np.empty(2**32 + 1000, np.int8)  # only the pages that are touched exist
    a = np.ndarray((5, 300), np.int8, memory, strides=(2**30, 1))
    a[...], b = small_ints((5, 300), "int8"), small_ints((300, 300), "int8")
    assert_array_equal(einfold.contract("ik,kj->ji", a, b), (a.astype(int) @ b).T)


def test_fused_labels_may_collide():
    a = small_ints((50, 30, 40), "float32")
    assert_array_equal(einfold.einsum(a, [1, 2, 12], [12, 1, 2], order="C"), a.transpose(2, 0, 1))


def test_a_gemm_of_torch_tensors_leaves_numpys_threads_asleep():
    a = np.ones((300, 300))
    with on_threads(2):
        assert "route BLAS" in str(einfold.plan("ik,kj", a, a))
        assert "route packed panels" in str(einfold.plan("ik,kj", *[torch.from_numpy(a)] * 2))


@pytest.mark.parametrize(("threads", "extent", "is_blas"), [(4, 800, False), (4, 400, True), (2, 800, True)])
def test_a_brief_matrix_vector_product_leaves_no_threads_of_blas_spinning(threads, extent, is_blas):
    assert ("route BLAS" in printed("ik,k", (extent, extent), (extent,), threads=threads)) == is_blas


def test_a_large_result_with_a_short_innermost_mode_is_stored_in_whole_vectors():
    a, b = Spec((16, 24, 320), "float32"), Spec((400, 12, 24), "float32")
    with in_kernels("avx2"), on_threads(2):
        (step,) = einfold.plan("age,cfg->feca", a, b)._program.steps
    design = step.schedule.choice.design
    assert design.arrangement.run(design.blocks, design.arrangement.m, "d") == 16


def test_the_vectors_run_along_a_short_mode_that_is_innermost_in_the_result():
    with in_kernels("avx512"), mock.patch.object(planner, "best_design", wraps=planner.best_design) as best_design:
        printed("ik,jk->ij", (200_000, 64), (64, 64))
    arrangement = planner.best_design(*best_design.call_args.args).arrangement
    assert [(mode.extent, mode.d) for mode in arrangement.problem.m] == [(64, 1)]
