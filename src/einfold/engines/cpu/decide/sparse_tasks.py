"""Cuts a block-sparse problem's sectors into tasks for the threads, and the tasks into chunks for the caches.

Most arrays here have four rows, for L, M, N and K, and a column for each box.
"""

from typing import NamedTuple

import numpy as np

from einfold.core.array_types import Floats, Ints
from einfold.core.rounding import ceil_div, round_up
from einfold.core.sparse.index_arrays import expand

from .design import ACCUMULATORS_BYTES, B_PANEL_BYTES, CHAINS, STEPS_PER_COMPENSATION, padded, tile_depth
from .sparse_route import Route

L, M, N, K = range(4)
_LONGEST_CHUNK, _MOST_COLUMNS = 1024, 4096
_RESULTS_BYTES, _LEAST_COLUMNS = 64 << 10, 24  # of a chunk of D, which waits in the cache to be unpacked
_NEST_BYTES, _NEST_SIDE = 32 << 10, 32  # of a loop nest's panel
# A slice of a product is a few times as deep as its result is wide, and deeper the more slices there are.
_DEPTH_PER_SIDE, _DEPTH_PER_SLICE, _LONGEST_SIDE, _MOST_SLICES = 4, 128, 224, 64
_DIRECT_VECTORS, _DIRECT_RESULTS = 6, 1200  # that a run of D must have, to be written directly
# A task takes at most _SHARE of a thread's part of the work that is left. But none is cut finer than _LAST_SHARE of a
# thread's part of all the work, or than _LEAST_CYCLES.
_SHARE, _LAST_SHARE, _LEAST_CYCLES = 0.8, 0.1, 40_000


class Boxes(NamedTuple):
    """The slices of one sum are neighbours, in order."""

    starts: Ints
    extents: Ints
    chunks: Ints
    slices: Ints  # one row: how many the box's sum is cut into
    slice: Ints  # and which of them it is

    def take(self, which: Ints) -> "Boxes":
        return Boxes(*(each[..., which] for each in self))


def sectors_as_boxes(route: Route) -> Boxes:
    """Those that have a result."""
    starts, ends = np.stack([group.spans for group in route.groups.values()], axis=1)
    kept = np.flatnonzero((ends[:K] > starts[:K]).all(axis=0))
    extents, ones = (ends - starts)[:, kept], np.ones_like(kept)
    chunks = _chunks_of_tiles(route, extents) if route.mainloop == "tiles" else _chunks_of_nest(route, extents)
    return Boxes(starts[:, kept], extents, chunks, ones, ones - 1)


def tasks_of(route: Route, sectors: Boxes, threads: int, may_split: bool) -> Boxes:
    """The largest come first, and the last are small, so that the threads end together."""
    tasks = _cut(route, sectors, ceil_div(sectors.extents, _largest_task(route, sectors)))
    if threads > 1:
        cycles = route.cycles(tasks.extents)
        share = cycles.sum() / threads
        least = max(share * _LAST_SHARE, _LEAST_CYCLES)
        tasks = _cut(route, tasks, _counts(route, tasks, cycles / max(share * _SHARE, least), splits_k=False))
        cycles = route.cycles(tasks.extents)
        order = np.argsort(-cycles, kind="stable")
        tasks, cycles = tasks.take(order), cycles[order]
        left = np.cumsum(cycles[::-1])[::-1] / threads
        tasks = _cut(route, tasks, _counts(route, tasks, cycles / np.maximum(left * _SHARE, least), splits_k=may_split))
    return tasks._replace(chunks=_even(tasks.extents, tasks.chunks, _multiples(route)))


