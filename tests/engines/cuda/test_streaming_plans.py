"""What the streaming planner takes and declines, and what NVRTC makes of its kernels. None of this needs a GPU."""

import re
from dataclasses import replace
from itertools import product
from math import inf, prod

import pytest
from cuda_planning import plan_problem
from harness import Case
from hypothesis import given, settings
from hypothesis import strategies as st
from streaming_cases import BOXED, REDUCED, dense_problem
from variants import BOX, REDUCE, kernels_of, templates_of, untiled_accumulator_of

from einfold.core.config import Config
from einfold.engines.cuda.bind.untiled_stock import stock_kernels
from einfold.engines.cuda.decide import box, pointwise, reduce, untiled
from einfold.engines.cuda.decide.box_copies import repeats
from einfold.engines.cuda.decide.box_digits import Digit, offsets, take_first
from einfold.engines.cuda.decide.choice import Choice
from einfold.engines.cuda.decide.reduce import Reduce
from einfold.engines.cuda.gpu import H100
from einfold.engines.cuda.runtime import compiler
from einfold.engines.cuda.runtime.launch import Source, launches_of


def plan(equation, extents, dtype="float32", split_k=None, workspace_limit=None, reduction=None):
    config = Config(family="streaming", split_k=split_k, reduction=reduction)
    return plan_problem(dense_problem(equation, extents, dtype), H100, config, workspace_limit)


@pytest.mark.parametrize(
    ("equation", "extents", "kernel"),
    [
        ("ij->ji", {"i": 9000, "j": 7000}, BOX),
        ("i,j->ij", {"i": 9000, "j": 7000}, BOX),
        ("bik,bk->bi", {"b": 10**7, "i": 3, "k": 3}, BOX),
        ("mk->m", {"m": 9000, "k": 7000}, REDUCE),
        ("km,k->m", {"m": 9000, "k": 7000}, REDUCE),
    ],
)
def test_short_sums_go_in_boxes_and_long_ones_to_the_reduce_kernel(equation, extents, kernel):
    schedule = plan(equation, extents)
    assert (schedule.choice.family, schedule.choice.packs) == ("streaming", "")
    assert (templates_of(schedule)[0], untiled_accumulator_of(schedule)) == (kernel, "float32")


def test_a_long_dot_is_split_as_far_as_the_workspace_allows():
    schedules = [plan("k,k->", {"k": 10**8}, workspace_limit=limit, reduction="parallel") for limit in (0, 160, None)]
    assert [schedule.workspace_size for schedule in schedules[:2]] == [0, 160]
    assert launches_of(schedules[2])[0].blocks > H100.multiprocessors


@pytest.mark.parametrize("results", [512, 4096, 16384])
def test_a_small_sum_is_spread_until_no_thread_waits_for_memory_twice(results):
    kernel = Reduce.of(dense_problem("km->m", {"k": 128, "m": results}, "float32"), H100)
    assert kernel.rows * kernel.useful_slices * 4 >= 128


@given(st.lists(st.integers(2, 70), min_size=1, max_size=3), st.sampled_from([128, 256]))
def test_a_box_loads_each_vector_once(lengths, most_threads):
    threads, steps = take_first([Digit(axis, range(length)) for axis, length in enumerate(lengths)], most_threads)
    strides = [prod(lengths[:axis]) for axis in range(len(lengths))]
    vectors = [
        step + thread
        for step, first in zip(offsets(steps, strides), repeats(threads, steps), strict=True)
        for thread in offsets(threads, strides)[first:]
    ]
    assert sorted(vectors) == list(range(prod(lengths)))


EQUATIONS = [
    "mk,nk->mn",
    "km,kn->nm",
    "mk,k->m",
    "km,k->m",
    "mn,nm->mn",
    "mnk,nk->mn",
    "m,n->mn",
    "mk->m",
    "km->m",
    "mn->nm",
]
TYPES = "bfloat16", "float32", "float64", "complex64", "complex128"
EXTENTS = st.fixed_dictionaries(dict.fromkeys("mnk", st.sampled_from([2, 3, 10, 64, 114, 1000, 4099, 2**16])))


