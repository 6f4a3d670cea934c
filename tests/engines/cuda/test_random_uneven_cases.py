"""Random layouts, routings and blocks. On the emulator one tile serves, to keep the compiles few."""

import os
from dataclasses import replace

import numpy as np
import pytest
from devices import on_every_device
from forcing import Forced
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from test_random_contractions import contractions, tensors
from uneven_cases import Labelled, Runs, UnevenCase
from views import Tensor

from einfold.engines.cuda.engine import CudaEngine
from einfold.engines.cuda.gpu import H100

PLANNED_EXAMPLES = int(os.environ.get("EINFOLD_PLANNED_EXAMPLES", "6"))  # nearly each compiles a kernel
EIGHT_AND_SIXTEEN_BITS = [("float8_e4m3fn",) * 2, ("float8_e5m2", "float8_e4m3fn"), ("bfloat16", "int8")]
EIGHT_AND_SIXTEEN_BITS += [("float8_e4m3fn", "float16"), ("bfloat16",) * 2]
TYPES = EIGHT_AND_SIXTEEN_BITS + [(each, each) for each in ("float16", "float32", "float64", "complex64", "complex128")]


def _typed(contraction, a, b):
    d = a if np.dtype(a).itemsize > 2 else "float32"
    return contraction | {
        role: replace(contraction[role], dtype=dtype) for role, dtype in zip("abd", (a, b, d), strict=True)
    }


@st.composite
def grouped(draw, types, in_vectors=None):
    """A random contraction with t and e put in at random places."""
    contraction = _typed(draw(contractions("float32", shrink=4, vector=16)), *types)
    terms = dict(zip("abd", contraction["equation"].replace("->", ",").split(","), strict=True))
    by = draw(st.sampled_from("abd"))
    in_vectors = draw(st.booleans()) if in_vectors is None else in_vectors
    for role, term in terms.items():
        place = draw(st.integers(0, len(term) - in_vectors))
        terms[role] = term[:place] + ("e" if role == by else "t") + term[place:]
    sizes = draw(st.lists(st.integers(0, 20) | st.integers(0, 150), min_size=1, max_size=4))
    extents = contraction["extents"] | {"t": max(sum(sizes) + draw(st.integers(-3, 40)), 1)}
    assume(all(np.prod([extents.get(label, 4) for label in term]) < 2e6 for term in terms.values()))
    rows = None
    if draw(st.booleans()):
        rows, extents["t"] = np.random.default_rng(0).integers(-1, 8, extents["t"]), 7
    changes = {"equation": "{a},{b}->{d}".format(**terms), "extents": extents, "runs": Runs(sizes), "rows": rows}
    return contraction | changes


@st.composite
def scaled(draw, types):
    contraction = _typed(draw(contractions("float32", shrink=2, vector=16)), *types)
    inputs = {}
    for role, term in zip(("scale_a", "scale_b"), contraction["equation"].split("->")[0].split(","), strict=True):
        labels = "".join(draw(st.permutations(term)))
        blocks = {label: draw(st.sampled_from([32, 64, 128, 256])) for label in labels if label in "pqr"}
        blocks |= {label: draw(st.sampled_from([1, 1, 3, 64])) for label in labels if label in "ai"}
        blocks = {label: length for label, length in blocks.items() if length > 1}
        inputs[role] = Labelled(labels, blocks, replace(draw(tensors("float32", labels, False)), broadcast=""))
    contraction["extents"]["p"] *= draw(st.sampled_from([1, 5]))
    return contraction | {"inputs": inputs}


def _scaled_case(arguments):
    case = UnevenCase(**arguments)
    problem = case.problem()
    # As from the front end, a scale has only modes that its operand has too.
    modes = problem.kept + problem.k
    assume(all((mode.a or not mode.scale_a) and (mode.b or not mode.scale_b) for mode in modes))
    assume(len(problem.term_scales) == 2 and CudaEngine(H100).scales_terms(problem))
    return case


@on_every_device
@settings(max_examples=40)
@given(grouped(("bfloat16", "bfloat16")))
def test_groups_among_any_modes(device, arguments):
    arguments |= {"a": Tensor("bfloat16", step=2), "b": Tensor("bfloat16", step=2), "rows": None}
    UnevenCase(**arguments).check(device, Forced("wgmma", (128, 128, 64), packs=""))


@pytest.mark.gpu
@pytest.mark.parametrize("types", TYPES, ids="-".join)
@settings(max_examples=PLANNED_EXAMPLES)
@given(st.data())
def test_groups_as_planned(types, data):
    UnevenCase(**data.draw(grouped(types))).check("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("types", EIGHT_AND_SIXTEEN_BITS, ids="-".join)
@settings(max_examples=PLANNED_EXAMPLES)
@given(st.data())
def test_block_scales_as_planned(types, data):
    _scaled_case(data.draw(scaled(types))).check("cuda")
