"""What NVRTC makes of the kernels. None of this needs a GPU."""

import re
import sys

import pytest
from devices import OTHER_GPUS
from forcing import Forced
from harness import Case
from variants import PACK, templates_of, variant_of
from views import Tensor
from virtual_code import compile_keeping_ptx

from einfold.core import dtypes
from einfold.core.config import Config
from einfold.engines.cuda.decide.direct_tiling import tiles_for
from einfold.engines.cuda.engine import CudaEngine
from einfold.engines.cuda.gpu import H100
from einfold.engines.cuda.runtime import compiler
from einfold.engines.cuda.runtime.launch import launches_of
from einfold.errors import CudaError
from einfold.profiler import suite

EXTENTS = {"m": 512, "n": 512, "k": 512}
UNALIGNED = Tensor("float16", offset=1)  # moves through registers
HALF_ALIGNED = Tensor("float16", offset=4)

on_other_gpus = pytest.mark.parametrize("architecture", OTHER_GPUS)


def plan(*tensors, how, extents=EXTENTS, gpu=H100, workspace_limit=None, equation="mk,kn->mn", **keywords):
    return Case(equation, extents, *tensors, **keywords).plan(gpu, how, workspace_limit)


def compile_cleanly(launch, architecture="sm_90a"):
    cubin, log, ptx = compile_keeping_ptx(launch.source, architecture)
    assert cubin.startswith(b"\x7fELF")
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
    assert not re.search("warning|Performance Loss", log), log
    return ptx


def assert_compiles_to(launch, instructions, architecture="sm_90a"):
    ptx = compile_cleanly(launch, architecture)
    assert [instruction for instruction in instructions if instruction not in ptx] == []


def target(architecture):
    if architecture != "sm_80" and compiler.nvrtc_version() < (12, 8):
        pytest.skip(f"NVRTC knows {architecture} from CUDA 12.8")
    return OTHER_GPUS[architecture]


@pytest.mark.parametrize(
    ("tensors", "tile", "instructions"),
    [
        (
            ["bfloat16"],
            (128, 256, 64),
            ["wgmma.mma_async.sync.aligned.m64n", "k16.f32.bf16.bf16", "cp.async.bulk.tensor"],
        ),
        (["bfloat16", None, "float32"], (256, 96, 64), ["m64n96k16.f32.bf16.bf16", "cp.async.bulk.tensor"]),
        ([UNALIGNED, HALF_ALIGNED], (128, 192, 64), ["m64n192k16.f32.f16.f16", "cp.async.ca"]),
        (["float64"], (128, 128, 16), ["mma.sync.aligned.m16n8k8.row.col.f64", "cp.async.cg"]),
        (["float32"], (256, 64, 32), ["mma.sync.aligned.m16n8k8.row.col.f64"]),
        (["complex128"], (128, 64, 16), ["mma.sync.aligned.m16n8k8.row.col.f64"]),
    ],
    ids=["wgmma by TMA", "wgmma with C", "wgmma by gather", "float64", "float32", "complex128"],
)
def test_the_largest_tiles_use_tensor_cores_and_spill_nothing(tensors, tile, instructions):
    kernel = "wgmma" if tile[2] == 64 else "mma.sync"
    (launch,) = launches_of(plan(*tensors, how=Forced(kernel, tile)))
    assert_compiles_to(launch, instructions)


@pytest.mark.parametrize(
    ("tensor", "forced", "product", "per_layout"),
    [
        ("bfloat16", Forced("wgmma", (128, 256, 64)), "wgmma.mma_async", 4),
        (HALF_ALIGNED, Forced("wgmma", (128, 128, 64)), "wgmma.mma_async", 4),
        ("float64", Forced("mma.sync", (128, 128, 16)), "mma.sync.aligned", 32),
    ],
    ids=["wgmma by TMA", "wgmma by gather", "float64"],
)
def test_stock_kernels_have_a_mainloop_for_each_layout_and_spill_nothing(tensor, forced, product, per_layout):
    (launch,) = launches_of(plan(tensor, how=forced.but(stock=True)))
    assert compile_cleanly(launch).count(product) == 4 * per_layout


@pytest.mark.parametrize(
    ("name", "architecture", "instruction"),
    [
        ("gpt_oss_20b_down", "sm_90a", "m64n240k16.f32.bf16.bf16"),
        ("gpt_oss_20b_up_weight_grad", "sm_80", "mma.sync.aligned.m16n8k16"),
        ("fp8_blocks_4096x7168x2048", "sm_90a", "k32.f32.e4m3.e4m3"),
        ("int8_2048x8192x28672", "sm_90a", "sub.rn.bf16x2"),
    ],
)
def test_groups_scales_and_widening_spill_nothing(name, architecture, instruction):
    (case,) = suite.select(["grouped", "scaled", "weights"], patterns=[name])
    schedule = CudaEngine(OTHER_GPUS.get(architecture, H100)).schedule(case.problem)
    *_, ptx = (compile_cleanly(launch, architecture) for launch in launches_of(schedule))
    assert instruction in ptx


