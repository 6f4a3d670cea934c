"""Layouts as values and as text, and what is refused."""

import pickle
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layout_strategies import layouts, swizzles

import einfold
from einfold.layout import (
    Layout,
    Swizzle,
    SwizzledLayout,
    coalesce,
    complement,
    composition,
    left_inverse,
    logical_divide,
    logical_product,
    parse,
    zipped_divide,
)

ATOM = Layout((8, 64), (64, 1))
DEEP = reduce(lambda inside, _: (inside,), range(1000), 2)


def test_a_layout_is_a_value():
    layout = einfold.layout.Layout([4, [np.int64(2), 3]])
    assert layout == Layout((4, (2, 3)), (1, (4, 8))) == pickle.loads(pickle.dumps(layout))
    assert len({layout, parse("(4,(2,3))"), Layout(24), Layout((24,)), Swizzle(3, 4), Swizzle(3, 4, 3)}) == 4
    assert (layout.rank, layout.depth, Layout(4).rank, Layout(4).depth) == (2, 2, 1, 0)
    assert (layout[1][-1], layout[1:], Layout(4)[0]) == (Layout(3, 8), Layout([(2, 3)], [(4, 8)]), Layout(4))
    assert (layout.coordinate(13), layout.coordinate((1, 3))) == ((1, (1, 1)),) * 2
    assert layout(25) == 25
    with pytest.raises(AttributeError):
        layout.shape = 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(_4,(_2,3)):(_1,(_-4,8))", Layout((4, (2, 3)), (1, (-4, 8)))),
        (" (4, 8) : (8, 1)\r\n", Layout((4, 8), (8, 1))),
        ("(4,):(2,)", Layout((4,), (2,))),
        ("(_4):(_2)", Layout((4,), (2,))),
        ("_12", Layout(12, 1)),
        ("():()", Layout(())),
        ("Sw<3,3,3> o _0 o (_8,_64):(_64,_1)", SwizzledLayout(Swizzle(3, 3, 3), ATOM)),
        ("S<3,4,3> o 16 o (8,64):(64,1)", SwizzledLayout(Swizzle(3, 4, 3), ATOM, 16)),
        ("swizzle<3, 3> ∘ (8,64):(64,1)", SwizzledLayout(Swizzle(3, 3, 3), ATOM)),
        ("Sw<1,0,-2>o8", SwizzledLayout(Swizzle(1, 0, -2), Layout(8))),
        ("Sw<3,4,3> o smem_ptr[16b](unset) o (_8,_64):(_64,_1)", SwizzledLayout(Swizzle(3, 4, 3), ATOM, 0, 16)),
        ("Sw<3,4,3> o smem_ptr[4b] o (_8,_64):(_64,_1)", SwizzledLayout(Swizzle(3, 4, 3), ATOM, 0, 4)),
    ],
)
def test_what_cute_prints_is_read(text, expected):
    assert parse(text) == expected


swizzled_layouts = st.builds(SwizzledLayout, swizzles(), layouts(), st.integers(0, 9), st.sampled_from([None, 4, 8]))


