"""New extents take the decision of their class, and are right whatever that decision was made for."""

from dataclasses import replace
from math import gcd

import pytest
from cuda_planning import plan_problem
from devices import on_every_device, open_device
from forcing import AXES_RULES, FEWEST_PACKS, CannotForce, FirstOf, up_to
from harness import FORCED, Case, assert_same_numbers, on_both_families
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from test_planner_limits import gpus, problems
from test_random_contractions import contractions

from einfold.core.dtypes import bfloat16, float64
from einfold.core.problem import ROLES
from einfold.engines.cuda.bind.passes import schedule_of
from einfold.engines.cuda.decide import planner
from einfold.engines.cuda.decide.classes import class_of
from einfold.engines.cuda.gpu import H100
from einfold.engines.cuda.runtime.launcher import KernelLauncher
from einfold.profiler.case import Case as SuiteCase


@pytest.fixture
def searches(monkeypatch):
    """The problems that have been searched for, from empty caches."""
    found, quickest = [], planner._quickest

    def noting(problem, *others):
        found.append(problem)
        return quickest(problem, *others)

    monkeypatch.setattr(planner, "_quickest", noting)
    forget_decisions()
    return found


def forget_decisions():
    planner._route_of_class.cache_clear()
    planner._own_route.cache_clear()


def attention(length):
    return SuiteCase("", "bhqt,bhtd->bhqd", {"b": 8, "h": 4, "q": 2, "t": length, "d": 64}, bfloat16).problem


def product(m, n, k):
    return SuiteCase("", "mk,kn->mn", {"m": m, "n": n, "k": k}, float64).problem


def test_a_growing_extent_is_decided_for_a_few_times(searches):
    kernels = {plan_problem(attention(length), H100).passes[0].kernel for length in range(1000, 1400)}
    assert len(searches) <= 12
    assert len(kernels) <= 3


def test_a_long_problem_has_a_decision_of_its_own(searches):
    problem = product(8191, 8191, 8191).fused()
    plan_problem(problem, H100)
    assert searches == [problem]


@pytest.mark.parametrize(
    ("equation", "extents", "dtype"),
    [
        ("mk,kn->mn", {"m": 720, "n": 720, "k": 20_000}, float64),
        ("aib,cid->acbd", {"a": 40, "b": 240, "c": 40, "d": 240, "i": 32}, bfloat16),
    ],
)
def test_so_has_one_that_rounding_would_mislead(searches, equation, extents, dtype):
    problem = SuiteCase("", equation, extents, dtype).problem.fused()
    plan_problem(problem, H100)
    assert searches == [problem]


def test_slices_that_fill_the_gpu_for_their_class_fill_it_for_a_smaller_problem():
    split = planner.decide(product(2750, 28, 2750).fused(), H100).design.split
    assert split.slices > 1
    assert split.units <= H100.multiprocessors < split.units + split.tiles


