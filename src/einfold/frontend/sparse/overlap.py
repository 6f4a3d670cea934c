"""Whether blocks share memory. Only addresses are compared, never data."""

import numpy as np

from einfold.core.array_types import Ints
from einfold.core.sparse.index_arrays import expand

from .caches import BY_PLACEMENT, bytes_of
from .storage import Form, Storage, Vector


def _weigh(_: object, *arguments: object) -> int:
    return bytes_of(*(each.layout.structure for each in arguments if isinstance(each, Form)))


def may_meet(first: Storage, second: Storage) -> bool:
    """Blocks whose elements only interleave count as meeting."""
    distance = second.address - first.address
    low, high = _hull(first.form, first.offsets)
    other_low, other_high = _hull(second.form, second.offsets)
    if high <= other_low + distance or other_high + distance <= low:
        return False
    return _spans_meet(first.form, first.offsets, second.form, second.offsets, distance)


def meets_range(storage: Storage, start: int, end: int) -> bool:
    start, end = start - storage.address, end - storage.address
    low, high = _hull(storage.form, storage.offsets)
    return start < min(end, high) and low < end and _range_is_met(storage.form, storage.offsets, start, end)


@BY_PLACEMENT.keeps(_weigh)
def overlapping_block(form: Form, offsets: Vector) -> int:
    """The place of a block that has an element in common with itself or with another, or -1. The answer is exact."""
    layout, size = form.layout, form.dtype.size
    blocks = np.flatnonzero(layout.structure.sizes)
    starts, ends = _spans(form, offsets)
    order = np.argsort(np.abs(layout.strides[blocks]), axis=1)
    strides = np.take_along_axis(np.abs(layout.strides[blocks]), order, axis=1) * size
    extents = np.take_along_axis(layout.structure.extents[blocks], order, axis=1)
    reaches = (extents - 1) * strides
    is_nested = ((strides > reaches.cumsum(axis=1) - reaches) | (extents == 1)).all(axis=1)
    if is_nested.all() and _first_overlap(starts, ends) is None:
        return -1

    # As with views of one dense array, the spans interleave. So each block is cut into its contiguous runs.
    owners, lengths = np.arange(len(blocks)), np.full(len(blocks), size)
    for stride, extent in zip(strides.T, extents.T, strict=True):
        if (repeats := (stride == 0) & (extent > 1)).any():
            return int(blocks[repeats.argmax()])
        carries_on = stride == lengths
        lengths = np.where(carries_on, lengths * extent, lengths)
        run, at = expand(np.where(carries_on, 1, extent)[owners])
        owners = owners[run]
        starts = starts[run] + at * stride[owners]
    found = _first_overlap(starts, starts + lengths[owners])
    return -1 if found is None else int(blocks[owners[found]])


def _first_overlap(starts: Ints, ends: Ints) -> int | None:
    order = np.argsort(starts, kind="stable")
    overlaps = starts[order[1:]] < ends[order[:-1]]
    return int(order[overlaps.argmax() + 1]) if overlaps.any() else None


def _spans(form: Form, offsets: Vector) -> tuple[Ints, Ints]:
    """Where each block that has elements starts and ends."""
    structure, size = form.layout.structure, form.dtype.size
    reaches = (structure.extents - 1) * form.layout.strides * size
    starts = offsets.values + np.minimum(reaches, 0).sum(axis=1)
    ends = offsets.values + np.maximum(reaches, 0).sum(axis=1) + size
    return starts[structure.sizes > 0], ends[structure.sizes > 0]


@BY_PLACEMENT.keeps(_weigh)
def _hull(form: Form, offsets: Vector) -> tuple[int, int]:
    starts, ends = _spans(form, offsets)
    return (int(starts.min()), int(ends.max())) if len(starts) else (0, 0)


@BY_PLACEMENT.keeps(_weigh)
def _spans_meet(form: Form, offsets: Vector, other_form: Form, other_offsets: Vector, distance: int) -> bool:
    (starts, ends), (other_starts, other_ends) = _spans(form, offsets), _spans(other_form, other_offsets)
    begun = np.searchsorted(np.sort(starts), other_ends + distance)
    return bool((begun > np.searchsorted(np.sort(ends), other_starts + distance, "right")).any())


@BY_PLACEMENT.keeps(_weigh)
def _range_is_met(form: Form, offsets: Vector, start: int, end: int) -> bool:
    starts, ends = _spans(form, offsets)
    return bool(((starts < end) & (start < ends)).any())