def panels(route: Route, chunks: Ints, columns: Ints) -> dict[str, Ints]:
    """The fields of a Task that lay out its panels. B's has this many columns."""
    (l, m, n, k), size = chunks, route.dtype.size
    lanes, width = route.target.lanes(route.dtype), route.target.tile(route.dtype)[1]
    vector, none = np.full_like(l, lanes * size), np.zeros_like(l)
    line = padded(round_up(m, lanes) * size)
    if route.mainloop == "tiles":
        a_m, b_n, d_l = padded(k * vector), padded(k * width * size), round_up(n, width) * line
        a = {"a_m": a_m, "a_k": vector, "a_l": ceil_div(m, lanes) * a_m, "pitch": a_m}
        b = {"b_n": b_n, "b_k": none + width * size, "b_l": ceil_div(columns, width) * b_n}
        return a | b | {"d_m": vector, "d_n": line, "d_l": d_l, "chunk_bytes": l * d_l}
    results = round_up(l * line, CHAINS * lanes * size)
    if route.mainloop == "rows":
        a = {"a_m": vector, "a_l": line, "a_k": padded(results), "pitch": padded(results)}
    else:
        row = padded(round_up(k, lanes) * size)
        a = {"a_k": vector, "a_m": row, "a_l": none, "pitch": row}
    return a | {"b_n": none, "b_k": none, "b_l": none, "d_m": vector, "d_n": none, "d_l": line, "chunk_bytes": results}


