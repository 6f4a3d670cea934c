"""The laws of the algebra on random layouts, against tables of offsets."""

from contextlib import suppress
from itertools import pairwise, product
from math import prod

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from layout_strategies import flat, layouts, spaced_layouts, swizzles, table

from einfold.layout import (
    Layout,
    SwizzledLayout,
    blocked_product,
    coalesce,
    complement,
    composition,
    flat_divide,
    left_inverse,
    logical_divide,
    logical_product,
    raked_product,
    right_inverse,
    tiled_divide,
    zipped_divide,
)

signed_layouts = layouts(strides=(-8, -4, -2, -1, 0, 1, 2, 3, 4, 8))
permutations = spaced_layouts(gaps=(1,))
binary_layouts = layouts(extents=(1, 2, 4, 8), most_modes=3)
binary_tiles = spaced_layouts(gaps=(1, 1, 2), extents=(1, 2, 4), most_modes=2)


def unless_refused(operation, *arguments):
    try:
        return operation(*arguments)
    except ValueError:
        assume(False)


def is_one_to_one(offsets):
    return len(set(offsets)) == len(offsets)


@given(signed_layouts, st.data())
def test_an_index_and_its_coordinates_give_one_offset(layout, data):
    offsets, index = table(layout), data.draw(st.integers(0, layout.size - 1))
    assert layout.offsets() == offsets
    assert (layout.size, layout.cosize) == (len(offsets), max(offsets) - min(offsets) + 1)
    by_mode = [index // layout[:mode].size % layout[mode].size for mode in range(layout.rank)]
    assert layout(index) == layout(layout.coordinate(index)) == layout(*by_mode) == offsets[index]
    assert sum(mode(place) for mode, place in zip(layout, by_mode, strict=True)) == offsets[index]


@given(layouts())
def test_the_default_stride_counts_up(layout):
    assert table(Layout(layout.shape)) == list(range(layout.size))


@given(signed_layouts)
def test_coalescing_keeps_the_function_and_leaves_nothing_to_merge(layout):
    merged = coalesce(layout)
    assert table(merged) == table(layout)
    assert merged.depth <= 1
    assert merged == Layout(1, 0) or 1 not in flat(merged.shape)
    assert all(extent * stride != following for (extent, stride), (_, following) in pairwise(merged.leaves))
    assert list(coalesce(layout, (1,) * layout.rank)) == list(map(coalesce, layout))


@settings(max_examples=400)
@given(signed_layouts, layouts(most_modes=3))
def test_a_composition_is_right_or_refused(outer, inner):
    composed = unless_refused(composition, outer, inner)
    assert table(composed) == [outer(index) for index in table(inner)]
    assert composed(inner.coordinate(inner.size - 1)) == outer(table(inner)[-1])


def test_every_small_composition_is_right_or_refused_with_reason():
    """Under an outer layout whose strides hide no carry, a refusal means that no layout gives those offsets."""

    def is_a_layout(offsets):
        runs = (run for run in range(2, len(offsets) + 1) if len(offsets) % run == 0)
        return len(offsets) == 1 or any(
            offsets == [start + place * offsets[1] for start in offsets[::run] for place in range(run)]
            and is_a_layout(offsets[::run])
            for run in runs
        )

    refusals = 0
    for first, second, extent, stride, other in product((2, 3, 4), (2, 3), (2, 3, 4, 6), range(1, 8), (0, 1, 2, 4)):
        outer, inner = Layout((first, second, 9), (10**6, 1, 1000)), Layout((extent, 2), (stride, other))
        wanted = [outer(index) for index in table(inner)]
        if is_a_layout(wanted[:extent]) and wanted[extent:] == [each + wanted[extent] for each in wanted[:extent]]:
            assert table(composition(outer, inner)) == wanted
        else:
            refusals += 1
            with pytest.raises(ValueError, match="cannot be composed"):
                composition(outer, inner)
    assert 100 < refusals < 600


@given(layouts(), st.lists(st.none() | st.integers(1, 4) | binary_tiles, max_size=2))
def test_a_tiler_composes_mode_by_mode(outer, tiler):
    composed = unless_refused(composition, outer, tiler)
    for mode, before, tile in zip(composed, outer, tiler + [None] * outer.rank, strict=False):
        indices = table(tile) if isinstance(tile, Layout) else range(tile or before.size)
        assert table(mode) == [before(index) for index in indices]
    assert composed.rank == outer.rank


@given(spaced_layouts(), st.integers(1, 300))
def test_a_complement_fills_the_gaps_and_covers_the_bound(layout, bound):
    rest = table(complement(layout, bound))
    covered = sorted(offset + start for start in rest for offset in table(layout))
    assert rest == sorted(rest)
    assert covered == list(range(len(covered)))
    period = max([extent * stride for extent, stride in layout.leaves if extent > 1], default=1)
    assert bound <= len(covered) < bound + period


@given(layouts(most_modes=3), st.integers(1, 300))
def test_no_complement_meets_its_layout(layout, bound):
    rest = table(unless_refused(complement, layout, bound))
    assert rest == sorted(rest)
    assert is_one_to_one([offset + start for start in rest for offset in set(table(layout))])


@given(signed_layouts | spaced_layouts())
def test_a_right_inverse(layout):
    inverse, offsets = right_inverse(layout), table(layout)
    assert [offsets[index] for index in table(inverse)] == list(range(inverse.size))


@given(permutations)
def test_both_inverses_undo_a_whole_permutation(layout):
    assert right_inverse(layout) == left_inverse(layout)
    assert table(composition(layout, right_inverse(layout))) == list(range(layout.size))


@given(spaced_layouts(), signed_layouts)
def test_a_left_inverse_is_right_and_exists_for_a_spaced_layout(spaced, other):
    inverses = {spaced: left_inverse(spaced)}
    with suppress(ValueError):
        inverses[other] = left_inverse(other)
    for layout, inverse in inverses.items():
        assert [inverse(offset) for offset in table(layout)] == list(range(layout.size))


@given(layouts(), layouts(strides=(1, 2, 3, 4, 6), most_modes=2))
def test_a_divide_reaches_every_element_once_and_starts_with_the_tile(layout, tile):
    divided = unless_refused(logical_divide, layout, tile)
    assert table(divided[0]) == [layout(index) for index in table(tile)]
    assert divided.size >= layout.size
    assert sorted(table(divided)) == sorted(map(layout, range(divided.size)))


@settings(max_examples=50)
@given(binary_layouts, binary_layouts, binary_tiles, binary_tiles, st.data())
def test_the_divides_regroup_one_another(rows, columns, row_tile, column_tile, data):
    layout, tiler = Layout.of([rows, columns, Layout(3, 1000)]), (row_tile, column_tile)
    divided, zipped = logical_divide(layout, tiler), zipped_divide(layout, tiler)
    m, n, rest_m, rest_n, l = (data.draw(st.integers(0, mode.size - 1)) for mode in flat_divide(layout, tiler))
    expected = logical_divide(rows, row_tile)(m, rest_m) + logical_divide(columns, column_tile)(n, rest_n) + 1000 * l
    assert divided((m, rest_m), (n, rest_n), l) == expected
    assert zipped((m, n), (rest_m, rest_n, l)) == expected
    assert tiled_divide(layout, tiler)((m, n), rest_m, rest_n, l) == expected
    assert flat_divide(layout, tiler)(m, n, rest_m, rest_n, l) == expected
    assert table(zipped[0]) == table(composition(layout[:2], tiler))


@given(spaced_layouts(), layouts(most_modes=2))
def test_a_product_puts_copies_in_the_free_places_that_the_pattern_names(tile, pattern):
    repeated, offsets = unless_refused(logical_product, tile, pattern), table(tile)
    taken, places, start = set(), [], 0
    while len(places) < pattern.cosize:
        if start not in taken:
            places.append(start)
            taken.update(start + offset for offset in offsets)
        start += 1
    assert repeated[0] == tile
    assert table(repeated[1]) == [places[index] for index in table(pattern)]


@given(layouts(most_modes=2), spaced_layouts())
def test_copies_of_a_padded_tile_never_meet(tile, pattern):
    starts = table(unless_refused(logical_product, tile, pattern)[1])
    assert is_one_to_one([start + offset for start in starts for offset in set(table(tile))])


@given(permutations, permutations, st.data())
def test_blocked_and_raked_products_interleave_the_modes(tile, pattern, data):
    rank = max(tile.rank, pattern.rank)
    sizes, counts = ([mode.size for mode in each] + [1] * (rank - each.rank) for each in (tile, pattern))
    inside, which = ([data.draw(st.integers(0, size - 1)) for size in each] for each in (sizes, counts))
    expected = tile(*inside[: tile.rank]) + tile.size * pattern(*which[: pattern.rank])
    assert blocked_product(tile, pattern)(*(inside[i] + sizes[i] * which[i] for i in range(rank))) == expected
    assert raked_product(tile, pattern)(*(which[i] + counts[i] * inside[i] for i in range(rank))) == expected
    assert blocked_product(tile, pattern).size == prod(sizes) * prod(counts)


@given(swizzles(), st.integers(0, 2**14))
def test_a_swizzle_xors_one_field_into_another_and_undoes_itself(swizzle, offset):
    bits = [offset >> place & 1 for place in range(15)]
    for low in range(swizzle.base, swizzle.base + swizzle.bits):
        source, target = (low + swizzle.shift, low) if swizzle.shift > 0 else (low, low - swizzle.shift)
        bits[target] ^= bits[source]
    assert swizzle(offset) == sum(bit << place for place, bit in enumerate(bits))
    assert swizzle(swizzle(offset)) == offset


@given(swizzles(), binary_layouts, binary_tiles, st.integers(0, 99), st.sampled_from([1, 2, 4, 8, 16]))
def test_a_swizzle_stays_outside_the_algebra(swizzle, layout, tile, offset, size):
    assert composition(swizzle, layout).offsets() == [swizzle(each) for each in table(layout)]
    size = min(size, 2**swizzle.base)
    swizzled = SwizzledLayout(swizzle, layout, offset, element_bits=8 * size)
    expected = [swizzle((offset + each) * size) // size for each in table(layout)]
    assert swizzled.offsets() == coalesce(swizzled).offsets() == expected
    assert composition(swizzled, tile).offsets() == [swizzled(index) for index in table(tile)]
    assert zipped_divide(swizzled, tile)[0] == composition(swizzled, tile)
