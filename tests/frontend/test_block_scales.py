"""Scales with labels and blocks, against scales that have a value for each index."""

import numpy as np
import pytest
from backends import CUPY, NUMPY, TORCH, everywhere, ints, numpy_type, on_hosts, on_torch
from frontend.by_hand import check_contract, expanded, moved, product_by_hand, scale_of

import einfold
from einfold import Groups, Scale, Spec
from einfold.core.dtypes import float32
from einfold.core.problem import ScaleBlock
from einfold.engines.cuda.engine import CudaEngine
from einfold.engines.protocol import Schedule

GEMM, EXPERTS = "mk,nk->mn", "mk,enk->mn"
EXTENTS = {"m": 20, "n": 144, "k": 272, "e": 3}  # N and K end in a partial block of 128
ROW_BLOCKS, SQUARE_BLOCKS = {"k": 128}, {"n": 128, "k": 128}
TO_FLOAT32 = {"out_dtype": "float32"}


def steps_of(*arguments, **options):
    return einfold.plan(*arguments, **options)._program.steps


def on_an_h100(monkeypatch, *, scales_terms):
    """Gives the Spec of an array there. Nothing is scheduled."""
    monkeypatch.setattr(CudaEngine, "schedule", lambda *_: Schedule(None, ()))
    monkeypatch.setattr(CudaEngine, "scales_terms", lambda *_: scales_terms)
    return lambda array: Spec(array.shape, array.dtype, device="h100")


@everywhere
def test_fp8_with_a_scale_for_each_block_of_both_operands(on):
    a, b = ints(20, 272, dtype="float8_e4m3fn"), ints(144, 272, dtype="float8_e4m3fn")
    scales = {"scale_a": scale_of("mk", EXTENTS, ROW_BLOCKS), "scale_b": scale_of("nk", EXTENTS, SQUARE_BLOCKS)}
    check_contract(on, GEMM, a, b, "float32", controls=TO_FLOAT32, **scales)


@everywhere
def test_fp8_experts_with_gathered_tokens(on):
    a, b = ints(7, 272, dtype="float8_e4m3fn"), ints(3, 144, 272, dtype="float8_e4m3fn")
    groups = Groups("m", by="e", sizes=[11, 0, 6], rows=np.arange(20) * 3 % 7)
    scale_a, scale_b = scale_of("mk", EXTENTS | {"m": 7}, ROW_BLOCKS), scale_of("enk", EXTENTS, SQUARE_BLOCKS)
    check_contract(on, EXPERTS, a, b, "float32", controls=TO_FLOAT32, groups=groups, scale_a=scale_a, scale_b=scale_b)


@everywhere
@pytest.mark.parametrize("scale_type", ["float32", "float16"])
def test_8_bit_weights(on, scale_type):
    a, b = ints(20, 272, dtype="bfloat16"), ints(144, 272, dtype="int8")
    scale = scale_of("nk", EXTENTS, ROW_BLOCKS, scale_type)
    check_contract(on, GEMM, a, b, "float32", controls=TO_FLOAT32, scale_b=scale)


@pytest.mark.parametrize(
    "on", [NUMPY, TORCH, pytest.param(CUPY, marks=pytest.mark.gpu)], ids=["numpy", "torch", "cupy"]
)
def test_blocks_of_any_length_along_kept_and_summed_labels(on):
    extents = {"m": 8, "n": 5, "k": 7}
    scales = {"scale_a": scale_of("nm", extents, {"m": 3}), "scale_b": scale_of("kn", extents, {"k": 2})}
    check_contract(on, GEMM, ints(8, 7), ints(5, 7), "float32", c=ints(5), alpha=2, **scales)


@on_torch
def test_lazy_views_of_a_scale(on):
    (a, b), extents = (ints(rows, 7, dtype="complex64") for rows in (8, 5)), {"m": 8, "n": 5, "k": 7}
    along_k, along_n = (scale_of(x, extents, {x: 2}, "complex64") for x in "kn")
    along_k.values *= 1 + 1j
    scale_a = Scale(on(along_k.values.conj()).conj(), "k", block=along_k.block)
    scale_b = Scale(on(along_n.values * -1j).conj().imag, "n", block=along_n.block)
    assert scale_b.values.is_neg()
    result = einfold.contract(GEMM, on(a), on(b), conj_a=True, scale_a=scale_a, scale_b=scale_b)
    on.check(result, product_by_hand(GEMM, a.conj(), b, scale_a=along_k, scale_b=along_n).astype("complex64"))


@on_hosts
def test_gemm_and_an_ellipsis(on):
    a, b, scale = ints(2, 3, 4, 7), ints(7, 5), scale_of("bmk", {"b": 3, "m": 4, "k": 7}, {"k": 4})
    result = einfold.gemm(on(a), on(b), scale_a=Scale(on(scale.values), "...mk", block={"k": 4}))
    on.check(result, (a * expanded(scale, {"b": 3, "m": 4, "k": 7}) @ b).astype("float32"))