@pytest.mark.parametrize(
    ("a", "b", "d", "tile", "instruction"),
    [
        ("float32", "float32", "float32", (128, 224, 32), "m64n224k8.f32.tf32.tf32"),
        ("float8_e4m3fn", "float8_e5m2", "bfloat16", (256, 96, 128), "m64n96k32.f32.e4m3.e5m2"),
        ("float8_e5m2", "float8_e4m3fn", "bfloat16", (128, 192, 128), "m64n192k32.f32.e5m2.e4m3"),
        ("int8", "uint8", "int32", (128, 224, 128), "m64n224k32.s32.s8.u8"),
        ("bfloat16", "int8", "bfloat16", (512, 32, 64), "m64n32k16.f32.bf16.bf16"),
    ],
)
def test_each_type_has_its_own_wgmma(a, b, d, tile, instruction):
    (launch,) = launches_of(plan(a, b, None, d, how=Forced("wgmma", tile), equation="mk,nk->mn", tf32=True))
    assert_compiles_to(launch, [f"wgmma.mma_async.sync.aligned.{instruction}"])


@pytest.mark.parametrize(("dtype", "tile"), [("float32", (128, 128, 32)), ("complex64", (128, 64, 16))])
def test_bf16_pieces_and_their_fallback_spill_nothing(dtype, tile):
    pack_a, pack_b, split, plain = launches_of(plan(dtype, how=Forced("wgmma", tile)))
    for pack in pack_a, pack_b:
        compile_cleanly(pack)
    assert_compiles_to(split, ["m64n128k16.f32.bf16.bf16"])
    assert_compiles_to(plain, ["m16n8k8.row.col.f64"])


@pytest.mark.parametrize(
    ("dtype", "forced"),
    [
        ("float16", Forced("wgmma", (256, 128, 64))),
        ("float64", Forced("mma.sync", (128, 128, 16))),
        ("complex128", Forced("mma.sync", (128, 64, 16), swapped=True)),
    ],
)
def test_a_staged_c_in_the_largest_tiles_spills_nothing(dtype, forced):
    schedule = plan(dtype, None, dtype, how=forced)
    assert variant_of(schedule).inputs == "staged_c"
    assert_compiles_to(launches_of(schedule)[0], ["cp.async.cg", "cp.async.mbarrier.arrive"])


@pytest.mark.parametrize(
    ("dtype", "broadcast", "inputs"),
    [("bfloat16", "m", "broadcasts"), ("bfloat16", "", "staged_c"), ("float32", "", "matrices")],
)
def test_a_fused_epilogue_on_a_wide_tile_spills_nothing(dtype, broadcast, inputs):
    scales = {"scale_a": Tensor("float32", broadcast="n"), "scale_b": Tensor("float32", broadcast="m")}
    c = Tensor(dtype, broadcast=broadcast)
    schedule = plan("bfloat16", None, c, how=Forced("wgmma", (128, 224, 64)), **scales, activation="gelu")
    assert variant_of(schedule).inputs == inputs
    assert_compiles_to(launches_of(schedule)[0], ["ex2.approx"])


@pytest.mark.parametrize("reduction", ["serial", "stream"])
@pytest.mark.parametrize("architecture", [*OTHER_GPUS, "sm_90a"])
@pytest.mark.parametrize("kernel", ["tiled", "reduce", "general"])
def test_the_reductions_compile_for_every_gpu(architecture, kernel, reduction):
    gpu = H100 if architecture == "sm_90a" else target(architecture)
    forced = Forced("wgmma" if gpu.is_hopper else "mma.sync", (128, 64, 64)) if kernel == "tiled" else Forced(kernel)
    (launch,) = launches_of(
        Case("mk,nk->mn", EXTENTS, "bfloat16").plan(gpu, forced.but(split_k=3, reduction=reduction))
    )
    assert_compiles_to(launch, ["atom.acq_rel.gpu"], architecture)


@on_other_gpus
@pytest.mark.parametrize(
    ("dtype", "tf32", "instruction"),
    [
        ("float8_e4m3fn", False, "m16n8k16.row.col.f32.f16.f16.f32"),
        ("float8_e5m2", False, "m16n8k16.row.col.f32.f16.f16.f32"),
        ("float16", False, "m16n8k16.row.col.f32.f16.f16.f32"),
        ("bfloat16", False, "m16n8k16.row.col.f32.bf16.bf16.f32"),
        ("float32", True, "m16n8k8.row.col.f32.tf32.tf32.f32"),
        ("complex64", True, "m16n8k8.row.col.f32.tf32.tf32.f32"),
        ("float32", False, "f64"),
        ("complex64", False, "f64"),
        ("float64", False, "f64"),
        ("complex128", False, "f64"),
    ],
)
def test_what_the_planner_chooses_for_other_gpus(architecture, dtype, tf32, instruction):
    gpu, large = target(architecture), {"m": 2048, "n": 2048, "k": 256}
    schedule = plan(dtype, how=Config(split_k=1), gpu=gpu, extents=large, workspace_limit=0, tf32=tf32)
    (launch,) = launches_of(schedule)
    if instruction != "f64":
        instructions = [f"mma.sync.aligned.{instruction}", *["ldmatrix"] * (not tf32)]
    elif architecture == "sm_120" and dtype in ("float32", "complex64"):  # its f64 is slow
        instructions = ["fma.rn.f32"]
        assert schedule.choice.kernel == "fma"
    else:
        instructions = [f"mma.sync.aligned.{'m8n8k4' if architecture == 'sm_80' else 'm16n8k8'}.row.col.f64"]
    assert_compiles_to(launch, instructions, architecture)


