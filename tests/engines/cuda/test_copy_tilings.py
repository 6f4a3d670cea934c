"""How the copies around the tiled kernel share a tensor's modes between the X and the Y of their tiles."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from einfold.core.dtypes import bfloat16, float64
from einfold.core.problem import Mode
from einfold.core.rounding import round_up
from einfold.engines.cuda.decide.tiled.mainloops import Form
from einfold.engines.cuda.decide.tiled.packing import copy_tilings


def modes_of(extents, source_order, padded_count):
    """In the copy's order, with a gap after the padded ones."""
    in_source, stride = {}, 1
    for place in source_order:
        in_source[place], stride = stride, stride * extents[place]
    modes, stride = [], 1
    for place, extent in enumerate(extents):
        modes.append(Mode(str(place), extent, a=in_source[place], d=stride))
        stride = round_up(stride * extent, 16) if place + 1 == padded_count else stride * extent
    return tuple(modes)


def reach(modes):
    """The last element's offsets in the source and in the copy."""
    return tuple(sum((mode.extent - 1) * mode.stride(role) for mode in modes) for role in "ad")


@settings(max_examples=300)
@given(st.lists(st.sampled_from([2, 3, 5, 8, 37, 128, 256]), min_size=1, max_size=6), st.data())
def test_the_tiles_span_the_whole_tensor(extents, data):
    order, count = data.draw(st.permutations(range(len(extents)))), data.draw(st.integers(0, len(extents)))
    modes, dtype = modes_of(extents, order, count), data.draw(st.sampled_from([bfloat16, float64]))
    x, y, _ = copy_tilings(modes, dtype, Form(dtype), modes[:count])
    assert reach([mode for axis in x.axes + y.axes for mode in axis.modes]) == reach(modes)


@pytest.mark.parametrize("line", [(125,), (11,), (310, 17)])
@pytest.mark.parametrize("order", ["transposed", "kept"])
def test_a_padded_line_is_an_axis_by_itself(line, order):
    """Only then is it written in vectors."""
    extents, places = (*line, 13, 664), range(len(line) + 2)
    source_order = places[::-1] if order == "transposed" else (0, *places[:0:-1])
    modes = modes_of(extents, source_order, len(line))
    x, y, along_y = copy_tilings(modes, bfloat16, Form(bfloat16), modes[: len(line)])
    assert (y if along_y else x).axes[0].modes == modes[: len(line)]
