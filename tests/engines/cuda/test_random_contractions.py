"""Random equations, extents and strides, and the index patterns of the benchmark suites."""

from dataclasses import replace
from math import prod

import pytest
from devices import on_every_device
from forcing import AXES_RULES, FEWEST_PACKS, FirstOf, Forced, up_to
from harness import FORCED, IN_PLACE, ON_MMA, ON_WGMMA, Case, check, on_both_families
from hypothesis import given, settings
from hypothesis import strategies as st
from variants import F64_MMA, HALF_MMA, PIECES, WGMMA, copies_of, variant_of
from views import Tensor

from einfold.core.config import REDUCTIONS
from einfold.core.problem import EPILOGUE_INPUTS
from einfold.profiler import suite

# Each group's labels, and the most elements that it may have.
GROUPS = {"m": ("abc", 400), "n": ("ijh", 150), "k": ("pqr", 200), "l": ("xy", 4)}
LONGEST_MODE = {1: 400, 2: 40, 3: 12}  # by the modes in its group
# Not every layout can be copied, and the result only if a batch mode is innermost.
ALL_PACKS = FirstOf("ABD", "AB", *FEWEST_PACKS)
any_packs = st.sampled_from([FEWEST_PACKS, FirstOf("A", *FEWEST_PACKS), FirstOf("B", *FEWEST_PACKS), ALL_PACKS])
any_axes = st.sampled_from(AXES_RULES)
any_cluster = st.sampled_from([(1, 1), (2, 1), (1, 2)])
SUITE_CASES = {case.equation: case for case in suite.select(sorted(set(suite.DENSE) - {"fresh", "streaming"}))}


@st.composite
def tensors(draw, dtype, labels, in_vectors, may_broadcast=True):
    """`in_vectors` keeps to the layouts that TMA and wide stores can use, which chance would seldom hit."""
    if in_vectors:
        return Tensor(dtype, pad=draw(st.sampled_from([0, 16])))
    some_labels = st.text(labels, max_size=2) if labels else st.just("")
    return Tensor(
        dtype,
        step=draw(st.sampled_from([1, 1, 1, 2])),
        pad=draw(st.sampled_from([0, 0, 1, 2, 4, 8])),
        offset=draw(st.sampled_from([0, 0, 1, 2, 4])),
        flip=draw(st.just("") | some_labels),
        broadcast=draw(st.just("") | some_labels) if may_broadcast else "",
    )