@pytest.mark.parametrize("extents", [(1000, 1000, 500), (1200, 800, 1000), (700, 700, 700), (1256, 1248, 1304)])
def test_extents_that_would_leave_a_wave_half_idle_get_a_tile_that_fills_it(extents):
    design = planner.decide(product(*extents).fused(), H100).design
    waves = -(-design.split.units // H100.multiprocessors)
    assert extents[0] * extents[1] > 0.75 * waves * H100.multiprocessors * design.m.size * design.n.size


def test_a_class_keeps_whether_tma_can_join_its_lines():
    def joins(rows):
        case = SuiteCase("", "lmk,nlk->mn", {"m": rows, "n": 64, "k": 8, "l": 2000}, bfloat16)
        return gcd(class_of(case.problem.fused(), H100).representative().m[0].extent, 4)

    assert [joins(rows) for rows in (392, 394, 395)] == [4, 2, 1]


def test_the_first_problem_of_a_class_has_no_say(searches):
    first, second = (product(*extents).fused() for extents in ((770, 1010, 780), (1002, 790, 1018)))
    assert class_of(first, H100) == class_of(second, H100)
    in_order = [plan_problem(each, H100) for each in (first, second)]
    forget_decisions()
    assert [plan_problem(each, H100) for each in (second, first)] == in_order[::-1]
    assert searches[0] == searches[1]
    assert searches[0] not in (first, second)


@settings(max_examples=150)
@given(problems())
def test_a_representative_is_laid_out_like_its_problem(problem):
    problem = problem.fused()
    assume(kind := class_of(problem, H100))
    representative = kind.representative()
    assert replace(representative, m=(), n=(), k=(), l=()) == replace(problem, m=(), n=(), k=(), l=())
    pairs = [
        pair for group in "mnkl" for pair in zip(getattr(problem, group), getattr(representative, group), strict=True)
    ]
    for mode, rounded in pairs:
        assert mode.extent / 1.5 <= rounded.extent < 2 * mode.extent
        for role in ROLES:
            assert (mode.stride(role) > 0, mode.stride(role) < 0) == (
                rounded.stride(role) > 0,
                rounded.stride(role) < 0,
            )
            follows = [own for inner, own in pairs if mode.stride(role) and inner.precedes(mode, [role])]
            assert not follows or any(own.precedes(rounded, [role]) for own in follows)


@settings(max_examples=100)
@given(problems(), gpus)
def test_a_decision_can_be_stored_and_needs_only_the_workspace_that_it_reports(problem, gpu):
    schedule = plan_problem(problem, gpu)
    assert planner.route_for(problem.fused(), gpu, schedule.choice, schedule.workspace_size)
    assert plan_problem(problem, gpu, workspace_limit=schedule.workspace_size) == schedule


@on_every_device
@on_both_families
@settings(max_examples=50)
@given(st.data())
def test_a_route_that_fits_other_extents_is_right(device, dtype, data):
    """The extents need not be of the class: a route must refuse whatever it cannot serve."""
    arguments, (opened, memory_type) = data.draw(contractions(dtype, shrink=2)), open_device(device)
    forced = FORCED[dtype].but(
        stock=True,
        axes=data.draw(st.sampled_from(AXES_RULES)),
        packs=data.draw(st.sampled_from([FEWEST_PACKS, FirstOf("ABD", "AB", *FEWEST_PACKS)])),
        split_k=up_to(data.draw(st.sampled_from([1, 3]))),
        reduction="stream",
    )
    try:
        route = Case(**arguments).plan(replace(opened.gpu, multiprocessors=4), forced).route
    except CannotForce:
        assume(False)
    changes = {label: data.draw(st.sampled_from([0, 0, -1, 1, -8, 8, 19])) for label in arguments["extents"]}
    arguments["extents"] = {
        label: max(extent + changes[label], 2) if extent > 1 else 1 for label, extent in arguments["extents"].items()
    }
    case = Case(**arguments)
    assume(fitted := route.fitted_to(case.problem().fused()))
    schedule = schedule_of(fitted)
    result = case.run(KernelLauncher(schedule.passes, opened), memory_type, schedule.workspace_size)
    assert_same_numbers(result, case.expected(), str(schedule.choice))


@pytest.mark.parametrize("extents", [{"a": 24, "b": 20}, {"a": 24, "b": 28}, {"a": 40, "b": 12}])
def test_short_runs_of_the_result_are_stored_together_with_those_that_carry_them_on(extents):
    """Each run of a ends inside a sector, and b carries it on. Stored apart, they took twice as long on an H100."""
    extents = {"c": 20, "d": 24, "e": 20, "f": 20, "g": 24} | extents
    design = planner.decide(SuiteCase("", "bged,cafg->fedcba", extents, bfloat16).problem.fused(), H100).design
    across = design.m if design.store.lines_are_rows else design.n
    assert across.axes[0].modes[0].d == extents["a"]