@settings(max_examples=100)
@given(st.sampled_from(EQUATIONS), EXTENTS, st.sampled_from(TYPES))
def test_no_route_beats_its_kernels_lower_bound(equation, extents, dtype):
    problem = dense_problem(equation, extents, dtype)
    if route := box.best_route(problem, H100, Config(), inf):
        assert box.lower_bound(problem, H100) <= route.seconds
    if route := pointwise.best_route(problem, H100, Config(), inf):
        assert pointwise.lower_bound(problem, H100) <= route.seconds
    for stock, slices in product([False, True], [1, 64]):
        choice = Choice("reduce", split_k=slices, reduction="parallel", stock=stock)
        if route := untiled.route_for(problem, H100, choice):
            assert reduce.lower_bound(problem, H100) <= route.seconds


@pytest.mark.parametrize("dtype", TYPES)
def test_plain_problems_need_only_stock_kernels(dtype):
    needed = set()
    for equation, m, n, k in product(EQUATIONS, [3, 2**16], [2, 64], [8, 4096]):
        problem = dense_problem(equation, {"m": m, "n": n, "k": k}, dtype)
        for family in "streaming", "general":
            needed.update(map(Source.of, launches_of(plan_problem(problem, H100, Config(family=family)))))
    assert needed <= set(stock_kernels(problem.a.dtype, problem.accumulator, H100))


def test_short_products_share_one_reduce_kernel_and_long_ones_get_vectors():
    def kernels(extents):
        cases = product(["mk,k->m", "km,k->m", "mk,mk->m"], extents)
        return {kernels_of(plan(equation, {"m": extent, "k": extent}))[0] for equation, extent in cases}

    short, long = kernels([100, 101, 102, 256]), kernels([8192])
    assert (len(short), len(long - short)) == (1, 2)


def test_boxes_of_other_extents_share_a_staging():
    def batch_of(count):
        return dense_problem("bik,bkj->bij", {"b": count, "i": 4, "j": 4, "k": 4}, "float32")

    route = box.best_route(batch_of(10**6 + 1), H100, Config(), inf)
    assert {route.fitted_to(batch_of(count)).staging for count in range(900_001, 10**6, 10_000)} == {route.staging}


def test_a_split_that_is_asked_for_is_followed_or_declined():
    arguments = "bk,bk->b", {"b": 10**6, "k": 8}
    assert plan(*arguments, split_k=2).choice.split_k == 2
    with pytest.raises(ValueError, match="the limit is 1,000"):
        plan(*arguments, split_k=2, workspace_limit=1000)


def test_empty_sums_and_more_vectors_than_an_index_holds_are_declined():
    assert plan("mk->m", {"m": 5, "k": 0}).choice.kernel == "general"
    with pytest.raises(ValueError, match="no streaming kernel suits"):
        plan("k->", {"k": 2**31 + 1})


@pytest.mark.parametrize("equation", ["ij->ji", "ij->i"])
def test_a_new_shape_of_a_known_class_is_the_same_source(equation):
    launches = [
        launches_of(plan(equation, {"i": i, "j": j}))[0] for i, j in [(8192, 8192), (30_001, 1004), (777, 50_000)]
    ]
    assert len({launch.source for launch in launches}) == 1


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (12, 0)])
@pytest.mark.parametrize(
    ("kernel", "equation", "dtype"),
    [
        (BOXED, "mk,nk->mn", "complex64"),
        (BOXED, "mk,nk->mn", "complex128"),
        (BOXED, "mn,nm->mn", "bfloat16"),
        (REDUCED, "km,km->m", "int8"),
        (REDUCED, "mk,k->m", "float64"),
    ],
)
def test_the_kernels_compile_for_every_generation_and_spill_nothing(kernel, equation, dtype, capability):
    gpu = replace(H100, capability=capability)
    (launch,) = launches_of(Case(equation, {"m": 512, "n": 16, "k": 16}, dtype).plan(gpu, kernel))
    _, log = compiler.compile_source(launch.source, gpu.architecture, "--ptxas-options=-v")
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
    assert "warning" not in log, log