@on_hosts
@pytest.mark.parametrize("output", ["kn", "n"])
def test_one_operand(on, output):
    weights, scale = ints(5, 7, dtype="int8"), scale_of("nk", {"n": 5, "k": 7}, {"n": 2, "k": 3})
    expected = np.einsum(f"nk->{output}", weights * expanded(scale, {"n": 5, "k": 7}))
    on.check(einfold.contract(f"nk->{output}", on(weights), scale_a=moved(on, scale)), expected.astype("float32"))


@on_hosts
@pytest.mark.parametrize("max_bytes", [None, 256])
def test_a_network_takes_a_scale_along_kept_labels(on, max_bytes):
    a, b, c, scale = ints(30, 4), ints(4, 20), ints(20, 6), scale_of("li", {"i": 30, "l": 6})
    options = {"scale_b": moved(on, scale), "optimize": False, "max_bytes": max_bytes}
    on.check(einfold.contract("ij,jk,kl->il", on(a), on(b), on(c), **options), a @ b @ c * scale.values.T)


@pytest.mark.parametrize(
    ("operands", "scale", "accumulator", "result"),
    [
        ("int8", "float32", "float32", "float32"),
        ("int8", "bfloat16", "float32", "float32"),
        ("int8", "float64", "float64", "float32"),
        ("uint8", "int8", "int32", "int32"),
        ("int32", "int64", "int64", "int64"),
        ("int32", "float32", "float64", "float64"),  # as NumPy promotes them
        ("bool", "float32", "float32", "float32"),
        ("float16", "float32", "float32", "float16"),
        ("float32", "float64", "float64", "float32"),
        ("float32", "complex64", "complex64", "complex64"),
    ],
)
@pytest.mark.parametrize("block", [4, 64])  # the second is one block, which the epilogue can apply
def test_a_scale_along_k_widens_the_sum_like_an_operand(operands, scale, accumulator, result, block):
    a, b = ints(3, 9, dtype=operands), ints(5, 9, dtype=operands)
    scale = scale_of("nk", {"n": 5, "k": 9}, {"k": block}, numpy_type(scale))
    assert steps_of(GEMM, a, b, scale_b=scale)[-1].problem.accumulator.name == accumulator
    check_contract(NUMPY, GEMM, a, b, result, scale_b=scale)


def test_the_only_temporary_is_one_scaled_copy():
    a, b, scale = ints(20, 272), ints(144, 272, dtype="int8"), scale_of("nk", EXTENTS, SQUARE_BLOCKS)
    plan = einfold.plan(GEMM, a, b, scale_b=scale, workspace=4 * b.size)
    assert plan.workspace_size == 4 * b.size and str(plan).count(": apply scale_b") == 4
    with pytest.raises(ValueError, match=f"temporaries need {4 * b.size} bytes"):
        einfold.contract(GEMM, a, b, scale_b=scale, workspace=1000)
    with pytest.raises(MemoryError, match="but max_bytes is 1000"):
        einfold.contract(GEMM, a, b, scale_b=scale, max_bytes=1000)


def test_a_scale_along_kept_labels_is_read_in_place():
    assert einfold.plan(GEMM, ints(20, 272), ints(144, 272), scale_a=scale_of("nm", EXTENTS)).workspace_size == 0


def test_an_engine_that_scales_terms_gets_float32_scales_and_their_blocks(monkeypatch):
    spec = on_an_h100(monkeypatch, scales_terms=True)
    scale_a, scale_b = scale_of("mk", EXTENTS, ROW_BLOCKS), scale_of("nk", EXTENTS, SQUARE_BLOCKS, "float16")
    operands = (spec(ints(rows, 272, dtype="int8")) for rows in (20, 144))
    convert, product = steps_of(GEMM, *operands, scale_a=moved(spec, scale_a), scale_b=moved(spec, scale_b))
    problem = product.problem
    assert convert.problem.bytes_of("d") == 4 * scale_b.values.size and convert.slots[3] == product.slots[5]
    assert problem.accumulator == problem.scale_a.dtype == problem.scale_b.dtype == float32
    assert set(problem.blocks) == {ScaleBlock(*x, 128) for x in [("scale_a", "k"), ("scale_b", "n"), ("scale_b", "k")]}
    assert [(mode.scale_a, mode.scale_b) for mode in problem.m + problem.n + problem.k] == [(3, 0), (0, 3), (1, 1)]


@pytest.mark.parametrize(("dtype", "may_round"), [("bfloat16", False), ("float32", True)])
def test_tf32_rounds_a_scaled_copy_only_of_float32_operands(monkeypatch, dtype, may_round):
    spec = on_an_h100(monkeypatch, scales_terms=False)
    operands = (spec(ints(rows, 272, dtype=dtype)) for rows in (20, 144))
    scale = moved(spec, scale_of("nk", EXTENTS, ROW_BLOCKS))
    *copies, product = steps_of(GEMM, *operands, scale_b=scale, precision="high")
    assert product.problem.b.dtype == float32 and product.problem.tf32 == may_round
    assert not any(step.problem.tf32 for step in copies)


