"""Random layouts, and their offsets by brute force."""

import numpy as np
from hypothesis import strategies as st

from einfold.layout import Layout, Swizzle


def flat(value):
    return [value] if isinstance(value, int) else [leaf for each in value for leaf in flat(each)]


def table(layout):
    """Every offset in order of index, worked out by NumPy from the shape and the stride."""
    places = np.indices(flat(layout.shape)[::-1])[::-1]
    return np.tensordot(flat(layout.stride), places, 1).ravel().tolist()


@st.composite
def nestings(draw, modes):
    """The same extents and strides, with neighbours gathered into modes at random."""
    modes = list(modes)
    for _ in range(draw(st.integers(0, 2))):
        start = draw(st.integers(0, len(modes) - 1))
        end = draw(st.integers(start + 1, len(modes)))
        modes[start:end] = [tuple(zip(*modes[start:end], strict=True))]
    return Layout(*modes[0]) if len(modes) == 1 else Layout(*zip(*modes, strict=True))


def layouts(strides=(0, 1, 1, 2, 2, 3, 4, 6, 8, 12, 16, 24), extents=(1, 2, 2, 3, 4, 4, 6), most_modes=4):
    modes = st.tuples(st.sampled_from(extents), st.sampled_from(strides))
    return st.lists(modes, min_size=1, max_size=most_modes).flatmap(nestings)


@st.composite
def spaced_layouts(draw, gaps=(1, 1, 2, 3), extents=(1, 2, 3, 4), most_modes=3):
    """One to one, and with gaps that copies of the layout fill. With no gaps it is a permutation."""
    modes, stride = [], 1
    for extent in draw(st.lists(st.sampled_from(extents), min_size=1, max_size=most_modes)):
        stride *= draw(st.sampled_from(gaps))
        modes.append((extent, stride))
        stride *= extent
    return draw(nestings(draw(st.permutations(modes))))


@st.composite
def swizzles(draw):
    bits = draw(st.integers(0, 3))
    return Swizzle(bits, draw(st.integers(0, 4)), draw(st.sampled_from([1, -1])) * draw(st.integers(bits, 5)))
