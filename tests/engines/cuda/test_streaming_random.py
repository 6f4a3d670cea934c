"""The streaming kernels on random equations, extents and strides."""

from dataclasses import replace
from functools import cache as once
from itertools import cycle
from math import ceil, inf

from devices import on_every_device, open_device
from forcing import up_to
from harness import IN_PLACE, Case, assert_same_numbers
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from streaming_cases import BOXED, REDUCED
from views import Tensor

from einfold.core.config import Config
from einfold.engines.cuda.bind.passes import bind, schedule_of
from einfold.engines.cuda.decide import box, untiled
from einfold.engines.cuda.runtime.launcher import KernelLauncher

pytestmark = on_every_device


@once  # Hypothesis takes longer to validate a new strategy than to draw from it
def layouts(dtype, labels, may_broadcast=True):
    some_labels = st.just("") | st.text(labels, max_size=2) if labels else st.just("")
    awkward = st.builds(
        Tensor,
        st.just(dtype),
        step=st.sampled_from([1, 1, 1, 2]),
        pad=st.sampled_from([0, 0, 1, 2, 4]),
        offset=st.sampled_from([0, 0, 1, 2]),
        flip=some_labels,
        broadcast=some_labels if may_broadcast else st.just(""),
    )
    return st.just(Tensor(dtype)) | awkward


@st.composite
def tensors(draw, dtype, labels, may_broadcast=True):
    return draw(layouts(dtype, labels, may_broadcast))


@st.composite
def contractions(draw, dtype, operands, most_terms, most_results, with_c):
    """The arguments of a `Case`. Any label may be in either operand or in both."""
    extents = {}
    for letters, room in (("pqr", most_terms), ("abcde", most_results)):
        for label in letters[: draw(st.integers(0, len(letters)))]:
            extents[label] = min(draw(st.sampled_from([2, 3, 4, 8, 12, 16, 37, 64, 100, 257, 1000])), room)
            room //= extents[label]
    owners = {label: draw(st.sampled_from(["a", "b", "ab"])) if operands == "ab" else "a" for label in extents}
    owners |= {label: owners[label] + "d" for label in extents if label in "abcde"}
    labels = {role: "".join(draw(st.permutations([x for x in owners if role in owners[x]]))) for role in operands + "d"}
    return {
        "equation": ",".join(labels[role] for role in operands) + "->" + labels["d"],
        "extents": extents,
        **{role: draw(tensors(dtype, labels[role], may_broadcast=role != "d")) for role in labels},
        "c": draw(st.just(IN_PLACE) | tensors(dtype, labels["d"])) if with_c else None,
        "alpha": draw(st.sampled_from([1, -2])),
        "beta": 3,
    }


@settings(max_examples=300)
@given(contractions("int16", "ab", most_terms=24, most_results=6000, with_c=True))
def test_random_products_in_boxes(device, contraction):
    Case(**contraction).check(device, BOXED)


@settings(max_examples=200)
@given(contractions("int8", "a", most_terms=6, most_results=40_000, with_c=False))
def test_random_permutes_and_short_sums_in_boxes(device, contraction):
    Case(**contraction).check(device, BOXED)


@settings(max_examples=300)
@given(contractions("int64", "ab", most_terms=3000, most_results=40, with_c=True), st.sampled_from([1, 2, 3]))
def test_random_products_folded(device, contraction, slices):
    Case(**contraction).check(device, REDUCED.but(split_k=up_to(slices)))


def check_fitted(device, case, best_route, config, growths):
    """The route is one for longer modes with the same strides, so its vectors and overlaps may not suit the case."""
    (device, memory_type), problem = open_device(device), case.problem().fused()
    modes = zip(problem.kept + problem.k, cycle(growths))
    larger = problem.with_modes({mode: mode._replace(extent=ceil(mode.extent * growth)) for mode, growth in modes})
    assume(route := best_route(larger, gpu := replace(device.gpu, multiprocessors=4), config, inf))
    assume(fitted := route.fitted_to(problem))
    schedule = schedule_of(fitted)
    assert bind(problem, gpu, fitted.choice) == schedule
    result = case.run(KernelLauncher(schedule.passes, device), memory_type, schedule.workspace_size)
    assert_same_numbers(result, case.expected(), str(fitted.choice))


GROWTHS = st.lists(st.sampled_from([1, 1.1, 1.5, 2]), min_size=1, max_size=3)


@settings(max_examples=50)
@given(contractions("int16", "ab", most_terms=8, most_results=6000, with_c=True), GROWTHS)
def test_a_box_fitted_to_other_extents(device, contraction, growths):
    check_fitted(device, Case(**contraction), box.best_route, Config(), growths)


@settings(max_examples=50)
@given(contractions("int64", "ab", most_terms=3000, most_results=40, with_c=True), GROWTHS, st.sampled_from([1, 3]))
def test_a_reduce_kernel_fitted_to_other_extents(device, contraction, growths, slices):
    config = Config(split_k=slices, reduction="parallel")
    check_fitted(device, Case(**contraction), untiled.best_reduce, config, growths)