@on_hosts
def test_a_plan_takes_new_values_but_no_other_blocks(on):
    a, b, scale = ints(3, 9), ints(5, 9), scale_of("nk", {"n": 5, "k": 9}, {"k": 4})
    plan = einfold.plan(GEMM, on(a), on(b), scale_b=Scale(Spec((5, 3), "float32"), "nk", block={"k": 4}))
    on.check(plan(on(a), on(b), scale_b=moved(on, scale)), product_by_hand(GEMM, a, b, scale_b=scale).astype("float32"))
    with pytest.raises(ValueError, match=r"block \{'k': 4\}, but this one is a Scale .* block \{'k': 3\}"):
        plan(on(a), on(b), scale_b=Scale(on(scale.values), "nk", block={"k": 3}))
    with pytest.raises(ValueError, match="but this one is no Scale"):
        plan(on(a), on(b), scale_b=on(scale.values))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scale_a": Scale(ints(3, 2), "mk", block={"k": 4})}, ValueError, "index k is 9 and, in blocks of 4, needs 3"),
        ({"scale_a": Scale(ints(1, 9), "mk")}, ValueError, "index m is 3 and needs 3 values, not 1"),
        ({"scale_a": Scale(ints(3), "mk")}, ValueError, "scale_a has 1 modes, but its labels, mk, name 2"),
        ({"scale_a": Scale(ints(3), "z")}, ValueError, "index z, which is not in the equation"),
        ({"scale_a": Scale(ints(3, 3), "mm")}, ValueError, "index m more than once"),
        ({"scale_a": Scale(ints(3), "m", block={"k": 4})}, ValueError, "block for index k, which is not one of its"),
        ({"scale_b": Scale(ints(3, 9), "mk")}, ValueError, "only those of operand 1, and m is not one"),
        ({"scale_b": Scale(2.0, "")}, TypeError, "values of scale_b's Scale must be an array"),
        ({"scale_b": Scale(None, "k")}, TypeError, "values of scale_b's Scale must be an array"),
        ({"scale_b": Scale(TORCH(ints(9)), "k")}, TypeError, "but scale_b is from torch"),
        ({"scale_b": Scale(ints(9), "k"), "accumulate": "int32"}, TypeError, "cannot sum int8 and float32"),
    ],
)
def test_bad_calls(options, error, message):
    with pytest.raises(error, match=message):
        einfold.contract(GEMM, ints(3, 9, dtype="int8"), ints(5, 9, dtype="int8"), **options)


def test_bad_scales():
    square = ints(4, 4)
    with pytest.raises(ValueError, match="block of index k must be at least 1, not 0"):
        Scale(square, "mk", block={"k": 0})
    with pytest.raises(TypeError, match="block of index k must be an integer"):
        Scale(square, "mk", block={"k": 2.0})
    with pytest.raises(TypeError, match="block must map labels to lengths"):
        Scale(square, "mk", block=(1, 128))
    with pytest.raises(ValueError, match=r"three or more operands, .* but scale_a has j"):
        einfold.contract("ij,jk,kl->il", square, square, square, scale_a=Scale(square, "ij"))
    with pytest.raises(ValueError, match=r"three or more operands, .* but scale_a has i"):
        einfold.contract("ij,jk,kl->il", square, square, square, scale_a=Scale(ints(2), "i", block={"i": 2}))
    with pytest.raises(ValueError, match="only those of operand 1"):
        einfold.contract("ij->i", square, scale_b=Scale(ints(4), "j"))
    with pytest.raises(ValueError, match="blocks along 6 labels, but scale_a has them along 7"):
        einfold.contract(
            "abcdefg->", ints(*[1] * 7), scale_a=Scale(ints(*[1] * 7), "abcdefg", block=dict.fromkeys("abcdefg", 2))
        )


@pytest.mark.parametrize(
    ("tokens", "strides", "workspace", "is_permuted"),
    [(8192, None, None, True), (8192, (1, 8192), None, False), (8192, None, 0, False), (64, None, None, False)],
)
def test_only_a_long_product_has_its_scale_made_contiguous_along_the_tokens(tokens, strides, workspace, is_permuted):
    a, b = (einfold.Spec((rows, 8192), "float8_e4m3fn", device="h100") for rows in (tokens, 8192))
    scale = einfold.Scale(einfold.Spec((tokens, 64), "float32", strides=strides, device="h100"), "mk", block={"k": 128})
    *others, product = einfold.plan(
        "mk,nk->mn", a, b, scale_a=scale, out_dtype="bfloat16", workspace=workspace
    )._program.steps
    assert len(others) == is_permuted
    assert (product.problem.m[0].scale_a == 1) == (is_permuted or bool(strides))
