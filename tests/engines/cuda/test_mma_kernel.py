"""The mma.sync mainloop, for wide real and complex operands."""

import pytest
from devices import on_every_device
from forcing import Forced, up_to
from harness import ON_MMA, Case, check
from variants import F64_MMA, Gather, variant_of
from views import Tensor

pytestmark = on_every_device

RAGGED = {"m": 268, "n": 52, "k": 44}
OTHER_FIELDS = {(128, 128, 16): {"swapped": True}, (32, 32, 64): {"swapped": True}, (192, 80, 16): {"packs": "AB"}}


def assert_sums_in_float64(schedule):
    assert variant_of(schedule).products == F64_MMA


@pytest.mark.parametrize(("a", "a_major"), [("mk", "K"), ("km", "MN")])
@pytest.mark.parametrize(("b", "b_major"), [("nk", "K"), ("kn", "MN")])
@pytest.mark.parametrize(("pad", "vector_bytes"), [(0, 16), (1, 8)])
def test_either_major_and_vector(device, a, a_major, b, b_major, pad, vector_bytes):
    operand = Tensor("float64", pad=pad)
    schedule = check(device, f"{a},{b}->mn", RAGGED, operand, operand, how=ON_MMA)
    assert_sums_in_float64(schedule)
    variant = variant_of(schedule)
    assert (variant.loads, variant.majors) == ((Gather(vector_bytes),) * 2, (a_major, b_major))


@pytest.mark.parametrize("vector_bytes", [4, 8, 16])
def test_float32_widens(device, vector_bytes):
    operand = Tensor("float32", offset=vector_bytes // 4)
    schedule = check(device, "mk,kn->mn", RAGGED, operand, operand, how=ON_MMA)
    assert_sums_in_float64(schedule)
    variant = variant_of(schedule)
    assert (variant.types[0], variant.loads[0]) == ("float32", Gather(vector_bytes))


@pytest.mark.parametrize(
    ("equation", "tile"),
    [
        ("mk,kn->mn", (64, 16, 32)),
        ("km,nk->mn", (128, 128, 16)),
        ("km,kn->nm", (256, 56, 16)),
        ("mk,nk->nm", (128, 80, 32)),
        ("km,kn->mn", (128, 104, 16)),
        ("mk,kn->nm", (96, 96, 16)),
        ("km,nk->nm", (96, 128, 16)),
        ("mk,nk->mn", (160, 64, 32)),
        ("km,kn->mn", (192, 80, 16)),
        ("mk,nk->nm", (32, 32, 64)),
    ],
)
def test_tile_shapes(device, equation, tile):
    extents = {label: size + 5 for label, size in zip("mnk", tile, strict=True)}
    forced = Forced("mma.sync", tile, **OTHER_FIELDS.get(tile, {}))
    schedule = check(device, equation, extents, "float64", how=forced)
    assert_sums_in_float64(schedule)


@pytest.mark.parametrize("conjugated", ["", "a", "b", "ab"])
@pytest.mark.parametrize(
    ("a", "b"), [("complex64",) * 2, ("complex128",) * 2, ("float64", "complex64"), ("complex128", "float32")]
)
def test_complex_operands(device, a, b, conjugated):
    a, b = Tensor(a, conjugate="a" in conjugated), Tensor(b, conjugate="b" in conjugated)
    d = "complex64" if a.dtype == "complex64" else "complex128"
    assert_sums_in_float64(check(device, "mk,kn->mn", RAGGED, a, b, d=d, alpha=1 - 2j, how=ON_MMA))


def test_sums_keep_all_of_float64(device):
    case = Case("mk,kn->mn", RAGGED, "float64")
    for view in case.operands:
        view.array *= 2**22 + 1
    assert_sums_in_float64(case.check(device, ON_MMA))


def test_two_stages_go_round_many_times(device):
    check(device, "mk,kn->mn", RAGGED | {"k": 301}, "float64", how=ON_MMA.but(stages=2, packs="A"))


@pytest.mark.parametrize("ragged", ["", *"abijkl", "abijkl"])
def test_a_multi_mode_tile_with_ragged_edges(device, ragged):
    tile = {"a": 32, "b": 4, "i": 8, "j": 3, "k": 4, "l": 4}
    extents = {label: size + (1 if label in ragged else size) for label, size in tile.items()}
    schedule = check(device, "lbka,kjli->bjai", extents, "float64", how=Forced("mma.sync", tile))
    assert_sums_in_float64(schedule)


@pytest.mark.parametrize("terms", [1, 8, 9, 16, 17, 40, 41])
@pytest.mark.parametrize("how", [ON_MMA, ON_MMA.but(split_k=up_to(2), reduction="stream")], ids=["whole", "split"])
def test_skipping_the_padding_of_the_last_k_tile_loses_no_term(device, terms, how):
    check(
        device,
        "mk,nk->mn",
        {"m": 130, "n": 24, "k": terms},
        Tensor("float64", step=2),
        Tensor("float64", step=2),
        how=how,
    )
