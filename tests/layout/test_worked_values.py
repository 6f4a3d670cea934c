"""Results that CuTe's documents and pycute give."""

import pytest

from einfold.layout import (
    Layout,
    Swizzle,
    blocked_product,
    coalesce,
    complement,
    composition,
    flat_divide,
    flat_product,
    logical_divide,
    logical_product,
    parse,
    raked_product,
    right_inverse,
    tiled_divide,
    tiled_product,
    zipped_divide,
    zipped_product,
)

TILER = parse("3:3"), parse("(2,4):(1,8)")


@pytest.mark.parametrize(
    ("operation", "layout", "arguments", "result"),
    [
        (coalesce, "(2,(1,6)):(1,(6,2))", [], "12:1"),
        (coalesce, "(2,(1,6)):(1,(6,2))", [(1, 1)], "(2,6):(1,2)"),
        (coalesce, "(2,1,3):(2,4,4)", [], "6:2"),
        (coalesce, "(2,4,6):(24,6,1)", [], "(2,4,6):(24,6,1)"),
        (coalesce, "((2,2),(2,2)):((1,4),(8,32))", [], "(2,4,2):(1,4,32)"),
        (coalesce, "(1,1):(3,5)", [], "1:0"),
        (composition, "(6,2):(8,2)", [parse("(4,3):(3,1)")], "((2,2),3):((24,2),8)"),
        (composition, "20:2", [parse("(5,4):(4,1)")], "(5,4):(8,2)"),
        (composition, "(10,2):(16,4)", [parse("(5,4):(1,5)")], "(5,(2,2)):(16,(80,4))"),
        (composition, "(12,(4,8)):(59,(13,1))", [(Layout(3, 4), Layout(8, 2))], "(3,(2,4)):(236,(26,1))"),
        (composition, "(6,2):(8,2)", [Layout(5, 0)], "5:0"),
        (complement, "4:1", [24], "6:4"),
        (complement, "6:4", [24], "4:1"),
        (complement, "(4,6):(1,4)", [24], "1:0"),
        (complement, "4:2", [24], "(2,3):(1,8)"),
        (complement, "(2,4):(1,6)", [24], "3:2"),
        (complement, "(2,2):(1,6)", [24], "(3,2):(2,12)"),
        (logical_divide, "(4,2,3):(2,1,8)", [Layout(4, 2)], "((2,2),(2,3)):((4,1),(2,8))"),
        (logical_divide, "(9,(4,8)):(59,(13,1))", [TILER], "((3,3),((2,4),(2,2))):((177,59),((13,2),(26,1)))"),
        (zipped_divide, "(9,(4,8)):(59,(13,1))", [TILER], "((3,(2,4)),(3,(2,2))):((177,(13,2)),(59,(26,1)))"),
        (logical_product, "(2,2):(4,1)", [Layout(6, 1)], "((2,2),(2,3)):((4,1),(2,8))"),
        (logical_product, "(2,2):(4,1)", [parse("(4,2):(2,1)")], "((2,2),(4,2)):((4,1),(8,2))"),
        (right_inverse, "(2,4,6):(4,1,8)", [], "(4,2,6):(2,1,8)"),
        (right_inverse, "(8,4):(4,1)", [], "(4,8):(8,1)"),
        (right_inverse, "(4,2):(1,16)", [], "4:1"),
        (right_inverse, "4:2", [], "1:0"),
        # These follow from the rows above and the definitions.
        (tiled_divide, "(9,(4,8)):(59,(13,1))", [TILER], "((3,(2,4)),3,(2,2)):((177,(13,2)),59,(26,1))"),
        (flat_divide, "(9,(4,8)):(59,(13,1))", [TILER], "(3,(2,4),3,(2,2)):(177,(13,2),59,(26,1))"),
        (zipped_divide, "(8,6,5):(1,8,48)", [(None, 3)], "((1,3),(8,2,5)):((0,8),(1,24,48))"),
        (logical_divide, "10:3", [4], "(4,3):(3,12)"),
        (logical_product, "(2,2):(4,1)", [6], "((2,2),(2,3)):((4,1),(2,8))"),
        (logical_product, "(2,5):(1,1)", [(3, 4)], "((2,3),(5,4)):((1,2),(1,5))"),
        (zipped_product, "(2,5,7):(1,1,9)", [(3, 4)], "((2,5),(3,4,7)):((1,1),(2,5,9))"),
        (tiled_product, "(2,5):(1,1)", [(3, 4)], "((2,5),3,4):((1,1),2,5)"),
        (flat_product, "(2,5):(1,1)", [(3, 4)], "(2,5,3,4):(1,1,2,5)"),
        (blocked_product, "(2,5):(5,1)", [parse("(3,4):(1,3)")], "((2,3),(5,4)):((5,10),(1,30))"),
        (raked_product, "(2,5):(5,1)", [parse("(3,4):(1,3)")], "((3,2),(4,5)):((10,5),(30,1))"),
        (blocked_product, "(2,2):(4,1)", [6], "((2,(2,3)),(2,1)):((4,(2,8)),(1,0))"),
    ],
)
def test_the_algebra(operation, layout, arguments, result):
    assert str(operation(parse(layout), *arguments)) == result


@pytest.mark.parametrize(
    ("swizzle", "offsets", "results"),
    [
        (Swizzle(3, 4, 3), [0, 128, 144, 256, 896, 1023, 1024], [0, 144, 128, 288, 1008, 911, 1024]),
        (Swizzle(2, 4, 3), [64, 128, 384, 512], [64, 144, 432, 512]),
        (Swizzle(1, 4, 3), [128, 256], [144, 256]),
        (Swizzle(3, 4), [128, 896], [144, 1008]),
        (Swizzle(2, 1, -3), [0b10, 0b110, 0b110001], [0b10010, 0b110110, 0b110001]),
    ],
    ids=str,
)
def test_swizzles(swizzle, offsets, results):
    assert [swizzle(offset) for offset in offsets] == results
