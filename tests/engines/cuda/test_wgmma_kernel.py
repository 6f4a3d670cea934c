"""The wgmma mainloop and its two producers: layouts in shared memory, tile shapes, clusters and the pipeline."""

import pytest
from devices import on_every_device
from forcing import Forced
from harness import ON_WGMMA, WGMMA_TILE, Case, check
from variants import TMA, WGMMA, Gather, variant_of
from views import Tensor

from einfold.engines.cuda.runtime.launch import launches_of

pytestmark = on_every_device

RAGGED = {"m": 328, "n": 136, "k": 168}  # in whole vectors, and 3 tiles each way with the last one short
MAJORS = {"mk,nk->mn": ("K", "K"), "mk,kn->mn": ("K", "MN"), "km,nk->mn": ("MN", "K"), "km,kn->mn": ("MN", "MN")}
PURE_MAJORS = ["mk,nk->mn", "km,kn->mn"]


def in_place(device, equation, extents, a="bfloat16", b=None, tile=WGMMA_TILE, **fields):
    """The kernel reads the operands where they lie."""
    return check(device, equation, extents, a, b, how=Forced("wgmma", tile, packs="", **fields))


def assert_all_by_tma(schedule):
    assert variant_of(schedule).loads == (TMA, TMA)


@pytest.mark.parametrize("equation", MAJORS)
def test_tma_loads_either_major(device, equation):
    variant = variant_of(in_place(device, equation, RAGGED, cluster=(1, 2)))
    assert (variant.products, variant.accumulator, variant.types) == (WGMMA, "float32", ("bfloat16", "bfloat16"))
    assert (variant.loads, variant.majors) == ((TMA, TMA), MAJORS[equation])


@pytest.mark.parametrize(("rows", "joined"), [(328, 8), (132, 4), (134, 2), (133, 1)])
@pytest.mark.parametrize("cluster", [(1, 1), (1, 2)])
def test_tma_joins_lines_of_one_vector_that_follow_each_other(device, rows, joined, cluster):
    schedule = in_place(device, "kmv,nkv->mn", {"m": rows, "n": 72, "k": 11, "v": 8}, cluster=cluster)
    assert_all_by_tma(schedule)
    assert launches_of(schedule)[0].maps[0].box[0] == 8 * joined


def test_tma_joins_lines_along_the_rows_too(device):
    extents = {"m": 21, "v": 8, "n": 72, "k": 136}
    schedule = in_place(device, "mkv,nk->nmv", extents)
    assert_all_by_tma(schedule)
    assert launches_of(schedule)[0].maps[0].box[0] == 64


def test_float16(device):
    variant = variant_of(in_place(device, "mk,kn->mn", RAGGED, "float16"))
    assert (variant.products, variant.accumulator, variant.types) == (WGMMA, "float32", ("float16", "float16"))


@pytest.mark.parametrize("equation", PURE_MAJORS)
def test_tma_fills_a_vector_that_the_edge_cuts_with_zeros(device, equation):
    padded = Tensor("bfloat16", pad=3)
    schedule = in_place(device, equation, {"m": 133, "n": 69, "k": 77}, padded, padded)
    assert_all_by_tma(schedule)


@pytest.mark.parametrize(
    ("depth", "cluster", "lines"), [(64, (1, 1), [40, 16]), (128, (1, 2), [40, 16]), (64, (2, 1), [40, 8])]
)
def test_tma_leaves_out_the_lines_that_a_lone_tile_does_not_need(device, depth, cluster, lines):
    extents = {"m": 37, "n": 9, "k": 328}
    schedule = in_place(device, "mk,nk->mn", extents, tile=(128, 64, depth), cluster=cluster, swapped=False)
    assert [tensor_map.box[1] for tensor_map in launches_of(schedule)[0].maps] == lines