@st.composite
def contractions(draw, dtype, with_c=False, shrink=1, vector=8):
    """The arguments of a `Case`."""
    labels, extents = {}, {}
    for group, (letters, room) in GROUPS.items():
        labels[group], room = letters[: draw(st.integers(0 if group == "l" else 1, len(letters)))], room // shrink
        for label in labels[group]:
            extents[label] = draw(st.integers(1, max(min(room, LONGEST_MODE[len(labels[group])]), 1)))
            room //= extents[label]
    a, b, d = ("".join(draw(st.permutations("".join(labels[g] for g in groups)))) for groups in ("mkl", "nkl", "mnl"))
    in_vectors = draw(st.booleans())
    if in_vectors:
        extents |= {label: -(-extents[label] // vector) * vector for label in {a[-1], b[-1], d[-1]} - set(labels["l"])}
    return {
        "equation": f"{a},{b}->{d}",
        "extents": extents,
        "a": draw(tensors(dtype, a, in_vectors)),
        "b": draw(tensors(dtype, b, in_vectors)),
        "c": draw(st.none() | st.just(IN_PLACE) | tensors(dtype, d, False)) if with_c else None,
        "d": draw(tensors(dtype, d, in_vectors, may_broadcast=False)),
        "alpha": draw(st.integers(-2, 2).filter(bool)),
        "beta": 3,
    }


@on_every_device
@settings(max_examples=150)
@given(contractions("bfloat16"), any_cluster, st.sampled_from([2, 3, None]), any_axes)
def test_wgmma(device, contraction, cluster, stages, axes):
    check(device, **contraction, how=ON_WGMMA.but(cluster=cluster, stages=stages, axes=axes, packs=""))


@on_every_device
@settings(max_examples=60)
@given(contractions("bfloat16"), st.sampled_from([FirstOf("A", "AB"), FirstOf("ABD", "AB")]))
def test_packing(device, contraction, packs):
    contraction["a"] = Tensor("bfloat16", offset=1)
    contraction["extents"] = {label: max(extent, 2) for label, extent in contraction["extents"].items()}
    check(device, **contraction, how=Forced("wgmma", (128, 224, 64), packs=packs))


@on_every_device
@settings(max_examples=100)
@given(
    contractions("float64", with_c=True),
    st.sampled_from([1, 1, 2, 3]),
    st.sampled_from(REDUCTIONS),
    any_packs,
    any_axes,
)
def test_mma(device, contraction, slices, reduction, packs, axes):
    forced = ON_MMA.but(split_k=up_to(slices), reduction=reduction, packs=packs, axes=axes)
    assert variant_of(check(device, **contraction, how=forced)).products == F64_MMA


@on_every_device
@settings(max_examples=150)
@given(contractions("int32", with_c=True, shrink=2), st.sampled_from([1, 2, 3]), st.sampled_from(REDUCTIONS))
def test_general(device, contraction, slices, reduction):
    check(device, **contraction, how=Forced("general", split_k=up_to(slices), reduction=reduction))


@on_every_device
@settings(max_examples=40)
@given(contractions("int8", vector=16), any_packs)
def test_k_major_wgmma(device, contraction, packs):
    contraction["d"] = replace(contraction["d"], dtype="int32")
    variant = variant_of(check(device, **contraction, how=Forced("wgmma", (128, 64, 128), packs=packs)))
    assert (variant.products, variant.accumulator) == (WGMMA, "int32")


@on_every_device
@settings(max_examples=30)
@given(contractions("float32", vector=4), any_packs)
def test_tf32(device, contraction, packs):
    contraction["extents"] = {label: max(extent, 2) for label, extent in contraction["extents"].items()}
    schedule = check(device, **contraction, tf32=True, how=Forced("wgmma", (128, 64, 32), packs=packs))
    assert variant_of(schedule).types == ("tf32", "tf32")


@on_every_device
@settings(max_examples=30)
@given(st.data(), st.sampled_from([("float32", (128, 64, 32)), ("complex64", (128, 32, 16))]), st.booleans())
def test_bf16_pieces(device, data, kernel, trips_the_gate):
    dtype, tile = kernel
    contraction = data.draw(contractions(dtype, shrink=2, vector=4))
    extents = contraction["extents"] = {label: max(extent, 2) for label, extent in contraction["extents"].items()}
    extents["p"] += 128 // prod(extents.get(label, 1) for label in "qr")  # a shorter sum is not split
    case = Case(**contraction)
    if trips_the_gate:
        case.views["a"].array[...] = case.views["a"].array * 2.0**70
    forced = Forced("wgmma", tile, cluster=data.draw(any_cluster), axes=data.draw(any_axes))
    assert PIECES in copies_of(case.check(device, forced))


@on_every_device
@settings(max_examples=30)
@given(contractions("bfloat16", shrink=2), any_packs)
def test_half_mma(device, contraction, packs):
    schedule = check(device, **contraction, how=Forced("mma.sync", (128, 24, 32), packs=packs))
    assert variant_of(schedule).products == HALF_MMA


@on_every_device
@settings(max_examples=40)
@given(st.data(), contractions("bfloat16"))
def test_scales_and_bias(device, data, contraction):
    contraction["a"] = contraction["b"] = Tensor("bfloat16", step=2)  # one kind of gather, for few compiles
    labels = contraction["equation"].split("->")[1]
    for role in EPILOGUE_INPUTS:
        absent = data.draw(st.sampled_from([GROUPS["m"][0], GROUPS["n"][0]] * 3 + [""]))
        layout = data.draw(tensors("float32", labels, in_vectors=False))
        contraction[role] = replace(layout, broadcast=layout.broadcast + absent)
    check(device, **contraction, activation="relu", how=ON_WGMMA.but(packs=""))


@on_every_device
@settings(max_examples=60)
@given(st.data(), contractions("bfloat16"), st.sampled_from([1, 2]))
def test_a_full_c_of_halves(device, data, contraction, slices):
    contraction["a"] = contraction["b"] = Tensor("bfloat16", step=2)  # one kind of gather, for few compiles
    labels = contraction["equation"].split("->")[1]
    own = data.draw(tensors("bfloat16", labels, data.draw(st.booleans()), may_broadcast=False))
    reordered = replace(own, order="".join(data.draw(st.permutations(labels))))
    contraction["c"] = data.draw(st.sampled_from([IN_PLACE, own, reordered]))
    contraction["extents"] = {label: max(extent, 2) for label, extent in contraction["extents"].items()}
    forced = ON_WGMMA.but(split_k=up_to(slices), reduction="stream", packs=ALL_PACKS, axes=data.draw(any_axes))
    assert variant_of(check(device, **contraction, how=forced)).inputs == "staged_c"


def shrunk(case):
    """Halve the longest modes until every tensor is small. Extents of whole vectors stay so while they can."""
    extents = dict(case.extents)
    for labels in case.terms:
        while prod(extents[label] for label in labels) > 2**14:
            label = max(labels, key=extents.get)
            extent = extents[label]
            extents[label] = extent // 16 * 8 if extent % 8 == 0 and extent > 8 else (extent + 1) // 2
    return extents


@on_both_families
@pytest.mark.parametrize("case", SUITE_CASES.values(), ids=lambda case: case.name)
def test_the_suites_patterns(dtype, case):
    """On a GPU, `einfold bench` checks these at full size."""
    Case(case.equation, shrunk(case), dtype).check_by_each_rule("emulator", FORCED[dtype].but(packs=""))
