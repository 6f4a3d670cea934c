"""Block-sparse contractions in the compiled kernels, against dense einsum."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
from cpu_forcing import REGISTERS
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import on_posix, run
from sparse_problems import SparseCase, one_block_each, random_case

from einfold.core.dtypes import BY_NAME
from einfold.core.sparse.problem import sparse_problem
from einfold.core.sparse.sectors import SparseEquation
from einfold.core.sparse.structure import BlockLayout, Placement, Structure
from einfold.engines import engine_for
from einfold.engines.cpu import engine
from einfold.engines.cpu.bind import sparse as binding
from einfold.engines.cpu.decide import design, planner, sparse_route, sparse_tasks
from einfold.engines.cpu.kernels import sparse_records
from einfold.engines.cpu.runtime import sparse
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
def on_route(route, registers="avx2"):
    vector_bytes, count = REGISTERS[registers]
    target = replace(host(), vector_bytes=vector_bytes, registers=count)

    def route_of(problem, target):
        return ROUTES[route if "b" in problem.tables or "tiles" not in route else "rows"](problem, target)

    with mock.patch.object(binding, "route_of", route_of), mock.patch.object(engine, "host", lambda: target):
        yield


@contextmanager
def in_small_chunks(route, registers="avx2"):
    """Small problems then take many tasks, chunks, steps and slices, and are fetched ahead."""
    sizes = {"_LONGEST_CHUNK": 12, "_NEST_BYTES": 256, "_NEST_SIDE": 3}
    ones = dict.fromkeys(["_DEPTH_PER_SLICE", "_LEAST_CYCLES", "_DIRECT_VECTORS", "_DIRECT_RESULTS"], 1)
    with (
        on_route(route, registers),
        mock.patch.multiple(sparse_tasks, tile_depth=lambda *_: 3, **sizes, **ones),
        mock.patch.object(planner, "_CYCLES_PER_THREAD", 1),
        mock.patch.object(sparse, "_UNFETCHED_CACHES", 0),
    ):
        yield


def bind_one_block_each(problem, threads):
    schedule = ENGINE.schedule_sparse(problem, Threads(threads))
    return schedule, ENGINE.load_sparse(schedule)(dict.fromkeys(problem.tables, Placement(np.zeros(1, np.int64))))


def fields_of(schedule):
    return dict(zip((name for name, _ in sparse_records.Task._fields_), schedule.passes[0].tasks, strict=True))


@pytest.mark.parametrize("dtype", ["float64", "complex128", "float32", "complex64"])
@settings(max_examples=40)
@given(seed=st.integers(0, 2**32))
def test_random_problems(dtype, seed):
    case = random_case(seed, dtype)
    launch(case)
    case.check()


@pytest.mark.parametrize(("dtype", "registers"), [("float64", "avx2"), ("complex64", "avx2"), ("float64", "avx512")])
@settings(max_examples=100)
@given(seed=st.integers(0, 2**32), route=st.sampled_from([*ROUTES]), threads=st.sampled_from([1, 2, 7]))
def test_every_route_in_small_chunks(dtype, registers, seed, route, threads):
    case = random_case(seed, dtype, extents=(0, 1, 2, 5, 9, 23), most=20_000)
    with in_small_chunks(route, registers):
        launch(case, threads)
    case.check()


WIDE, NARROW = (1, 130, 7, 61), (2, 3)
EXAMPLES = {
    "direct": ("awc,csb->awsb", {"a": WIDE, "w": NARROW, "c": (40, 9), "s": (1, 1), "b": (203, 1, 77)}, "packed"),
    "thin": ("awsb,wtsv->atvb", {"a": (9, 20), "b": (301, 5)} | dict.fromkeys("wtsv", NARROW), "packed"),
    "deep": ("avb,dvb->ad", {"a": (30, 21), "d": (17, 40), "v": NARROW, "b": (2500, 1100)}, "packed"),
    "few rows": ("ik,kj->ij", {"i": (1100, 3), "j": (3, 1100), "k": (420, 420)}, "packed"),
    "batch": ("lik,lkj->lij", {"l": (50, 3), "i": (20, 9), "j": (13, 20), "k": (11, 20)}, "packed"),
    "permute": ("asb->bsa", {"a": WIDE, "s": NARROW, "b": WIDE}, "results"),
    "scaling": ("asb,b->asb", {"a": WIDE, "s": NARROW, "b": WIDE}, "results"),
    "sum": ("ab->b", {"a": (3000, 500), "b": WIDE}, "results"),
    "dot": ("asb,asb->", {"a": (400, 300), "s": NARROW, "b": WIDE}, "terms"),
}


@pytest.mark.parametrize("options", [{}, {"c": "out", "alpha": 3, "factors": "ab"}], ids=["plain", "in place"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_problems_that_cross_the_real_chunks(name, options):
    subscripts, sections, route = EXAMPLES[name]
    for threads in 1, 16:
        case = SparseCase(subscripts, sections, **options)
        assert route in launch(case, threads).summary[0]
        case.check()


@settings(max_examples=150)
@given(
    st.sampled_from(["lik,lkj->lij", "lki,ljk->jil", "ikj->ji"]),
    st.fixed_dictionaries({label: st.sampled_from([1, 1, 3, 9, 40, 300, 426, 1500, 9000]) for label in "ijk"}),
    st.sampled_from([1, 1, 5, 100]),
    st.sampled_from(["float64", "complex128", "float32", "complex64"]),
    st.tuples(st.sampled_from([*ROUTES]), st.sampled_from([*REGISTERS])),
    st.sampled_from([1, 16]),
)
def test_tasks_cover_the_problem_and_fit_in_the_scratch_memory(subscripts, extents, batch, dtype, route, threads):
    problem = one_block_each(subscripts, extents | {"l": batch}, dtype)
    with on_route(*route):
        schedule = ENGINE.schedule_sparse(problem, Threads(threads))
    task, mainloop = fields_of(schedule), schedule.passes[0].route.mainloop
    lengths = {group: task[f"{group}_end"] - task[f"{group}_start"] for group in "lmnk"}
    assert np.prod([*lengths.values()], axis=0).sum() == np.prod([*problem.sizes.values()])

    counts = {group: -(-length // task[f"{group}_chunk"]) for group, length in lengths.items()}
    outermost = {"tiles": "l", "rows": "k", "terms": "m"}[mainloop]
    kept = np.where(counts["k"] > 1, counts["l"] * counts["m"] * counts["n"], 1) * task["chunk_bytes"]
    assert (kept * (1 + (counts["k"] > design.STEPS_PER_COMPENSATION))).max() <= design.ACCUMULATORS_BYTES
    assert max((task[f"a_{outermost}"] * task[f"{outermost}_chunk"]).max(), *task["chunk_bytes"]) <= design.CHUNK_BYTES
    assert (task["b_l"] * task["l_chunk"]).max() <= design.B_PANEL_BYTES
    assert np.max([lengths["n"], *(task[f"{group}_chunk"] for group in "lmk")]) <= sparse_records.LONGEST_SPAN
    assert ctypes.sizeof(sparse_records.Scratch) <= design.SCRATCH_BYTES


@pytest.mark.parametrize(("extent", "depth", "threads"), [(4, 4, 1), (1000, 50, 16), (20, 10**6, 16)])
def test_the_threads_follow_the_work_and_each_has_a_fair_share(extent, depth, threads):
    problem = one_block_each("ik,kj->ij", {"i": extent, "j": extent, "k": depth})
    schedule = ENGINE.schedule_sparse(problem, Threads(16))
    task = fields_of(schedule)
    terms = np.prod([task[f"{group}_end"] - task[f"{group}_start"] for group in "mnk"], axis=0)
    assert schedule.passes[0].threads == threads and terms.max() <= terms.sum() / threads


def test_a_split_sum_gives_the_same_bits_to_callers_that_share_the_pool():
    a, b = np.random.default_rng(0).normal(size=(2, 20, 20_000))
    schedule, launcher = bind_one_block_each(one_block_each("ik,jk->ij", {"i": 20, "j": 20, "k": 20_000}), 7)

    def result(_):
        d, workspace = np.empty((20, 20)), np.empty(schedule.workspace_size, np.uint8)
        launcher((a.ctypes.data, b.ctypes.data, 0, d.ctypes.data, 0, 0, workspace.ctypes.data), 1, 0, 0)
        return d.tobytes()

    with ThreadPoolExecutor(3) as callers:
        (bits,) = set(callers.map(result, range(30)))
    assert schedule.workspace_size
    np.testing.assert_allclose(np.frombuffer(bits).reshape(20, 20), a @ b.T, atol=1e-10)


def test_a_long_sum_stays_accurate():
    a, d = np.random.default_rng(0).random((2_000_000, 8), np.float32), np.empty(8, np.float32)
    _, launcher = bind_one_block_each(one_block_each("ki->i", {"k": len(a), "i": 8}, "float32"), 1)
    launcher((a.ctypes.data, 0, 0, d.ctypes.data, 0, 0, 0), 1, 0, 0)
    np.testing.assert_allclose(d, a.sum(axis=0, dtype=np.float64), rtol=2e-7)


def test_touching_the_pages_of_a_large_result_changes_nothing_in_it():
    a = np.arange(1000.0 * 700).reshape(1000, 700) % 5
    structures = [
        Structure(sections, np.zeros((1, 2), np.int64)) for sections in (((1000,), (700,)), ((700,), (1000,)))
    ]
    layouts = dict(zip("acd", map(BlockLayout, structures + structures[1:]), strict=True))
    problem = sparse_problem(SparseEquation(("i", "j"), None, ("j", "i")), layouts, BY_NAME["float64"])
    d, (_, launcher) = a.T.copy(), bind_one_block_each(problem, 4)
    launcher((a.ctypes.data, 0, d.ctypes.data, d.ctypes.data, 0, 0, 0), 1, 2, 0)
    assert launcher._record.touched_bytes == d.nbytes
    np.testing.assert_array_equal(d, 3 * a.T)


def test_a_copy_keeps_infinities_in_complex_blocks_that_are_half_aligned():
    memory = np.zeros(2 * 2 * 35 + 2)
    a, d = memory[1 - memory.ctypes.data // 8 % 2 :][:140].view(np.complex128).reshape(2, 35)
    a[:] = np.arange(35) * 1j
    a.real[::3] = np.inf
    _, launcher = bind_one_block_each(one_block_each("ij->ji", {"i": 5, "j": 7}, "complex128"), 1)
    launcher((a.ctypes.data, 0, 0, d.ctypes.data, 0, 0, 0), 1, 0, 0)
    assert a.ctypes.data % 16 == 8 and d.tobytes() == a.reshape(5, 7).T.tobytes()


@pytest.mark.parametrize("route", ROUTES)
def test_a_broadcast_block_is_read_where_it_lies(route):
    equation, keys = SparseEquation(("i", "k"), ("k", "j"), ("i", "j")), np.zeros((1, 2), np.int64)
    square = Structure(((21,), (21,)), keys)
    layouts = {"a": BlockLayout(square, np.array([[0, 1]])), "b": BlockLayout(square, keys), "d": BlockLayout(square)}
    a, b, d = np.arange(21.0), np.array(2.0), np.empty((21, 21))
    with on_route(route):
        _, launcher = bind_one_block_each(sparse_problem(equation, layouts, BY_NAME["float64"]), 1)
    launcher((a.ctypes.data, b.ctypes.data, 0, d.ctypes.data, 0, 0, 0), 1, 0, 0)
    assert (d == 420).all()


@on_posix
def test_ctrl_c_ends_a_job():
    run("""
        from test_cpu_sparse import BY_NAME, BlockLayout, SparseEquation, Structure, bind_one_block_each, sparse_problem
        zeros = np.zeros((1, 2), np.int64)
        ones = BlockLayout(Structure(((300,), (10**11,)), zeros), zeros)
        layouts = {"a": ones, "b": ones, "d": BlockLayout(Structure(((300,), (300,)), zeros))}
        equation = SparseEquation(("i", "k"), ("j", "k"), ("i", "j"))
        schedule, launcher = bind_one_block_each(sparse_problem(equation, layouts, BY_NAME["float64"]), 2)
        a, d, workspace = np.ones(1), np.empty((300, 300)), np.empty(schedule.workspace_size, np.uint8)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            launcher((a.ctypes.data, a.ctypes.data, 0, d.ctypes.data, 0, 0, workspace.ctypes.data), 1, 0, 0)
        except KeyboardInterrupt:
            sys.exit(0)
        sys.exit(1)
    """)


def test_the_engine_lists_the_kernels_that_loading_needs():
    schedule = ENGINE.schedule_sparse(one_block_each("ik,kj->ij", dict.fromkeys("ijk", 50)))
    sparse._kernel_addresses.cache_clear()
    with mock.patch.object(sparse, "kernel_address", wraps=sparse.kernel_address) as asked:
        ENGINE.load_sparse(schedule)
    assert {call.args[0] for call in asked.call_args_list} == set(ENGINE.kernels(schedule))
