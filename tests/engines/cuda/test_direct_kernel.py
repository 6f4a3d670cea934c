"""The direct kernel: its tiles, the vectors that it loads, its teams, and what it declines."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from devices import on_every_device
from forcing import CannotForce, Forced, up_to
from gpu_models import RTX_5090
from harness import IN_PLACE, Case, check
from hypothesis import given, settings
from hypothesis import strategies as st
from views import Tensor

from einfold.core import dtypes
from einfold.core.config import Config
from einfold.core.problem import Element, Mode, Problem
from einfold.engines.cuda.decide import direct
from einfold.engines.cuda.decide.choice import Choice
from einfold.engines.cuda.decide.direct_tiling import tiles_for
from einfold.engines.cuda.decide.planner import decide, route_for
from einfold.engines.cuda.gpu import H100

TYPES = "bfloat16", "float16", "float32", "float64", "complex64", "complex128"
TILES = {name: [tile[:3] for tile in tiles_for(dtypes.BY_NAME[name], H100)] for name in TYPES}
EXTENTS = {"m": 70, "n": 37, "k": 83}
DIRECT = Config(family="direct")
ON_FLOAT64 = Forced("direct", TILES["float64"][1], swapped=False)


@on_every_device
@pytest.mark.parametrize(("dtype", "tile"), [(name, tile) for name in TYPES for tile in TILES[name]])
def test_every_tile_with_ragged_edges(device, dtype, tile):
    for equation, team in ("mk,nk->mn", 1), ("km,kn->nm", 2):
        check(device, equation, EXTENTS, dtype, how=Forced("direct", tile, team=team))
    check(device, "mk,nk->mn", EXTENTS | {"k": 80}, dtype, how=Forced("direct", tile))


@on_every_device
@pytest.mark.parametrize("tile", TILES["bfloat16"])
def test_every_pair_of_vector_shapes(device, tile):
    of_a = {(1, 8): ("mk", 0), (1, 2): ("mk", 2), (4, 1): ("km", 0), (2, 1): ("km", 2), (1, 1): ("mk", 1)}
    of_b = {(1, 8): ("nk", 0), (tile[1] // 8, 1): ("kn", 0), (1, 1): ("nk", 2)}
    for shapes in product(of_a, of_b):
        (a, a_offset), (b, b_offset) = of_a[shapes[0]], of_b[shapes[1]]
        tensors = Tensor("bfloat16", offset=a_offset), Tensor("bfloat16", offset=b_offset)
        case, forced = Case(f"{a},{b}->mn", {"m": 44, "n": 36, "k": 40}, *tensors), Forced("direct", tile)
        assert case.check(device, forced).route.tiling.vectors == shapes


@on_every_device
@pytest.mark.parametrize("team", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("slices", [1, 3])
def test_teams_and_slices_share_a_sum(device, team, slices):
    forced = ON_FLOAT64.but(team=team, split_k=slices)
    check(device, "lmk,lkn->lnm", {"l": 3, "m": 33, "n": 5, "k": 300}, "float64", alpha=2, how=forced)


@on_every_device
def test_the_partial_sums_of_float32_have_double_precision(device):
    case = Case("mk,nk->mn", {"m": 3, "n": 2, "k": 64}, "float32")
    case.operands[0].array[...], case.operands[1].array[...] = [2.0**30, *[1] * 62, -(2.0**30)], 1
    _, result = case.compute(device, Forced("direct", TILES["float32"][0], split_k=2))
    assert (result == 62).all()


@on_every_device
@pytest.mark.parametrize("equation", ["hmkl,hnkl->hmnl", "lhmk,hknl->lmhn", "hlmk,lkhn->mnhl"])
def test_problems_that_are_interleaved_in_a_tensor(device, equation):
    schedule = check(device, equation, {"h": 6, "l": 3, "m": 35, "n": 17, "k": 20}, "float64", how=ON_FLOAT64)
    assert schedule.route.tiling.interleaved > 1


@on_every_device
@pytest.mark.parametrize("conjugated", ["a", "b", "ab", "c"])
def test_conjugates_and_complex_scalars(device, conjugated):
    a, b, c = (Tensor("complex64", conjugate=role in conjugated) for role in "abc")
    forced = Forced("direct", TILES["complex64"][0])
    check(device, "mk,kn->mn", EXTENTS, a, b, c, alpha=1j, beta=2 - 1j, how=forced)


@on_every_device
@pytest.mark.parametrize("c", [IN_PLACE, Tensor("float32", broadcast="m"), Tensor("float32", order="nm", flip="n")])
@pytest.mark.parametrize("swapped", [False, True])
def test_the_whole_epilogue(device, c, swapped):
    scales = {"scale_a": Tensor("float32", broadcast="n"), "scale_b": Tensor("float32", broadcast="m")}
    rows, columns, depth = TILES["bfloat16"][0]
    forced = Forced("direct", (columns, rows, depth) if swapped else (rows, columns, depth), team=2, swapped=swapped)
    check(device, "mk,kn->mn", EXTENTS, "bfloat16", None, c, "float32", beta=2, **scales, activation="relu", how=forced)


@on_every_device
def test_inf_and_nan_reach_only_their_own_results(device):
    case = Case("mk,nk->mn", EXTENTS, "float64")
    a, b = (view.array for view in case.operands)
    b[...] = np.abs(b) + 1
    a[0, 0], a[64, 82], b[32, 80] = np.inf, -np.inf, np.nan
    case.check(device, ON_FLOAT64)


@st.composite
def cases(draw):
    counts = [draw(st.integers(0, most)) for most in (4, 3, 4, 2)]
    m, n, k, l = (letters[:count] for letters, count in zip(("abcd", "efg", "ijkl", "xy"), counts, strict=True))
    sizes = {group: [2, 3, 4] if len(group) > 2 else [2, 3, 8, 12] for group in (m, n, k, l)}
    extents = {label: draw(st.sampled_from(sizes[group])) for group in sizes for label in group}
    terms = ["".join(draw(st.permutations(labels))) for labels in (m + k + l, n + k + l, m + n + l)]
    dtype = draw(st.sampled_from(["bfloat16", "float64"]))
    a, b, d = (
        Tensor(dtype, pad=draw(st.sampled_from([0, 0, 1, 2])), flip=term[: draw(st.integers(0, 1))]) for term in terms
    )
    forced = Forced(
        "direct",
        draw(st.sampled_from(TILES[dtype])),
        axes=draw(st.sampled_from(["best loads", "widest stores"])),
        team=draw(st.sampled_from([1, 2, 8])),
        split_k=up_to(draw(st.integers(1, 2))),
    )
    return Case("{},{}->{}".format(*terms), extents, a, b, d=d), forced


@on_every_device
@settings(max_examples=40)
@given(cases())
def test_random_modes_and_strides(device, drawn):
    case, forced = drawn
    case.check(device, forced)


@settings(max_examples=40)
@given(cases(), st.sampled_from([1, 16, 132]))
def test_the_planner_finds_a_route_that_can_be_stored(drawn, multiprocessors):
    problem, gpu = drawn[0].problem().fused(), replace(H100, multiprocessors=multiprocessors)
    route = decide(problem, gpu, DIRECT)
    assert route_for(problem, gpu, Choice.from_json(route.choice.to_json())).seconds == route.seconds
    assert direct.lower_bound(problem, gpu) <= 1.05 * route.seconds


def product_of(stride, dtype=dtypes.float64):
    m, n, k = Mode("m", 3, a=stride, d=8), Mode("n", 8, b=64, d=1), Mode("k", 64, a=1, b=1)
    element = Element(dtype)
    return Problem((m,), (n,), (k,), (), element, element, None, element, dtype, dtype)


@pytest.mark.parametrize("sign", [1, -1])
def test_offsets_must_fit_32_bits(sign):
    assert decide(product_of(sign * (2**27 - 32)), H100, DIRECT).choice.kernel == "direct"
    assert decide(product_of(sign * (2**27 - 31)), H100).choice.kernel not in ("direct", "pointwise")
    with pytest.raises(ValueError, match="under 2 GiB"):
        decide(product_of(sign * (2**27 - 31)), H100, DIRECT)


@pytest.mark.parametrize(("a", "b"), [("int32", "int32"), ("float32", "float64"), ("bfloat16", "float16")])
def test_it_takes_only_one_floating_point_type(a, b):
    with pytest.raises(ValueError, match="of one type among"):
        Case("mk,nk->mn", EXTENTS, a, b).plan(H100, DIRECT)


def test_it_takes_four_modes_in_a_group():
    extents = dict.fromkeys("abcdekn", 3)
    assert Case("abcdk,kn->dcban", extents, "float64").plan(H100, ON_FLOAT64)
    with pytest.raises(CannotForce):
        Case("abcdek,kn->edcban", extents, "float64").plan(H100, ON_FLOAT64)


def test_a_long_sum_is_split_only_if_the_workspace_allows():
    case = Case("mk,nk->mn", {"m": 8, "n": 8, "k": 60_000}, "float64")
    assert case.plan(H100, DIRECT).choice.reduction == "parallel"
    assert case.plan(H100, DIRECT, workspace_limit=0).workspace_size == 0
    assert case.plan(H100, Config(family="direct", split_k=5)).choice.split_k == 5


def test_a_reduction_alone_leaves_the_slices_to_the_planner():
    def slices(terms, limit=None):
        case = Case("mk,nk->mn", {"m": 8, "n": 8, "k": terms}, "float64")
        return case.plan(H100, Config(family="direct", reduction="parallel"), limit).choice.split_k

    assert (slices(4), slices(100), slices(60_000, limit=0)) == (1, 2, 1)
    assert slices(60_000) > 16


def test_single_precision_needs_fast_float64():
    with pytest.raises(ValueError, match="among") as refusal:
        Case("mk,nk->mn", EXTENTS, "float32").plan(RTX_5090, DIRECT)
    assert "float64" in str(refusal.value) and "float32" not in str(refusal.value)
