"""A choice leads back to its schedule, and any choice that is followed at all gives the right result."""

import json
from dataclasses import replace
from functools import cache as once
from math import inf

from cuda_planning import plan_problem
from devices import on_every_device, open_device
from forcing import Forced, bind
from harness import FORCED, TILES, Case, assert_same_numbers, on_both_families
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from test_random_contractions import contractions
from test_streaming_random import contractions as streaming_contractions
from variants import PACK, templates_of

from einfold.core.config import REDUCTIONS
from einfold.engines.cuda.decide import candidates
from einfold.engines.cuda.decide.choice import KERNELS, Choice
from einfold.engines.cuda.gpu import H100
from einfold.engines.cuda.runtime.launch import launches_of
from einfold.engines.cuda.runtime.launcher import KernelLauncher
from einfold.profiler import suite
from einfold.profiler.case import Case as SuiteCase

counts = st.integers(0, 20) | st.sampled_from([32, 64, 128, 256, 2**31, 10**30])
changes = st.one_of(
    *(st.fixed_dictionaries({name: counts}) for name in ("stages", "split_k", "raster_height", "threads", "rounds")),
    *(st.fixed_dictionaries({name: st.tuples(counts, counts)}) for name in ("cluster", "stream_k")),
    st.fixed_dictionaries({"tile": st.lists(counts, max_size=4).map(tuple)}),
    st.fixed_dictionaries({"split_k": counts, "reduction": st.sampled_from([None, *REDUCTIONS])}),
    st.fixed_dictionaries({"kernel": st.sampled_from(KERNELS)}),
    st.fixed_dictionaries({"packs": st.sampled_from(["", "A", "B", "AB", "D", "ABD"]), "swapped": st.booleans()}),
    st.fixed_dictionaries({"axes": st.lists(st.lists(st.tuples(counts, counts)).map(tuple), max_size=4).map(tuple)}),
)
SUITE_CASES = suite.select(suite.DENSE)


def assert_right(device, case, choice):
    opened, memory_type = open_device(device)
    if schedule := bind(case.problem().fused(), gpu_of(device), choice):
        result = case.run(KernelLauncher(schedule.passes, opened), memory_type, schedule.workspace_size)
        assert_same_numbers(result, case.expected(), str(choice))
    return schedule


@once
def planners_choice(problem):
    return plan_problem(problem, H100).choice


def gpu_of(device):
    return replace(open_device(device)[0].gpu, multiprocessors=4)


@settings(max_examples=25)
@given(st.sampled_from(SUITE_CASES), st.sampled_from([None, 0, 2**20]))
def test_the_planners_choice_survives_json_and_leads_to_the_same_schedule(case, limit):
    schedule = plan_problem(case.problem, H100, workspace_limit=limit)
    choice = Choice.from_json(json.loads(json.dumps(schedule.choice.to_json())))
    assert bind(case.problem.fused(), H100, choice, inf if limit is None else limit) == schedule


@settings(max_examples=8)
@given(st.sampled_from(SUITE_CASES), st.sampled_from([inf, 0]))
def test_every_surveyed_choice_can_be_followed_within_the_limit(case, limit):
    problem = case.problem.fused()
    for route in candidates.survey(problem, H100, limit):
        assert bind(problem, H100, route.choice, limit).workspace_size <= limit


def test_a_survey_has_the_route_through_a_copy_of_the_result():
    case = SuiteCase("", "mkl,knl->mnl", {"m": 256, "n": 256, "k": 256, "l": 64}, SUITE_CASES[0].dtype)
    choice = next(each.choice for each in candidates.survey(case.problem, H100, inf) if "D" in each.choice.packs)
    schedule = bind(case.problem, H100, choice)
    assert (templates_of(schedule)[-1], launches_of(schedule)[-1].places["d"].base) == (PACK, "d")
    assert all("D" in each.packs for each in candidates.neighbours(case.problem, H100, choice, inf))
    assert bind(case.problem, H100, choice, case.problem.bytes_of("d") - 1) is None


@settings(max_examples=300)
@given(st.sampled_from(SUITE_CASES[::24]), changes)
def test_a_changed_choice_is_followed_exactly_or_refused(case, change):
    problem = case.problem.fused()
    choice = replace(planners_choice(problem), **change)
    schedule = bind(problem, H100, choice)
    assert schedule is None or schedule.choice == choice


@on_every_device
@on_both_families
@settings(max_examples=6)
@given(st.data())
def test_the_neighbours_of_a_tiled_choice_are_right(device, dtype, data):
    case = Case(**data.draw(contractions(dtype, shrink=2)))
    first = case.plan(gpu_of(device), FORCED[dtype], 0)
    found = candidates.neighbours(case.problem().fused(), gpu_of(device), first.choice, inf)
    if device == "emulator":  # where a new kernel takes seconds to compile
        bound = {each: bind(case.problem().fused(), gpu_of(device), each) for each in found}
        found = [each for each, other in bound.items() if other and sources_of(other) == sources_of(first)]
    assert assert_right(device, case, first.choice)
    for choice in found:
        assert_right(device, case, choice)


@st.composite
def any_axes(draw, count, positions):
    """So many modes in any order, cut into axes anywhere, with tiles that fit the positions."""
    axes = []
    for place in draw(st.permutations(range(count))):
        if axes and draw(st.booleans()):
            axes[-1] += (place,)
        else:
            tile = draw(st.sampled_from([size for size in (positions, 16, 8, 3, 2, 1) if size <= positions]))
            axes, positions = [*axes, (tile, place)], positions // tile
    return tuple(axes)


@on_every_device
@on_both_families
@settings(max_examples=30)
@given(st.data())
def test_a_file_may_choose_tilings_that_the_search_never_offers(device, dtype, data):
    case, packs = Case(**data.draw(contractions(dtype, shrink=4))), data.draw(st.sampled_from(["", "", "A", "AB"]))
    problem, first = case.problem().fused(), case.plan(gpu_of(device), FORCED[dtype].but(stock=True), 0).choice
    counts = map(len, (problem.m, problem.n, problem.k))
    axes = tuple(data.draw(any_axes(*each)) for each in zip(counts, first.tile, strict=True))
    assume(assert_right(device, case, replace(first, axes=axes, packs=packs, stages=3, raster_height=1)))


def sources_of(schedule):
    return [launch.source for launch in launches_of(schedule)]


@on_every_device
@on_both_families
def test_every_raster_height_covers_each_tile_once(device, dtype):
    case = Case("mk,nk->mn", {"m": 128 * 5 - 8, "n": TILES[dtype][1] * 3, "k": 16}, dtype)
    choice = case.plan(gpu_of(device), FORCED[dtype], 0).choice
    followed = [bool(assert_right(device, case, replace(choice, raster_height=height))) for height in range(7)]
    assert followed == [False, True, True, True, True, True, False]


@on_every_device
@settings(max_examples=100)
@given(streaming_contractions("int16", "ab", most_terms=24, most_results=6000, with_c=True), st.data())
def test_a_box_of_any_shape_is_right(device, contraction, data):
    case = Case(**contraction)
    problem, gpu = case.problem().fused(), gpu_of(device)
    first = case.plan(gpu, Forced("box")).choice
    tile = tuple(data.draw(st.integers(1, size)) for size in first.tile)
    smaller = replace(first, tile=tile, threads=data.draw(st.sampled_from([128, 256])), rounds=4)
    assert_right(device, case, smaller)
    assert_right(device, case, data.draw(st.sampled_from(candidates.neighbours(problem, gpu, first, inf))))
    assert assert_right(device, case, first)
