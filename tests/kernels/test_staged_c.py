"""A full C whose elements are as large as D's waits in the chunks for the consumers. See staged_c.cuh."""

from dataclasses import replace

import numpy as np
import pytest
from devices import OTHER_GPUS, on_every_device
from harness import IN_PLACE, MMA_TILE, TILES, WGMMA_TILE, Case, assert_plan_has, check, on_both_families
from views import Tensor

from einfold.config import Config
from einfold.cuda.gpu import H100
from einfold.cuda.planner import shared_memory

pytestmark = on_every_device

EXTENTS = {"i": 2, "m": 264, "n": 136, "k": 48}
STAGED = "Inputs::staged_c"


def staged(device, dtype, c=IN_PLACE, output="imn", config=None, extents=EXTENTS, **keywords):
    config = config or Config(tile=TILES[dtype], split_k=1)
    keywords = {"alpha": -2, "beta": 3, "workspace_limit": None if config.reduction else 0} | keywords
    schedule = check(device, f"imk,ink->{output}", extents, dtype, c=c, config=config, **keywords)
    assert_plan_has(schedule, STAGED)
    return schedule


@on_both_families
@pytest.mark.parametrize("output", ["imn", "inm"])
@pytest.mark.parametrize("misfit", ["pad", "offset"])
@pytest.mark.parametrize(("of_c", "of_d"), [(1, 0), (2, 1), (4, 2), (0, 1), (8, 4)])
def test_c_and_d_each_have_their_own_width_of_word(device, dtype, output, misfit, of_c, of_d):
    staged(device, dtype, Tensor(dtype, **{misfit: of_c}), output, d=Tensor(dtype, **{misfit: of_d}))


@pytest.mark.parametrize(
    ("dtype", "tile", "c", "d"),
    [
        ("bfloat16", WGMMA_TILE, "float16", "bfloat16"),
        ("bfloat16", WGMMA_TILE, "float8_e5m2", "float8_e4m3fn"),
        ("float64", MMA_TILE, Tensor("complex128", conjugate=True), "complex128"),
    ],
    ids=str,
)
def test_other_types(device, dtype, tile, c, d):
    staged(device, dtype, c, config=Config(tile=tile, split_k=1), d=d)


def test_the_result_is_rounded_once(device):
    case = Case("mk,nk->mn", {"m": 136, "n": 72, "k": 8}, "bfloat16", c=IN_PLACE)
    case.views["a"].array[...] = [256, 1, 0, 0, 0, 0, 0, 0]  # 257 is no bfloat16
    case.views["b"].array[...] = 1
    case.views["c"].array[...] = -256
    schedule, result = case.compute(device, Config(tile=WGMMA_TILE, split_k=1), 0)
    assert_plan_has(schedule, STAGED)
    assert np.array_equal(result, np.ones_like(result))


@pytest.mark.parametrize("cluster", [(2, 1), (1, 2)])
def test_a_cluster_whose_second_block_is_past_the_edge(device, cluster):
    staged(device, "bfloat16", config=Config(tile=WGMMA_TILE, cluster=cluster, split_k=1))


@pytest.mark.parametrize("buffers", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("reduction", [None, "serial", "stream"])
def test_rings_of_any_length_with_blank_chunks_among_them(device, monkeypatch, buffers, reduction):
    """A tile is four chunks. The scale checks that the vectors keep in step."""

    def divide(*arguments, usual=shared_memory.divide):
        shared = usual(*arguments)
        return replace(shared, chunks=buffers, chunk_columns=16, chunk_bytes=128 * (16 * 2 + 16))

    monkeypatch.setattr(shared_memory, "divide", divide)
    config = Config(tile=WGMMA_TILE, stages=3, split_k=3 if reduction else 1, reduction=reduction)
    scale, extents = Tensor("float32", broadcast="n"), EXTENTS | {"k": 200}
    schedule = staged(device, "bfloat16", config=config, extents=extents, scale_a=scale, activation="relu")
    assert_plan_has(schedule, f",16,true,Reduction::{reduction or 'none'}>")


@pytest.mark.parametrize("multiprocessors", [5, 7])
def test_stream_k_passes_some_tiles_of_a_block_and_finishes_others(device, multiprocessors):
    config, extents = Config(tile=WGMMA_TILE, reduction="stream"), EXTENTS | {"k": 1024}
    assert_plan_has(
        staged(device, "bfloat16", config=config, extents=extents, multiprocessors=multiprocessors), "stream-K"
    )


@pytest.mark.parametrize("gpu", [H100, OTHER_GPUS["sm_120"]], ids=["three chunks", "little shared memory"])
def test_a_float64_tile_that_is_longer_than_the_ring(device, gpu):
    tile = (128, 128 if gpu is H100 else 64, 16)
    staged(device, "float64", config=Config(tile=tile, split_k=1), gpu=gpu)


@on_both_families
def test_a_block_with_one_tile_keeps_c_out_of_the_stages(device, dtype):
    staged(device, dtype, extents=EXTENTS | {"k": 1024}, multiprocessors=132)


def test_c_keeps_its_strides_when_the_result_is_copied(device):
    extents, config = EXTENTS | {"i": 16}, Config(tile=WGMMA_TILE, split_k=1)
    schedule = staged(device, "bfloat16", IN_PLACE, "mni", config, extents, workspace_limit=None)
    assert_plan_has(schedule, "D: one more copy")
