"""scale_a, scale_b and a bias, as vectors that the consumers apply and as matrices that the storers apply."""

from itertools import product

import pytest
from devices import on_every_device
from harness import IN_PLACE, MMA_TILE, TILES, assert_plan_has, check, on_both_families
from views import Tensor

from einfold.config import Config

pytestmark = on_every_device

EXTENTS = {"i": 2, "m": 264, "n": 77, "k": 48}


def varying(labels, dtype="float32", **layout):
    return Tensor(dtype, broadcast="".join(set(EXTENTS) - set(labels)), **layout)


def scaled(device, dtype, c, scale_a, scale_b, output="imn", tile=None, split_k=1, cluster=None, **keywords):
    config = Config(tile=tile or TILES[dtype], split_k=split_k, cluster=cluster)
    inputs = {"c": c, "scale_a": scale_a, "scale_b": scale_b, "alpha": -2, "beta": 3} | keywords
    return check(device, f"imk,ink->{output}", EXTENTS, dtype, **inputs, config=config)


@on_both_families
@pytest.mark.parametrize("output", ["imn", "inm"])
@pytest.mark.parametrize("labels", [*product("mn", repeat=3), ("", "", ""), ("i", "im", "in")], ids=str)
def test_vectors_along_either_side(device, dtype, output, labels):
    assert_plan_has(scaled(device, dtype, *map(varying, labels), output), "Inputs::vectors")


@on_both_families
@pytest.mark.parametrize("output", ["imn", "inm"])
@pytest.mark.parametrize("labels", [("imn", "m", "n"), ("n", "mn", ""), ("i", "in", "imn")], ids=str)
def test_one_matrix_makes_matrices_of_them_all(device, dtype, output, labels):
    assert_plan_has(scaled(device, dtype, *map(varying, labels), output), "Inputs::matrices")


@pytest.mark.parametrize(("labels", "inputs"), [("m", "vectors"), ("mn", "matrices")])
@pytest.mark.parametrize("present", ["a", "b", "cb", "ab"])
def test_only_some_of_the_inputs(device, present, labels, inputs):
    tensors = (varying(labels, offset=offset) if role in present else None for offset, role in enumerate("cab"))
    assert_plan_has(scaled(device, "bfloat16", *tensors), f"Inputs::{inputs}")


@pytest.mark.parametrize(("labels", "inputs"), [("n", "vectors"), ("imn", "matrices")])
def test_each_input_has_a_type_and_strides_of_its_own(device, labels, inputs):
    c, scale_a = varying(labels, "float16", flip="n"), varying("im", "bfloat16", step=3, flip="i")
    schedule = scaled(device, "bfloat16", c, scale_a, varying("n", "float64", offset=1), d="float32")
    assert_plan_has(schedule, f"Inputs::{inputs}", "Output<double,f16,float,bf16,double,")


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8"])
def test_8_bit_operands_scaled_per_token_and_channel(device, dtype):
    inputs = varying("n", "bfloat16"), varying("im"), varying("n")
    schedule = scaled(device, dtype, *inputs, tile=(128, 64, 128), d="bfloat16", alpha=0.25)
    assert_plan_has(schedule, "kernel wgmma", "Inputs::vectors", "Output<float,")


def test_integer_scales_and_relu_stay_exact(device):
    inputs = (varying(labels, "int32") for labels in "nmn")
    schedule = scaled(device, "int8", *inputs, tile=(128, 64, 128), d="int32", alpha=2**16 + 1, activation="relu")
    assert_plan_has(schedule, "kernel wgmma", "Output<double,")


@pytest.mark.parametrize(
    ("labels", "inputs"), [(("n", "m"), "vectors"), (("mn", "m"), "staged_c"), (("mn", "mn"), "matrices")], ids=str
)
def test_complex_scales_and_conjugates(device, labels, inputs):
    c, scale_a = (varying(each, "complex64", conjugate=True) for each in labels)
    schedule = scaled(device, "complex64", c, scale_a, varying("n"), tile=MMA_TILE, alpha=1j, beta=1 - 2j)
    assert_plan_has(schedule, f"Inputs::{inputs}")


@pytest.mark.parametrize("tile", [(64, 128, 64), (128, 224, 64), (512, 32, 64)], ids=["swapped", "wide", "tall"])
def test_vectors_in_other_tiles(device, tile):
    schedule = scaled(device, "bfloat16", *map(varying, "nmn"), tile=tile)
    assert_plan_has(schedule, "Inputs::vectors", "tile {}x{}x{}".format(*tile))


@pytest.mark.parametrize("cluster", [(2, 1), (1, 2)])
def test_vectors_in_a_cluster(device, cluster):
    assert_plan_has(scaled(device, "bfloat16", *map(varying, "nmn"), cluster=cluster), "Inputs::vectors")


@on_both_families
def test_vectors_follow_rows_that_are_staged_in_another_order(device, dtype):
    _, columns, depth = TILES[dtype]
    config = Config(tile={"a": 8, "b": 4, "c": 4, "n": columns, "k": depth}, split_k=1)
    inputs = {"c": "abc", "scale_a": "nb", "scale_b": "n"}
    tensors = {role: Tensor("float32", broadcast=labels) for role, labels in inputs.items()}
    extents = {"a": 16, "b": 5, "c": 12, "n": 30, "k": 24}
    schedule = check(device, "kcba,nk->nabc", extents, dtype, **tensors, config=config, workspace_limit=0)
    assert_plan_has(schedule, "Inputs::vectors", "a:8", "b:4", "c:4")


def test_split_k_scales_and_activates_once(device):
    schedule = scaled(device, "float64", IN_PLACE, varying("im"), varying("n"), split_k=3, activation="relu")
    assert_plan_has(schedule, "split-K 3")


@pytest.mark.parametrize("slices", [1, 3])
def test_the_general_kernel(device, slices):
    inputs = {"c": varying("n"), "scale_a": varying("im"), "scale_b": varying("mn", flip="n")}
    config, extents = Config(family="general", split_k=slices), EXTENTS | {"m": 19}
    schedule = check(device, "imk,ink->inm", extents, "float32", **inputs, alpha=-2, beta=3, config=config)
    assert_plan_has(schedule, "kernel general", f"split-K {slices}")
