"""What NVRTC makes of the kernels. None of this needs a GPU."""

import re
import sys
from dataclasses import replace

import pytest
from harness import Case, assert_plan_has
from views import Tensor

from einfold.config import Config
from einfold.cuda import bindings, compiler
from einfold.cuda.gpu import H100
from einfold.errors import CudaError

EXTENTS = {"m": 512, "n": 512, "k": 512}
UNALIGNED = Tensor("float16", offset=1)  # moves through registers
HALF_ALIGNED = Tensor("float16", offset=4)


def plan(*tensors, tile=None, extents=EXTENTS, gpu=H100, workspace_limit=0):
    return Case("mk,kn->mn", extents, *tensors).plan(gpu, Config(tile=tile), workspace_limit)


def compile_cleanly(launch, architecture="sm_90a"):
    cubin, log = compiler.compile_source(launch.source, architecture, "--ptxas-options=-v")
    assert cubin.startswith(b"\x7fELF")
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
    assert not re.search("warning|Performance Loss", log), log


def ptx_of(launch):
    nvrtc = bindings.module("nvrtc")
    names, texts = ([text.encode() for text in each] for each in zip(*compiler.headers().items(), strict=True))
    program = bindings.call(nvrtc.nvrtcCreateProgram, launch.source.encode(), b"test.cu", len(names), texts, names)
    bindings.call(nvrtc.nvrtcCompileProgram, program, 2, [b"--gpu-architecture=compute_90a", b"--std=c++17"])
    ptx = bytearray(bindings.call(nvrtc.nvrtcGetPTXSize, program))
    bindings.call(nvrtc.nvrtcGetPTX, program, ptx)
    bindings.call(nvrtc.nvrtcDestroyProgram, program)
    return ptx.decode()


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
    (launch,) = plan(*tensors, tile=tile).launches
    compile_cleanly(launch)
    ptx = ptx_of(launch)
    assert [instruction for instruction in instructions if instruction not in ptx] == []


def test_the_packing_kernel_spills_nothing():
    schedule = plan(UNALIGNED, tile=(128, 224, 64), workspace_limit=None)
    assert schedule.launches[0].kernel.instantiation.startswith("Pack")
    compile_cleanly(schedule.launches[0])


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
@pytest.mark.parametrize(
    "tensors", [("int64",), ("float8_e4m3fn", "float16", "bfloat16"), ("complex128", "int8")], ids=str
)
def test_the_general_kernel_compiles_for_ampere_and_hopper(tensors, capability):
    gpu = replace(H100, capability=capability)
    schedule = plan(*tensors, gpu=gpu)
    assert_plan_has(schedule, "kernel general")
    compile_cleanly(schedule.launches[0], gpu.architecture)


@pytest.mark.parametrize(("dtype", "tile"), [("bfloat16", (128, 192, 64)), ("float64", (128, 48, 16)), ("int32", None)])
def test_a_new_shape_of_a_known_class_is_the_same_source(dtype, tile):
    shapes = [EXTENTS, {"m": 1000, "n": 328, "k": 72}, {"m": 131, "n": 2048, "k": 1024}]
    launches = [plan(dtype, tile=tile, extents=extents).launches[0] for extents in shapes]
    assert len({launch.source for launch in launches}) == 1
    assert len({launch.params for launch in launches}) == len(shapes)


def test_parameters_of_the_wrong_size_do_not_compile():
    (launch,) = plan("int32").launches
    with pytest.raises(CudaError, match="out of step"):
        compiler.compile_source(launch.kernel.source(len(launch.params) + 8), "sm_90a")


def test_missing_bindings_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    with pytest.raises(CudaError, match=r"cuda-bindings.*einfold\[cu13\].*einfold\[cu12\]"):
        compiler.compile_source("", "sm_90a")
