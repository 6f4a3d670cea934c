"""A user's first minutes with an installed einfold. It needs nothing else, so it runs in a bare environment.

    python tour.py FOLDER STOP...

FOLDER is where einfold must have been installed. Each STOP names a function here.
"""

import io
import shlex
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib import metadata
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal

import einfold
from einfold.core.config import FAMILIES
from einfold.engines.cuda.runtime import compiler
from einfold.engines.cuda.runtime.launch import launches_of

EQUATION, SHAPES = "akic,kjcb->ijab", [(24, 10, 12, 32), (10, 6, 32, 40)]
DTYPES = {
    "wgmma": "bfloat16",
    "mma.sync": "float64",
    "fma": "int64",
    "direct": "float16",
    "streaming": "float32",
    "general": "int32",
}


def small_ints(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float32)


def command(line):
    """The exit status, the output and the errors of `einfold`, as the package declares it."""
    (entry_point,) = metadata.entry_points(group="console_scripts", name="einfold")
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        status = entry_point.load()(shlex.split(line))
    return status, output.getvalue(), errors.getvalue()


def functions():
    a, b = (small_ints(*shape) for shape in SHAPES)
    bias, expected = small_ints(40), np.einsum(EQUATION, a, b)
    assert_array_equal(einfold.einsum(EQUATION, a, b), expected)
    assert_array_equal(einfold.plan(EQUATION, a, b)(a, b), expected)
    narrow = a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.float8_e4m3fn)
    fused = einfold.contract(EQUATION, *narrow, bias, alpha=2, activation="relu")
    einfold.testing.assert_equal(fused, np.maximum(2 * expected + bias, 0))
    chain = small_ints(5, 6), small_ints(6, 7), small_ints(7, 8)
    assert_array_equal(einfold.einsum("ij,jk,kl->il", *chain), chain[0] @ chain[1] @ chain[2])


def commands():
    printed = {
        "--help": "bench",
        "info": einfold.__version__,
        "explain gemm -k sq4096_nn --device h100": "kernel wgmma",
        "explain all-gather-a --mnk 512 512 512 --ranks 2 --link 450": "overlapped",
        "layout 'Sw<3,3,3> o (8,64):(64,1)' --dtype f16 --access ldmatrix": "no conflicts",
        "bench tccg --quick --device cpu --max-mb 1 --repeats 1": "2/2",
        "profile --device=cpu --m=64 --n=64 --k=64 --A=f32 --B=f32 --C=f32": "1 passed",
        "profile --device=h100 --mode=dry_run --m=512 --n=512 --k=512 --cta_m=128": "wgmma 128x",
    }
    for line, words in printed.items():
        status, output, errors = command(line)
        assert status == 0 and words in output, (line, output, errors)


def refusals():
    """What needs torch, SciPy, matplotlib or a CUDA extra says so in one line, as a mistaken command line does."""
    complaints = {
        "explain mk,kn->mn --extents mnk=64 --device cuda": "einfold[cu13]",
        "bench gemm --device cuda": "torch",
        "bench gpu_ccsd": "torch",
        "precompile --dtype f32 --device h100": "einfold[cu13]",
        "bench --distributed": "torch",
        "bench gemm --plot gemm.png": "`bench` extra",
        "profile --device=cuda": "torch",
        "tune gemm": "torch",
        "calibrate": "`calibrate` extra",
        "bench --repeats 0": "--repeats",
        "explain": "Missing argument",
        "polish": "No such command",
    }
    for line, words in complaints.items():
        status, output, errors = command(line)
        assert (status, output, errors.count("\n")) == (2, "", 1) and words in errors, (line, output, errors)


def compiling():
    """NVRTC compiles every family for an H100, and the packing and the reductions around them."""
    plans = [(DTYPES[family], einfold.Config(family=family)) for family in FAMILIES]
    plans += [("float32", einfold.Config(family="wgmma", split_k=4, reduction=way)) for way in ("parallel", "stream")]
    calls = [("mk,kn->mn", (512, 512), dtype, config) for dtype, config in plans]
    calls += [("m,n->mn", (length,), "float64", None) for length in (16, 512)]  # the pointwise kernel's two forms
    for equation, shape, dtype, config in calls:
        operand = einfold.Spec(shape, dtype, device="h100")
        (step,) = einfold.plan(equation, operand, operand, config=config)._program.steps
        for launch in launches_of(step.schedule):
            assert compiler.binary(launch.source, "sm_90a").startswith(b"\x7fELF")
    print("NVRTC {}.{}".format(*compiler.nvrtc_version()))


def gpu():
    import torch

    a, b = (small_ints(*shape) for shape in SHAPES)
    for dtype in torch.float16, torch.float64:
        operands = (torch.from_numpy(x).to("cuda", dtype) for x in (a, b))
        assert_array_equal(einfold.einsum(EQUATION, *operands).cpu().numpy(), np.einsum(EQUATION, a, b))
    status, output, errors = command("info")
    assert status == 0 and "GPU 0" in output, (output, errors)


if __name__ == "__main__":
    folder, *stops = sys.argv[1:]
    assert Path(einfold.__file__).is_relative_to(folder), einfold.__file__
    assert metadata.version("einfold") == einfold.__version__
    for stop in stops:
        globals()[stop]()