@on_other_gpus
@pytest.mark.parametrize(("a", "b"), [("float8_e5m2", "bfloat16"), ("float16", "complex64"), ("int8", "int64")])
def test_fma_compiles_for_other_gpus(architecture, a, b):
    schedule = plan(
        a, b, None, b, how=Forced("fma", (128, 64, 16), swapped=a != "float8_e5m2"), gpu=target(architecture)
    )
    compile_cleanly(launches_of(schedule)[0], architecture)


@on_other_gpus
@pytest.mark.parametrize(
    ("a", "b"), [("float8_e4m3fn", "bfloat16"), ("float32",) * 2, ("float64",) * 2, ("complex128",) * 2]
)
def test_packing_compiles_for_other_gpus(architecture, a, b):
    extents, gpu = {"i": 8, "m": 512, "n": 512, "k": 128}, target(architecture)
    kernel = "fma" if a == "float32" and not gpu.has_fast_f64 else "mma.sync"
    forced = Forced(kernel, (64, 16, 32 if b == "bfloat16" else 16), packs="AB")
    schedule = plan(a, b, None, b, how=forced, equation="mki,nki->imn", extents=extents, gpu=gpu)
    assert templates_of(schedule)[0] == PACK
    for launch in launches_of(schedule)[:-1]:
        compile_cleanly(launch, architecture)


def test_the_packing_kernel_spills_nothing():
    schedule = plan(UNALIGNED, how=Forced("wgmma", (128, 224, 64), packs="A"))
    assert templates_of(schedule)[0] == PACK
    compile_cleanly(launches_of(schedule)[0])


@pytest.mark.parametrize("architecture", [*OTHER_GPUS, "sm_90a"])
@pytest.mark.parametrize(
    ("tensors", "activation"),
    [
        (("int64",), None),
        (("float8_e4m3fn", "float16", "bfloat16", "float8_e5m2"), "silu"),
        (("float32", "float64"), "gelu"),
        (("complex128", "int8", "complex64"), None),
    ],
    ids=str,
)
def test_the_general_kernel_compiles_for_every_gpu(architecture, tensors, activation):
    gpu = H100 if architecture == "sm_90a" else target(architecture)
    schedule = plan(*tensors, how=Forced("general"), gpu=gpu, activation=activation)
    compile_cleanly(launches_of(schedule)[0], architecture)


@pytest.mark.parametrize(
    ("dtype", "family", "tile"),
    [("bfloat16", "wgmma", (128, 192, 64)), ("float64", "mma.sync", (128, 48, 16)), ("int32", "general", ())],
)
def test_a_new_shape_of_a_known_class_is_the_same_source(dtype, family, tile):
    shapes = [EXTENTS, {"m": 1000, "n": 328, "k": 72}, {"m": 131, "n": 2048, "k": 1024}]
    launches = [launches_of(plan(dtype, how=Forced(family, tile), extents=extents))[0] for extents in shapes]
    assert len({launch.source for launch in launches}) == 1
    assert len({launch.params for launch in launches}) == len(shapes)


def test_parameters_of_the_wrong_size_do_not_compile():
    (launch,) = launches_of(plan("int32", how=Forced("general")))
    with pytest.raises(CudaError, match="out of step"):
        compiler.compile_source(launch.kernel.source(len(launch.params) + 8), "sm_90a")


def test_missing_bindings_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    with pytest.raises(CudaError, match=r"cuda-bindings.*einfold\[cu13\].*einfold\[cu12\]"):
        compiler.compile_source("", "sm_90a")


@pytest.mark.parametrize(
    ("dtype", "architecture"),
    [
        *((name, "sm_90a") for name in ("bfloat16", "float32", "float64", "complex64", "complex128")),
        ("complex64", "sm_80"),
        ("float64", "sm_100"),
        ("float16", "sm_120"),
    ],
)
def test_the_direct_and_pointwise_kernels_spill_nothing(dtype, architecture):
    gpu = H100 if architecture == "sm_90a" else target(architecture)
    tiles = [Forced("direct", tile[:3]) for tile in tiles_for(dtypes.BY_NAME[dtype], gpu)]
    for forced in Forced("pointwise"), *(tiles if gpu is H100 else tiles[:1]):
        (launch,) = launches_of(plan(dtype, how=forced, extents={"m": 64, "n": 64, "k": 8}, gpu=gpu))
        assert ("mma.sync" in compile_cleanly(launch, architecture)) == (forced.kernel == "direct")
