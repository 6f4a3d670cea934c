"""Settings for every test: none from the shell, repeatable examples, a kernel cache, and no GPU tests without a GPU."""

import gc
import os
from functools import cache as once
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# What einfold reads, itself or through a library. OPENBLAS_CORETYPE stays: some processors need it for right results,
# and all that einfold does with it is to advise. So do the variables that choose a GPU, a cache or the tests' length.
SETTINGS = (
    *("EINFOLD_DEBUG", "EINFOLD_RECORD", "EINFOLD_RECORD_TRACE"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMPY_MADVISE_HUGEPAGE"),
    *("CUPY_TF32", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
    *("JAX_DEFAULT_MATMUL_PRECISION", "JAX_ENABLE_X64"),
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NCCL_COMM_BLOCKING"),
)
# What Rich and Typer read.
TERMINAL_SETTINGS = (
    *("COLUMNS", "LINES", "TERMINAL_WIDTH", "TERM", "COLORTERM", "TTY_COMPATIBLE", "TTY_INTERACTIVE"),
    *("NO_COLOR", "FORCE_COLOR", "PY_COLORS", "GITHUB_ACTIONS"),
)
BUILD = Path(__file__).parents[1] / "build"

for name in SETTINGS:  # now, as some are read on import
    os.environ.pop(name, None)
os.environ.setdefault("EINFOLD_CACHE_DIR", str(BUILD / "kernel-cache"))
os.environ["EINFOLD_TUNING_FILE"] = str(BUILD / "untuned.json")  # a cache that the shell names may hold one
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of a GPU in every worker
# There is a worker on every core, and idle threads that spin would take their time.
os.environ["OPENBLAS_NUM_THREADS"] = "2"  # einfold's own threads follow it
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "16"
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["TBLIS_NUM_THREADS"] = "1"  # PySCF calls it, and on many busy cores it stalls for minutes

# An example may have to compile a kernel first, so its time says nothing.
settings.register_profile(
    "einfold", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("einfold")


@once
def has_gpu():
    try:
        import torch
    except ImportError:
        return False
    return torch.cuda.is_available()


@pytest.fixture(autouse=True)
def fresh_engines():
    """An engine keeps the device that it has opened, which in some tests is a mock."""
    from einfold.engines import engine_for  # not before the settings above are made

    engine_for.cache_clear()
    yield
    engine_for.cache_clear()


def pytest_sessionstart():
    """pytest has chosen the colours of its own report by now."""
    for name in TERMINAL_SETTINGS:
        os.environ.pop(name, None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collecting makes is kept to the end, so the garbage collector would walk through it again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.hookimpl(trylast=True)  # a run that has deselected the GPU's tests need not import torch
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU and a CUDA build of torch"))
