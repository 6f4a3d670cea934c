"""The warp mainloop's other products: 16-bit and TF32 mma.sync, and fma. They are all that other GPUs have."""

import numpy as np
import pytest
from devices import OTHER_GPUS, on_every_device
from harness import IN_PLACE, Case, assert_plan_has, check
from views import Tensor

from einfold.config import Config

pytestmark = on_every_device

RAGGED = {"m": 136, "n": 56, "k": 104}  # in whole words of a 16-bit type
MAJORS = {"mk,nk->mn": ("K", "K"), "mk,kn->mn": ("K", "MN"), "km,nk->mn": ("MN", "K"), "km,kn->mn": ("MN", "MN")}
TILE = 128, 24, 32
PRODUCTS = {  # the family, and a type that reaches them when TF32 is allowed
    "HalfMma": ("mma.sync", "bfloat16"),
    "Mma<tf32>": ("mma.sync", "float32"),
    "Fma<float>": ("fma", "float32"),
}

on_all_products = pytest.mark.parametrize("products", PRODUCTS)


def forced(family, tile=TILE, split_k=1):
    return Config(family=family, tile=tile, split_k=split_k)


def in_place(device, family, equation, extents, *tensors, tile=TILE, **keywords):
    config = forced(family, tile)
    return check(device, equation, extents, *tensors, **keywords, tf32=True, config=config, workspace_limit=0)


@on_all_products
@pytest.mark.parametrize("equation", MAJORS)
def test_either_major(device, products, equation):
    family, dtype = PRODUCTS[products]
    schedule = in_place(device, family, equation, RAGGED, dtype)
    a, b = (f"gather of 16-byte words, {major}-major" for major in MAJORS[equation])
    assert_plan_has(schedule, products, f"A: {a}", f"B: {b}")


@on_all_products
def test_odd_sizes_batches_split_k_and_c(device, products):
    family, dtype = PRODUCTS[products]
    case = Case("imk,kin->inm", {"i": 2, "m": 131, "n": 29, "k": 101}, dtype, c=IN_PLACE, alpha=2, beta=-1, tf32=True)
    assert_plan_has(case.check(device, forced(family, split_k=3)), products, "split-K 3")


@pytest.mark.parametrize(
    ("dtype", "equation", "tile"),
    [
        ("float16", "mk,kn->mn", (128, 128, 64)),
        ("float16", "km,nk->mn", (256, 56, 64)),
        ("bfloat16", "km,kn->nm", (64, 16, 32)),
        ("float32", "mk,kn->mn", (128, 112, 16)),
    ],
)
def test_tile_shapes(device, dtype, equation, tile):
    extents = {label: size + 8 for label, size in zip("mnk", tile, strict=True)}
    schedule = in_place(device, "mma.sync", equation, extents, dtype, tile=tile)
    assert_plan_has(schedule, "Mma<tf32>" if dtype == "float32" else "HalfMma", "tile {}x{}x{}".format(*tile))


@pytest.mark.parametrize(("a", "b"), [("float8_e4m3fn", "float8_e5m2"), ("int8", "bfloat16")])
def test_8_bit_types_widen_to_halves(device, a, b):
    assert_plan_has(in_place(device, "mma.sync", "mk,kn->mn", RAGGED, a, b, None, "float32"), "HalfMma")


@pytest.mark.parametrize("rounded", ["a", "b"])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_tf32_is_rounded_to_nearest(device, dtype, rounded):
    case = Case("mk,kn->mn", dict.fromkeys("mnk", 72), dtype, tf32=True)
    for role, view in zip("ab", case.operands, strict=True):
        view.fill_all_bits() if role == rounded else view.fill_permutation()
    schedule, result = case.compute(device, forced("mma.sync"), 0)
    assert_plan_has(schedule, "Mma<tf32>")
    case.views[rounded].round_to_tf32()
    np.testing.assert_array_equal(result, case.expected())


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_fma_keeps_every_bit(device, dtype):
    case = Case("mk,kn->mn", dict.fromkeys("mnk", 72), dtype)
    case.views["a"].fill_all_bits()
    case.views["b"].fill_permutation()
    assert_plan_has(case.check(device, forced("fma"), 0), "Fma<")


@pytest.mark.parametrize("family", ["mma.sync", "fma"])
@pytest.mark.parametrize("conjugated", ["a", "b", "ab"])
@pytest.mark.parametrize("a", ["complex64", "float32"])
def test_complex_operands(device, family, a, conjugated):
    a, b = Tensor(a, conjugate="a" in conjugated), Tensor("complex64", conjugate="b" in conjugated)
    schedule = in_place(device, family, "mk,kn->mn", RAGGED, a, b, None, "complex64")
    assert_plan_has(schedule, "Fma<Complex<float>>" if family == "fma" else "Mma<tf32>")


@pytest.mark.parametrize(
    ("a", "b", "d"),
    [("int8", "uint8", "int32"), ("int16", "int32", "int32"), ("uint64", "bool", "uint64"), ("int64",) * 3],
)
def test_integers_wrap(device, a, b, d):
    case, random = Case("mk,kn->mn", RAGGED, a, b, d=d, alpha=3), np.random.default_rng(0)
    for view in case.operands:
        if view.dtype != bool:
            view.array[...] = random.integers(0, 2**64, view.shape, np.uint64).astype(view.dtype)
    assert_plan_has(case.check(device, forced("fma"), 0), "Fma<")


def test_mixed_types_widen_to_float64(device):
    config = forced("mma.sync")
    schedule = check(device, "mk,kn->mn", RAGGED, "float16", "bfloat16", d="float32", config=config, workspace_limit=0)
    assert_plan_has(schedule, "Mma<double>,PaddedTile<f16,", "PaddedTile<bf16,")


@pytest.mark.parametrize(
    ("a", "b", "family", "products"),
    [("bfloat16", "int8", "mma.sync", "HalfMma"), ("int8", "int8", "fma", "Fma<i32>")],
)
def test_packed_operands_never_show_their_padding(device, a, b, family, products):
    extents, config = {"i": 8, "m": 261, "n": 133, "k": 37}, forced(family, (128, 48, 32))
    schedule = check(device, "mki,nki->imn", extents, a, b, d="float32", config=config, multiprocessors=1)
    assert_plan_has(schedule, products, "A: packed", "B: packed")


@pytest.mark.parametrize(
    ("gpu", "dtype", "products"),
    [
        ("sm_80", "float16", "HalfMma"),
        ("sm_80", "float32", "Mma<double>"),
        ("sm_80", "int8", "Fma<i32>"),
        ("sm_100", "float8_e4m3fn", "HalfMma"),
        ("sm_100", "complex128", "Mma<double>"),
        ("sm_120", "complex64", "Fma<Complex<float>>"),
        ("sm_120", "float64", "Mma<double>"),
    ],
)
def test_the_planners_own_choice_for_another_gpu(device, gpu, dtype, products):
    d = {"int8": "int32", "float8_e4m3fn": "float32"}.get(dtype)
    schedule = check(device, "mk,kn->mn", {"m": 264, "n": 200, "k": 168}, dtype, d=d, gpu=OTHER_GPUS[gpu])
    assert_plan_has(schedule, products)