def direct_rows(route: Route, tasks: Boxes) -> Ints:
    """The shortest run of rows that repays being a chunk of its own, so that its tiles can go straight to D."""
    never = np.full_like(tasks.slices, np.iinfo(np.int64).max)
    if route.mainloop != "tiles" or not np.isin(route.tensors["d"].strides["m"][:, 0], (0, 1)).all():
        return never
    is_one_step = (tasks.slices == 1) & (tasks.extents[K] <= tasks.chunks[K]) & (tasks.chunks[L] == 1)
    rows = np.maximum(_DIRECT_VECTORS * route.target.lanes(route.dtype), _DIRECT_RESULTS // tasks.extents[N])
    return np.where(is_one_step, rows, never)


def chunk_count(boxes: Boxes) -> Ints:
    """Of each box's result."""
    count: Ints = ceil_div(boxes.extents[:K], boxes.chunks[:K]).prod(axis=0)
    return count


def _multiples(route: Route) -> Ints:
    """What a cut along each group should be a multiple of, so as to leave no lanes idle."""
    lanes, (height, width) = route.target.lanes(route.dtype), route.target.tile(route.dtype)
    along = {"tiles": [1, height * lanes, width, 1], "rows": [1, lanes, 1, 1], "terms": [1, 1, 1, lanes]}
    return np.array(along[route.mainloop])[:, None]


def _chunks_of_tiles(route: Route, extents: Ints) -> Ints:
    """A chunk of A fills half of the core's cache, or less if D's chunk is as large."""
    size, multiples, chunks = route.dtype.size, _multiples(route), np.ones_like(extents)
    chunks[K] = _even(extents[K], tile_depth(route.dtype, route.target), 1)
    rows = route.target.cache_bytes // 2 // size // (chunks[K] + 2 * _LEAST_COLUMNS)
    chunks[M] = _even(extents[M], np.minimum(rows, _LONGEST_CHUNK), multiples[M])
    columns = np.clip(_RESULTS_BYTES // size // chunks[M], _LEAST_COLUMNS, _LONGEST_CHUNK)
    chunks[N] = _even(extents[N], np.minimum(columns, B_PANEL_BYTES // 2 // size // chunks[K]), multiples[N])
    if (extents[L] > 1).any():
        layer = panels(route, chunks, extents[N])
        layers = route.target.cache_bytes // 4 // (layer["a_l"] + layer["b_l"] + layer["d_l"])
        chunks[L] = _even(extents[L], np.minimum(layers, _LONGEST_CHUNK), 1)
    return chunks


def _chunks_of_nest(route: Route, extents: Ints) -> Ints:
    """A chunk is long along the vectors, unless a tensor lies across them."""
    elements, lanes, chunks = _NEST_BYTES // route.dtype.size, route.target.lanes(route.dtype), np.ones_like(extents)
    if route.mainloop == "terms":
        chunks[K] = _even(extents[K], elements, lanes)
        chunks[M] = _even(extents[M], elements // np.maximum(chunks[K], 2 * lanes), 1)
        return chunks
    chunks[L] = _even(extents[L], _NEST_SIDE, 1)
    chunks[M] = _even(extents[M], elements // (chunks[L] * np.clip(extents[K], 1, CHAINS)), lanes)
    chunks[K] = _even(extents[K], np.maximum(elements // np.maximum(chunks[L] * chunks[M], CHAINS * lanes), CHAINS), 1)
    return chunks


def _largest_task(route: Route, sectors: Boxes) -> Ints:
    """Its columns of B must fit in their panel. If its sum takes several steps, so must all of its accumulators."""
    chunks, counts = sectors.chunks, np.maximum(ceil_div(sectors.extents, sectors.chunks), 1)
    one, keeps_all = panels(route, chunks, chunks[N]), counts[K] > 1
    nbytes = np.where(counts[K] > STEPS_PER_COMPENSATION, ACCUMULATORS_BYTES // 2, ACCUMULATORS_BYTES)
    # All of these count chunks.
    room = np.where(keeps_all, nbytes // one["chunk_bytes"], counts[:K].prod(axis=0))
    square = np.maximum(np.sqrt(room * chunks[M] / chunks[N]).astype(np.int64), room // counts[M])
    in_panel = np.minimum(B_PANEL_BYTES // np.maximum(chunks[L] * one["b_l"], 1), _MOST_COLUMNS // chunks[N])
    counts[N] = _even(counts[N], np.minimum(np.minimum(square, room), in_panel), 1)
    counts[M] = np.minimum(counts[M], room // counts[N])
    counts[L] = np.minimum(counts[L], room // (counts[M] * counts[N]))
    return counts * chunks


def _counts(route: Route, boxes: Boxes, parts: Floats, *, splits_k: bool) -> Ints:
    """How many cuts along each group make about this many parts, with results that are nearly square."""
    extents, most = boxes.extents, np.maximum(ceil_div(boxes.extents, _multiples(route)), 1)
    counts, wanted = np.ones_like(extents), np.ceil(parts).astype(np.int64)
    counts[L] = np.minimum(wanted, ceil_div(extents[L], boxes.chunks[L]))
    wanted = ceil_div(wanted, counts[L])
    slices = _slices(route, boxes, wanted)
    wanted = ceil_div(wanted, slices)
    counts[N] = np.clip(np.rint(np.sqrt(wanted * extents[N] / extents[M])), 1, np.minimum(wanted, most[N]))
    counts[M] = np.minimum(ceil_div(wanted, counts[N]), most[M])
    if splits_k:
        counts[K] = slices
    return counts


def _slices(route: Route, boxes: Boxes, parts: Ints) -> Ints:
    """Small results are mostly packing, and short slices mostly adding up, which one thread does alone."""
    results, depth = boxes.extents[M] * boxes.extents[N], boxes.extents[K]
    most = np.minimum(ceil_div(depth, boxes.chunks[K]), _MOST_SLICES)
    if route.mainloop == "tiles":
        side = np.minimum(np.cbrt(results / parts * depth / _DEPTH_PER_SIDE).astype(np.int64) + 1, _LONGEST_SIDE)
        area, most = side * side, np.minimum(most, np.sqrt(depth / _DEPTH_PER_SLICE).astype(np.int64))
    else:
        area = boxes.chunks[M]
    slices: Ints = np.maximum(np.minimum(parts // np.maximum(results // area, 1), most), 1)
    return slices


def _cut(route: Route, boxes: Boxes, counts: Ints) -> Boxes:
    """Into about this many along each group. Their sums are still whole."""
    if counts.max(initial=0) <= 1:
        return boxes
    extents = np.maximum(boxes.extents, 1)
    lengths = round_up(ceil_div(extents, np.maximum(counts, 1)), _multiples(route))
    counts = ceil_div(extents, lengths)
    owner, rest = expand(counts.prod(axis=0))
    boxes, lengths, counts = boxes.take(owner), lengths[:, owner], counts[:, owner]
    index = np.empty_like(counts)
    for group in K, N, M, L:
        rest, index[group] = np.divmod(rest, counts[group])
    before = index * lengths
    return Boxes(boxes.starts + before, np.minimum(lengths, boxes.extents - before), boxes.chunks, counts[K], index[K])


def _even(extents: Ints, limit: Ints | int, multiple: Ints | int) -> Ints:
    """The shortest length that covers an extent in as few parts as the limit does, once that is a multiple too."""
    multiples = ceil_div(np.maximum(extents, 1), multiple)
    parts = ceil_div(multiples, np.maximum(limit // multiple, 1))
    return ceil_div(multiples, parts) * multiple