@given(layouts(strides=(-3, 0, 1, 2**62)) | swizzled_layouts)
def test_a_layout_reads_back_from_its_text_and_its_repr(layout):
    assert parse(str(layout)) == eval(repr(layout)) == layout


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", r"expected a whole number or '\(' at character 1, and found the end"),
        ("(4,8:(1,4)", r"expected ',' or '\)' at character 5, and found ':'"),
        ("(4,,8)", "character 4"),
        ("4:1 4", "expected the end at character 5"),
        ("(4,8):(1@0,1@1)", "found '@'"),
        ("4.0", "found '.'"),
        ("\N{FULLWIDTH DIGIT FOUR}", "expected a whole number"),
        ("(4,8):1", r"the stride 1 is not nested like the shape \(4,8\)"),
        ("(4,0)", "an extent below 1"),
        ("Sw<3,4,3>", "expected 'o'"),
        ("Sw<3,4,2> o 8", r"\|S\| must be at least B"),
        ("Sw<3,4,-2> o 8", r"\|S\| must be at least B"),
        ("Sw<3,-4,3> o 8", "cannot be negative"),
        ("Sw<3,999999999999,3> o 8", "63 bits"),
        ("Sw<1,1,1> o 8:-1", "negative offset"),
        ("Sw<3,0,3> o smem_ptr[16b] o 8", "8 bits together, which is no whole number of 16-bit elements"),
        ("Sw<3,4,3> o smem_ptr[0b] o 8", "0-bit elements"),
        ("(" * 17 + "2" + ")" * 17, "at most 16 deep"),
        ("(" * 9000, "at most 16 deep"),
        ("9" * 9000, "at most 19 digits"),
        ("(" + "999999999999999999," * 500 + ")", r"size must be below 2\^63"),
        (f"2:{2**63}", r"strides must be below 2\^63"),
        ("1" * 10**6, "at most 10,000 characters"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_bad_text_is_named_in_one_short_line(text, complaint):
    with pytest.raises(ValueError, match=complaint) as raised:
        parse(text)
    assert len(str(raised.value)) < 200


TOKENS = [*"(((),,::<>_-o 0123489", "Sw<", "Sw<3,4,3> o ", "smem_ptr[16b]", "(unset)", "9" * 19, "\n"]


@st.composite
def damaged_layouts(draw):
    text = str(draw(layouts() | swizzled_layouts))
    at = draw(st.integers(0, len(text)))
    return text[:at] + draw(st.sampled_from(["", *TOKENS])) + text[at + draw(st.integers(0, 2)) :]


@settings(max_examples=600)
@given(st.text(st.characters(), max_size=20) | st.lists(st.sampled_from(TOKENS)).map("".join) | damaged_layouts())
def test_any_text_is_a_layout_or_a_value_error(text):
    try:
        layout = parse(text)
    except ValueError as error:
        assert str(error).startswith("bad layout") and str(error).isprintable()
    else:
        assert parse(str(layout)) == layout
        assert isinstance(layout(layout.size - 1), int)


@pytest.mark.parametrize(
    ("call", "error", "complaint"),
    [
        (lambda: Layout(DEEP), ValueError, "16 deep"),
        (lambda: ATOM(DEEP), ValueError, "16 deep"),
        (lambda: zipped_divide(ATOM, DEEP), ValueError, "16 deep"),
        (lambda: Layout(10**9000), ValueError, r"below 2\^63"),
        (lambda: Layout((4, 2.0)), TypeError, "float"),
        (lambda: Layout("4:1"), TypeError, "str"),
        (lambda: parse(b"4:1"), TypeError, "bytes"),
        (lambda: ATOM(-1), ValueError, "negative"),
        (lambda: ATOM(1, 2, 3), ValueError, r"\(1,2,3\) does not fit the shape \(8,64\)"),
        (lambda: ATOM((1, 2), 3), ValueError, "does not fit"),
        (lambda: ATOM[2], IndexError, "no mode 2"),
        (lambda: Swizzle(3, 4, 2), ValueError, r"\|S\| must be at least B"),
        (lambda: Swizzle(3, 4)(-1), ValueError, "negative"),
        (lambda: SwizzledLayout(ATOM, Swizzle(3, 4)), TypeError, "takes a Swizzle"),
        (lambda: coalesce(ATOM, (1, 1, 1)), ValueError, "rank of 2"),
        (lambda: composition(ATOM, "4:1"), TypeError, "not a str"),
        (lambda: composition(parse("(4,6,8):(2,3,5)"), Layout(6, 3)), ValueError, "6:3 does not fall evenly"),
        (lambda: composition(parse("(4,6):(6,1)"), parse("(3,2):(1,2)")), ValueError, "carry out of an extent of 4"),
        (lambda: composition(ATOM, Layout(2, -1)), ValueError, "negative stride"),
        (lambda: complement(parse("(4,2):(1,2)")), ValueError, "no complement"),
        (lambda: complement(Layout(4, -1)), ValueError, "negative stride"),
        (lambda: complement(ATOM, 0), ValueError, "at least 1"),
        (lambda: complement(parse("Sw<3,3,3> o 64")), TypeError, "not a SwizzledLayout"),
        (lambda: logical_divide(Layout(24), parse("(2,2):(1,3)")), ValueError, "leave gaps"),
        (lambda: logical_product(parse("(4,2):(1,2)"), 3), ValueError, "no complement"),
        (lambda: left_inverse(parse("(4,2):(1,0)")), ValueError, "cannot be inverted"),
    ],
)
def test_bad_calls_name_their_cause(call, error, complaint):
    with pytest.raises(error, match=complaint):
        call()
