"""Schedules of several launches: split-K and packing."""

from dataclasses import replace

import numpy as np
import pytest
from devices import on_every_device, open_device
from forcing import Forced
from harness import (
    FORCED,
    IN_PLACE,
    MMA_TILE,
    ON_MMA,
    ON_WGMMA,
    TILES,
    Case,
    Workspace,
    assert_same_numbers,
    check,
    on_both_families,
)
from variants import CONTRACTION, F64_MMA, PACK, REDUCE, TMA, templates_of, variant_of
from views import Tensor

from einfold.core.config import Config
from einfold.engines.cuda.runtime.launch import launches_of
from einfold.engines.cuda.runtime.launcher import KernelLauncher

pytestmark = on_every_device

# Only TMA can feed a tile this wide, so whatever TMA cannot load has to be packed.
NEEDS_TMA = Forced("wgmma", (128, 224, 64), packs="AB")
each_reduction = pytest.mark.parametrize(
    ("reduction", "second_pass"), [("parallel", [REDUCE]), ("serial", []), ("stream", [])]
)


@on_both_families
@pytest.mark.parametrize("slices", [2, 3, 5, 7])
def test_split_k_covers_uneven_slices_and_a_ragged_tail(device, dtype, slices):
    extents = {"m": 131, "n": 67, "k": 6 * TILES[dtype][2] + 8}
    schedule = check(device, "mk,nk->mn", extents, dtype, how=FORCED[dtype].but(split_k=slices, reduction="parallel"))
    assert templates_of(schedule) == [CONTRACTION, REDUCE]


@on_both_families
def test_split_k_applies_alpha_and_c_once(device, dtype):
    extents, d = {"i": 2, "m": 136, "n": 30, "k": 200}, Tensor(dtype, pad=1, flip="m")
    check(device, "imk,ink->min", extents, dtype, c=IN_PLACE, d=d, alpha=-2, beta=3, how=FORCED[dtype].but(split_k=3))


def test_split_k_in_a_cluster(device):
    check(device, "mk,nk->mn", {"m": 300, "n": 70, "k": 328}, "bfloat16", how=ON_WGMMA.but(split_k=3, cluster=(2, 1)))


@on_both_families
def test_the_planner_splits_a_long_k_when_workspace_allows(device, dtype):
    case, config = Case("mk,nk->mn", {"m": 24, "n": 16, "k": 16384}, dtype), Config(tile=TILES[dtype])
    assert launches_of(case.check(device, config, multiprocessors=32))[0].blocks >= 8
    assert launches_of(case.check(device, config, workspace_limit=0, multiprocessors=32))[0].blocks == 1


@pytest.mark.parametrize("equation", ["mk,nk->mn", "mk,kn->mn", "km,kn->mn"])
def test_odd_matrices_are_packed(device, equation):
    schedule = check(device, equation, {"m": 133, "n": 227, "k": 131}, "bfloat16", how=NEEDS_TMA)
    assert templates_of(schedule) == [PACK, PACK, CONTRACTION]


@pytest.mark.parametrize("layout", [{"offset": 1}, {"flip": "n"}, {"flip": "k"}, {"step": 2}, {"pad": 4}], ids=str)
def test_one_operand_is_packed(device, layout):
    b = Tensor("bfloat16", **layout)
    schedule = check(device, "mk,nk->mn", {"m": 136, "n": 232, "k": 520}, "bfloat16", b, how=NEEDS_TMA.but(packs="B"))
    assert variant_of(schedule).loads == (TMA, TMA)


@pytest.mark.parametrize("batch", [3, 8, 70])
def test_an_innermost_batch_mode_is_packed_away(device, batch):
    check(device, "mki,nki->imn", {"i": batch, "m": 21, "n": 24, "k": 19}, "bfloat16", how=NEEDS_TMA)


