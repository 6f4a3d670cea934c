"""Groups and Scales among any other modes, in any layout and with any routing."""

import numpy as np
from backends import NUMPY, TORCH, ints
from frontend.by_hand import check_contract, scale_of
from hypothesis import given, settings
from hypothesis import strategies as st
from strided_operands import operands_of

from einfold import Groups, Scale

EXTENTS = st.sampled_from([3, 2, 5, 4, 7, 1] * 4 + [0])
TYPES = st.sampled_from(["float32", "float64", "complex128", "int64"])


def laid_out(draw, array):
    """The same values, with other strides."""
    (target,) = draw(operands_of([array.shape], [array.dtype.name]))
    if not target.flags.writeable:  # it is broadcast
        return np.broadcast_to(array[:1], array.shape)
    target[...] = array
    return target


def some_of(draw, labels):
    return "".join(draw(st.permutations([label for label in labels if draw(st.booleans())])))


def draw_tensors(draw, a, b, d):
    """Their labels: those given, and some of every other kind."""
    others = some_of(draw, "mnkjlx")
    owners = {"m": "ad", "n": "bd", "k": "ab", "j": "ab", "l": "abd", "x": "b"}
    tensors = {"a": a, "b": b, "d": d}
    return [
        "".join(draw(st.permutations([*own, *(label for label in others if name in owners[label])])))
        for name, own in tensors.items()
    ]


def draw_epilogue_input(draw, labels, extents, dtype, never_both):
    labels = labels[draw(st.sampled_from([0, 0, *range(len(labels) + 1)])) :]
    left_out = draw(st.sampled_from(never_both))
    shape = [extents[label] if label != left_out and draw(st.integers(0, 3)) < 3 else 1 for label in labels]
    return laid_out(draw, ints(*shape, dtype=dtype, seed=3))


def draw_scale(draw, own, kept, extents, dtype, never_both):
    labels = some_of(draw, draw(st.sampled_from([own, kept]))).replace(draw(st.sampled_from(never_both)), "")
    block = {label: draw(st.sampled_from([2, 3, 1, 8])) for label in some_of(draw, labels)}
    scale = scale_of(labels, extents, block, dtype, seed=len(own))
    return Scale(laid_out(draw, scale.values), labels, block=block)


def draw_call(draw, terms, output, extents, groups=None):
    dtype = draw(TYPES)
    stored = [extents, extents]
    if groups and groups.rows is not None:
        stored[groups.label not in terms[0]] = extents | {groups.label: int(groups.rows.max(initial=0)) + 1}
    shapes = [[own[label] for label in term] for term, own in zip(terms, stored, strict=True)]
    a, b = draw(operands_of(shapes, [dtype]))
    is_kept = groups and groups.label in output
    kept, never_both = (groups.by + output, [groups.label, groups.by]) if is_kept else (output, ["?"])
    arguments = {"groups": groups, "alpha": draw(st.sampled_from([1, 1, -2]))}
    if draw(st.booleans()):
        arguments["c"] = draw_epilogue_input(draw, kept, extents, dtype, never_both)
        arguments["beta"] = draw(st.sampled_from([1, 3, 0]))
    for role, own, own_extents in zip(("scale_a", "scale_b"), terms, stored, strict=True):
        match draw(st.sampled_from(["Scale", None, "Scale", "array"])):
            case "Scale":
                arguments[role] = draw_scale(draw, own, kept, own_extents, dtype, never_both)
            case "array":
                arguments[role] = draw_epilogue_input(draw, kept, extents, dtype, never_both)
    on = draw(st.sampled_from([NUMPY, TORCH]))
    check_contract(on, f"{','.join(terms)}->{output}", a, b, dtype, **arguments)


@settings(max_examples=150)
@given(st.data())
def test_groups(data):
    draw = data.draw
    *terms, output = draw_tensors(draw, *draw(st.sampled_from(["tet", "ett", "tte"])))
    extents = {label: draw(EXTENTS) for label in "emnkjlx"}
    sizes = [draw(st.sampled_from([2, 0, 1, 3, 6])) for _ in range(extents["e"])]
    extents["t"] = sum(sizes) + draw(st.sampled_from([0, 1, 4]))
    runs = draw(st.sampled_from([{"sizes": sizes}, {"ends": np.cumsum(sizes, dtype="int32")}]))
    rows = None
    if source_rows := draw(st.sampled_from([0, 9, 0, 1, 30])):
        index_type = draw(st.sampled_from(["int32", "int64"]))
        rows = np.random.default_rng(extents["t"]).integers(source_rows, size=2 * extents["t"], dtype=index_type)[::2]
    draw_call(draw, terms, output, extents, Groups("t", by="e", rows=rows, **runs))


@settings(max_examples=150)
@given(st.data())
def test_scales(data):
    *terms, output = draw_tensors(data.draw, "i", "i", "")
    draw_call(data.draw, terms, output, {label: data.draw(EXTENTS) for label in "imnkjlx"})
