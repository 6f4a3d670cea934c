"""Block-sparse contractions in the compiled kernels, against dense einsum."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
from cpu_forcing import REGISTERS
from hypothesis import given, settings
from hypothesis import strategies as st
from sparse_problems import SparseCase, random_case

from einfold.engines import engine_for
from einfold.engines.cpu import engine
from einfold.engines.cpu.bind import sparse as binding
from einfold.engines.cpu.decide import planner, sparse_route, sparse_tasks
from einfold.engines.cpu.target import host
from einfold.engines.protocol import Threads

ENGINE = engine_for("cpu")
ROUTES = {
    "tiles": partial(sparse_route.tiles, is_swapped=False),
    "swapped tiles": partial(sparse_route.tiles, is_swapped=True),
    "rows": partial(sparse_route.loop_nest, mainloop="rows"),
    "terms": partial(sparse_route.loop_nest, mainloop="terms"),
}


def launch(case, threads=1):
    schedule = ENGINE.schedule_sparse(case.problem, Threads(threads))
    workspace = np.full(schedule.workspace_size, 255, np.uint8)
    launcher = ENGINE.load_sparse(schedule)(case.placements)
    launcher(case.addresses(workspace=workspace.ctypes.data), case.alpha, case.beta, 0)
    return schedule


@contextmanager
def in_small_chunks(route, registers="avx2"):
    """Small problems then take many tasks, chunks, steps and slices."""
    vector_bytes, count = REGISTERS[registers]
    target = replace(host(), vector_bytes=vector_bytes, registers=count)

    def route_of(problem, target):
        return ROUTES[route if "b" in problem.tables or "tiles" not in route else "rows"](problem, target)

    sizes = {"_LONGEST_CHUNK": 12, "_NEST_BYTES": 256, "_NEST_SIDE": 3, "_LEAST_AREA": 64, "_LEAST_CYCLES": 1}
    with (
        mock.patch.multiple(sparse_tasks, tile_depth=lambda *_: 3, **sizes),
        mock.patch.object(planner, "_CYCLES_PER_THREAD", 1),
        mock.patch.object(binding, "route_of", route_of),
        mock.patch.object(engine, "host", lambda: target),
    ):
        yield


@pytest.mark.parametrize("dtype", ["float64", "complex128", "float32", "complex64"])
@settings(max_examples=60)
@given(seed=st.integers(0, 2**32))
def test_random_problems(dtype, seed):
    case = random_case(seed, dtype)
    launch(case)
    case.check()


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@settings(max_examples=120)
@given(seed=st.integers(0, 2**32), route=st.sampled_from([*ROUTES]), threads=st.sampled_from([1, 2, 7]))
def test_every_route_in_small_chunks(dtype, seed, route, threads):
    case = random_case(seed, dtype, extents=(0, 1, 2, 5, 9, 23), most=20_000)
    with in_small_chunks(route):
        launch(case, threads)
    case.check()