@pytest.mark.parametrize(("dtype", "packs"), [("float32", "AB"), ("float64", "AB"), ("complex128", "A")])
def test_wide_elements_are_packed_for_the_gather(device, dtype, packs):
    schedule = check(device, "mki,nki->imn", {"i": 8, "m": 131, "n": 101, "k": 37}, dtype, how=ON_MMA.but(packs=packs))
    assert variant_of(schedule).products == F64_MMA


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_last_vector_that_a_gather_reads_of_a_packed_line_is_all_set(device, dtype):
    """The line's modes lie apart in the source, so its elements are copied one by one."""
    case = Case("kbai,nki->iabn", {"i": 8, "a": 37, "b": 3, "n": 301, "k": 37}, dtype)
    device, memory_type = open_device(device)
    schedule = case.plan(replace(device.gpu, multiprocessors=132), ON_MMA.but(packs="A"))
    workspace = Workspace(memory_type, schedule.workspace_size)
    assert_same_numbers(case.run(KernelLauncher(schedule.passes, device), memory_type, workspace), case.expected())
    is_set = ~np.isnan(workspace.read().view(dtype)).reshape(-1, 16 // np.dtype(dtype).itemsize)
    assert is_set.any()
    assert (is_set.any(axis=1) == is_set.all(axis=1)).all()


def test_interleaved_modes_are_packed(device):
    extents = {"a": 13, "b": 11, "i": 17, "j": 15, "k": 7, "l": 9}
    check(device, "akbl,ljki->abij", extents, "bfloat16", how=NEEDS_TMA)


@on_both_families
@pytest.mark.parametrize("output", ["mni", "nmji"])
@pytest.mark.parametrize("c", [None, IN_PLACE])
def test_a_result_with_a_batch_mode_innermost_is_copied(device, dtype, output, c):
    extents, batch = {"i": 9, "j": 2, "m": 251, "n": 125, "k": 16}, output[2:]
    case = Case(f"{batch}mk,{batch}nk->{output}", extents, dtype, c=c, d=Tensor(dtype, pad=1), alpha=2, beta=-1)
    schedule = case.check(device, FORCED[dtype].but(packs="D"))
    assert templates_of(schedule)[-1] == PACK


@on_both_families
@pytest.mark.parametrize(("equation", "c"), [("abk,nk->bna", None), ("nk,iabk->inba", IN_PLACE)])
def test_a_result_whose_innermost_mode_is_not_its_operands_is_copied(device, dtype, equation, c):
    case = Case(equation, {"i": 2, "a": 5, "b": 56, "n": 21, "k": 16}, dtype, c=c, alpha=2, beta=-1)
    assert templates_of(case.check(device, FORCED[dtype].but(packs="D"))) == [CONTRACTION, PACK]


@pytest.mark.parametrize(
    ("equation", "extents"),
    [
        ("klm,nlk->mn", {"m": 133, "n": 227, "k": 11, "l": 13}),
        ("kml,nlk->mn", {"m": 133, "n": 227, "k": 3, "l": 67}),
        ("akb,kn->abn", {"a": 13, "b": 11, "n": 227, "k": 21}),
    ],
)
@on_both_families
def test_packed_lines_that_end_within_a_vector(device, dtype, equation, extents):
    Case(equation, extents, dtype).check_by_each_rule(device, FORCED[dtype].but(packs="AB"))


def test_a_copy_takes_its_tiles_in_strips(device):
    """35 tiles along X make three strips of 12, so the last blocks have no tile."""
    schedule = check(device, "kmi,kni->imn", {"i": 8, "m": 277, "n": 8, "k": 140}, "bfloat16", how=NEEDS_TMA)
    assert templates_of(schedule) == [PACK, PACK, CONTRACTION]


@each_reduction
def test_packing_split_k_and_the_copy_of_the_result_share_the_workspace(device, reduction, second_pass):
    extents = {"i": 16, "m": 133, "n": 227, "k": 67}
    forced = NEEDS_TMA.but(cluster=(2, 1), split_k=2, reduction=reduction, packs="ABD")
    schedule = check(device, "mki,nki->mni", extents, "bfloat16", d=Tensor("bfloat16", flip="m"), how=forced)
    assert templates_of(schedule) == [PACK, PACK, CONTRACTION, *second_pass, PACK]


@pytest.mark.parametrize(
    ("dtype", "equation", "extents", "tile"),
    [
        ("bfloat16", "mki,nki->mni", {"i": 8, "m": 251, "n": 125, "k": 67}, TILES["bfloat16"]),
        ("float64", "mk,nk->mn", {"m": 24, "n": 16, "k": 2048}, MMA_TILE),
        ("float32", "mk,nk->mn", {"m": 256, "n": 256, "k": 512}, (128, 64, 32)),
    ],
)
def test_every_workspace_limit_has_a_schedule_within_it(device, dtype, equation, extents, tile):
    """Each limit is one byte too few for the schedule before, so the planner gives up one thing after another."""
    case, sizes, limit = Case(equation, extents, dtype), [], None
    while not sizes or sizes[-1]:
        sizes.append(case.check(device, Config(tile=tile), limit).workspace_size)
        limit = sizes[-1] - 1
    assert len(sizes) > 1


@each_reduction
def test_packing_and_split_k_share_the_workspace(device, reduction, second_pass):
    forced = NEEDS_TMA.but(split_k=2, reduction=reduction)
    schedule = check(device, "mk,nk->mn", {"m": 133, "n": 227, "k": 131}, "bfloat16", how=forced)
    assert templates_of(schedule) == [PACK, PACK, CONTRACTION, *second_pass]


@pytest.mark.parametrize("slices", [1, 2])
def test_a_launcher_runs_again_on_other_data_and_scalars(device, slices):
    device, memory_type = open_device(device)
    arguments = "mk,nk->mn", {"m": 136, "n": 72, "k": 136}, "bfloat16", Tensor("bfloat16", offset=1), "bfloat16"
    cases = [Case(*arguments, alpha=alpha, beta=beta) for alpha, beta in [(2, 3), (1, 1), (-1, 2)]]
    cases[1].views["a"].array[...] = 1
    schedule = cases[0].plan(device.gpu, ON_WGMMA.but(split_k=slices, packs="B"))
    launcher, memories = KernelLauncher(schedule.passes, device), []

    def at_a_new_address(buffer):
        memories.append(memory_type(buffer))
        return memories[-1]

    for case in cases:
        assert_same_numbers(case.run(launcher, at_a_new_address, schedule.workspace_size), case.expected())