@pytest.mark.parametrize("width", [16, 32, 64, 128])
@pytest.mark.parametrize("equation", ["imjk,onjk->imon", "jkim,jkon->imon"])
def test_each_swizzle_width(device, equation, width):
    line = width // 2
    tile = {"m": line, "i": 128 // line, "n": line, "o": 64 // line, "k": line, "j": 64 // line}
    extents = {"m": line + 8, "i": 128 // line + 1, "n": line + 8, "o": 64 // line + 1, "k": line + 8, "j": 9}
    padded = Tensor("bfloat16", pad=8)
    schedule = in_place(device, equation, extents, padded, padded, tile, cluster=(1, 2))
    assert [tensor_map.swizzle for tensor_map in launches_of(schedule)[0].maps] == [width, width]


@pytest.mark.parametrize(
    ("equation", "tile"),
    [
        ("mk,nk->mn", (128, 8, 16)),
        ("km,kn->mn", (256, 16, 32)),
        ("mk,kn->mn", (128, 24, 48)),
        ("km,nk->mn", (256, 32, 96)),
        ("km,kn->mn", (128, 48, 128)),
        ("mk,kn->mn", (256, 96, 64)),
        ("mk,nk->mn", (128, 128, 128)),
        ("km,kn->mn", (128, 160, 48)),
        ("mk,nk->mn", (128, 192, 32)),
        ("mk,nk->mn", (128, 224, 64)),
        ("mk,kn->mn", (128, 256, 64)),
        ("km,kn->nm", (512, 8, 32)),
    ],
)
def test_each_width_of_wgmma(device, equation, tile):
    extents = {label: 2 * size + 8 for label, size in zip("mnk", tile, strict=True)}
    swapped = tile[0] == tile[1]  # one of them has B as the kernel's A
    for cluster in (1, 1), (2, 1), (1, 2):
        assert_all_by_tma(in_place(device, equation, extents, tile=tile, cluster=cluster, swapped=swapped))


def test_a_tile_of_512_rows_along_one_mode(device):
    schedule = in_place(device, "mk,nk->mn", {"m": 1032, "n": 72, "k": 136}, tile=(512, 32, 64))
    assert variant_of(schedule).tile == (512, 32, 64)


@pytest.mark.parametrize(("offset", "producer"), [(0, TMA), (2, Gather(4))], ids=str)
@pytest.mark.parametrize("equation", ["imk,nk->imn", "kim,kn->nim"])
def test_a_tile_of_512_rows_spans_modes(device, equation, offset, producer):
    a, tile = Tensor("bfloat16", pad=8, offset=offset), {"m": 128, "i": 4, "n": 32, "k": 64}
    schedule = in_place(device, equation, {"i": 5, "m": 136, "n": 24, "k": 72}, a, tile=tile)
    assert schedule.choice.tile == (512, 32, 64)
    assert variant_of(schedule).loads[0] == producer


def test_a_tile_the_other_way_round_swaps_the_operands(device):
    variant = variant_of(in_place(device, "mk,kn->nm", RAGGED, tile=(64, 128, 64), cluster=(2, 1), swapped=True))
    assert (variant.products, variant.tile) == (WGMMA, (128, 64, 64))


@pytest.mark.parametrize("vector_bytes", [2, 4, 8, 16])
@pytest.mark.parametrize("equation", PURE_MAJORS)
def test_gather_moves_the_widest_aligned_vector(device, equation, vector_bytes):
    a, b = (Tensor("bfloat16", pad=vector_bytes // 2, flip=labels[0]) for labels in (equation, equation[3:]))
    variant = variant_of(in_place(device, equation, RAGGED, a, b))
    assert (variant.loads, variant.majors) == ((Gather(vector_bytes),) * 2, MAJORS[equation])


@pytest.mark.parametrize(
    ("equation", "tile"), [("mk,kn->mn", (128, 24, 48)), ("km,nk->mn", (256, 96, 32)), ("km,kn->mn", (128, 160, 96))]
)
def test_gather_writes_the_narrower_swizzles(device, equation, tile):
    unaligned = Tensor("bfloat16", offset=2)
    schedule = in_place(device, equation, RAGGED, unaligned, unaligned, tile)
    assert variant_of(schedule).loads == (Gather(4), Gather(4))


@pytest.mark.parametrize("offset", [1, 4])
@pytest.mark.parametrize(("unaligned", "aligned"), ["AB", "BA"])
def test_one_operand_by_tma_and_one_by_gather(device, unaligned, aligned, offset):
    tensors = {unaligned.lower(): Tensor("bfloat16", offset=offset), aligned.lower(): "bfloat16"}
    schedule = in_place(device, "mk,nk->mn", RAGGED, **tensors)
    assert dict(zip("AB", variant_of(schedule).loads, strict=True)) == {unaligned: Gather(2 * offset), aligned: TMA}


@pytest.mark.parametrize("tiles", [(1, 1), (3, 3), (4, 2), (5, 6)])
@pytest.mark.parametrize("cluster", [(2, 1), (1, 2)])
@pytest.mark.parametrize("equation", PURE_MAJORS)
def test_a_cluster_shares_its_loads(device, equation, cluster, tiles):
    extents = {"m": 128 * tiles[0] - 8, "n": 64 * tiles[1] - 8, "k": 200}
    schedule = in_place(device, equation, extents, cluster=cluster, stages=3)
    assert_all_by_tma(schedule)
    assert launches_of(schedule)[0].cluster == 2


@pytest.mark.parametrize("cluster", [(2, 1), (1, 2)])
def test_a_cluster_of_the_widest_tiles(device, cluster):
    in_place(device, "mk,kn->mn", {"m": 328, "n": 520, "k": 328}, tile=(128, 256, 64), cluster=cluster)


@pytest.mark.parametrize("cluster", [(2, 1), (1, 2)])
def test_a_cluster_with_a_gathered_operand(device, cluster):
    schedule = in_place(device, "mk,nk->mn", RAGGED, Tensor("bfloat16", offset=2), cluster=cluster, stages=2)
    assert variant_of(schedule).loads == (Gather(4), TMA)


@pytest.mark.parametrize("cluster", [(2, 1), (1, 2)])
def test_the_spare_block_of_a_cluster_stores_nothing_in_a_batch(device, cluster):
    extents = {"l": 2, "i": 3, "m": 120, "j": 3, "n": 56, "k": 72}
    tile = {"m": 128, "n": 64, "k": 64}
    schedule = in_place(device, "ilmk,jlnk->limjn", extents, tile=tile, cluster=cluster)
    assert_all_by_tma(schedule)


@pytest.mark.parametrize("stages", [2, 3, 5])
@pytest.mark.parametrize(("offset", "producer"), [(0, TMA), (1, Gather(2)), (2, Gather(4))], ids=str)
def test_the_pipeline_goes_round_many_times(device, stages, offset, producer):
    operand = Tensor("bfloat16", offset=offset)
    schedule = in_place(device, "mk,nk->mn", RAGGED | {"k": 64 * 7}, operand, operand, stages=stages)
    assert variant_of(schedule).loads[0] == producer


@pytest.mark.parametrize("multiprocessors", [1, 2, 7, 18, 132])
def test_every_tile_is_visited_whatever_the_rasterisation(device, multiprocessors):
    case = Case("mk,nk->mn", {"m": 128 * 7, "n": 64 * 5, "k": 16}, "bfloat16")
    schedule = case.check(device, ON_WGMMA, 0, multiprocessors)
    assert launches_of(schedule)[0].blocks == min(multiprocessors, 35)


@pytest.mark.parametrize("ragged", ["", *"abijkl", "abijkl"])
def test_a_multi_mode_tile_with_ragged_edges(device, ragged):
    tile = {"a": 32, "b": 4, "i": 32, "j": 2, "k": 8, "l": 8}
    extents = {label: size + (size if label not in ragged else 8 if size == 32 else 1) for label, size in tile.items()}
    schedule = in_place(device, "lbka,kjli->bjai", extents, tile=tile, cluster=(1, 2))
    assert schedule.choice.tile == (128, 64, 64)
    assert_all_by_tma(schedule)


def test_a_multi_mode_tile_by_gather(device):
    tile = {"a": 32, "b": 4, "i": 32, "j": 2, "k": 8, "l": 8}
    schedule = in_place(device, "lbka,kjli->bjai", {"a": 35, "b": 5, "i": 33, "j": 3, "k": 9, "l": 11}, tile=tile)
    assert TMA not in variant_of(schedule).loads


def test_tma_carries_more_than_five_modes(device):
    extents = {"a": 2, "b": 3, "c": 2, "m": 72, "p": 2, "q": 3, "k": 40, "x": 2, "y": 2, "n": 24}
    schedule = in_place(device, "axpbyqcmk,qxnpyk->cxbyamn", extents, tile={"m": 128, "n": 64, "k": 64}, cluster=(2, 1))
    assert_all_by_tma(schedule)
