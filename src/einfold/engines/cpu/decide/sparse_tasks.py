"""Cuts a block-sparse problem's sectors into tasks for the threads, and the tasks into chunks for the caches.

Most arrays here have four rows, for L, M, N and K, and a column for each box.
"""

from typing import NamedTuple

import numpy as np

from einfold.core.sparse.index_arrays import Ints, expand

from .design import CHAINS, STEPS_PER_COMPENSATION, padded, tile_depth
from .sparse_route import Floats, Route

L, M, N, K = range(4)
# Of a thread's scratch memory. A long sum leaves half of the accumulators' to its totals.
CHUNK_BYTES, COLUMNS_BYTES, ACCUMULATORS_BYTES = 1 << 20, 2 << 20, 8 << 20
_LONGEST_CHUNK, _MOST_COLUMNS = 1024, 4096
_RESULTS_BYTES, _LEAST_COLUMNS = 64 << 10, 24  # of a chunk of D, which waits in the cache to be unpacked
_NEST_BYTES, _NEST_SIDE = 32 << 10, 64  # of a loop nest's panel
_LEAST_AREA = 128 * 128  # of a task's result. A smaller one would be mostly packing, so K is split instead.
_MOST_SLICES = 64
# A task takes at most this share of a thread's part of the work that is left. The last ones take the second share of
# a thread's part of all the work, if that is enough cycles.
_SHARE, _LAST_SHARE, _LEAST_CYCLES = 1 / 2, 1 / 10, 40_000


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


def tasks_of(route: Route, sectors: Boxes, threads: int) -> Boxes:
    """The largest come first, and the last are small, so that the threads end together."""
    tasks = _cut(route, sectors, _ceil_div(sectors.extents, _largest_task(route, sectors)))
    if threads > 1:
        cycles = route.cycles(tasks.extents)
        share = cycles.sum() / threads
        least = max(share * _LAST_SHARE, _LEAST_CYCLES)
        tasks = _cut(route, tasks, _counts(route, tasks, cycles / max(share * _SHARE, least), splits_k=False))
        cycles = route.cycles(tasks.extents)
        order = np.argsort(-cycles, kind="stable")
        tasks, cycles = tasks.take(order), cycles[order]
        left = np.cumsum(cycles[::-1])[::-1] / threads
        tasks = _cut(route, tasks, _counts(route, tasks, cycles / np.maximum(left * _SHARE, least), splits_k=True))
    return tasks._replace(chunks=_even(tasks.extents, tasks.chunks, _multiples(route)))


def panels(route: Route, chunks: Ints, columns: Ints) -> dict[str, Ints]:
    """The fields of a Task that lay out its panels. B's has this many columns."""
    (l, m, n, k), size = chunks, route.dtype.size
    lanes, width = route.target.lanes(route.dtype), route.target.tile(route.dtype)[1]
    vector, none = np.full_like(l, lanes * size), np.zeros_like(l)
    line = padded(_round_up(m, lanes) * size)
    if route.mainloop == "tiles":
        a_m, b_n, d_l = padded(k * vector), padded(k * width * size), _round_up(n, width) * line
        a = {"a_m": a_m, "a_k": vector, "a_l": _ceil_div(m, lanes) * a_m, "pitch": a_m}
        b = {"b_n": b_n, "b_k": none + width * size, "b_l": _ceil_div(columns, width) * b_n}
        return a | b | {"d_m": vector, "d_n": line, "d_l": d_l, "chunk_bytes": l * d_l}
    results = _round_up(l * line, CHAINS * lanes * size)
    if route.mainloop == "rows":
        a = {"a_m": vector, "a_l": line, "a_k": padded(results), "pitch": padded(results)}
    else:
        row = padded(_round_up(k, lanes) * size)
        a = {"a_k": vector, "a_m": row, "a_l": none, "pitch": row}
    return a | {"b_n": none, "b_k": none, "b_l": none, "d_m": vector, "d_n": none, "d_l": line, "chunk_bytes": results}


def chunk_count(boxes: Boxes) -> Ints:
    """Of each box's result."""
    count: Ints = _ceil_div(boxes.extents[:K], boxes.chunks[:K]).prod(axis=0)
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
    chunks[N] = _even(
        extents[N], np.clip(_RESULTS_BYTES // size // chunks[M], _LEAST_COLUMNS, _LONGEST_CHUNK), multiples[N]
    )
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
    extents, chunks = sectors.extents, sectors.chunks
    one, counts = panels(route, chunks, chunks[N]), np.maximum(_ceil_div(extents, chunks), 1)
    room = (
        np.where(counts[K] > STEPS_PER_COMPENSATION, ACCUMULATORS_BYTES // 2, ACCUMULATORS_BYTES) // one["chunk_bytes"]
    )
    room = np.where(counts[K] > 1, room, counts[:K].prod(axis=0))
    square = np.maximum(np.sqrt(room * chunks[M] / chunks[N]).astype(np.int64), room // counts[M])
    in_panel = np.minimum(COLUMNS_BYTES // np.maximum(chunks[L] * one["b_l"], 1), _MOST_COLUMNS // chunks[N])
    counts[N] = _even(counts[N], np.minimum(np.where(counts[K] > 1, np.minimum(square, room), room), in_panel), 1)
    counts[M] = np.minimum(counts[M], room // counts[N])
    counts[L] = np.minimum(counts[L], room // (counts[M] * counts[N]))
    return counts * chunks


def _counts(route: Route, boxes: Boxes, parts: Floats, *, splits_k: bool) -> Ints:
    """How many cuts along each group make about this many parts, with results that are nearly square."""
    extents, most = boxes.extents, np.maximum(_ceil_div(boxes.extents, _multiples(route)), 1)
    counts, wanted = np.ones_like(extents), np.ceil(parts).astype(np.int64)
    counts[L] = np.minimum(wanted, _ceil_div(extents[L], boxes.chunks[L]))
    wanted = _ceil_div(wanted, counts[L])
    steps = np.clip(_ceil_div(extents[K], boxes.chunks[K]), 1, _MOST_SLICES)
    area = _LEAST_AREA if route.mainloop == "tiles" else boxes.chunks[M] if route.mainloop == "rows" else 1
    slices = np.minimum(_ceil_div(wanted, np.maximum(extents[M] * extents[N] // area, 1)), steps)
    wanted = _ceil_div(wanted, slices)
    counts[N] = np.clip(np.rint(np.sqrt(wanted * extents[N] / extents[M])), 1, np.minimum(wanted, most[N]))
    counts[M] = np.minimum(_ceil_div(wanted, counts[N]), most[M])
    if splits_k:
        counts[K] = slices
    return counts


def _cut(route: Route, boxes: Boxes, counts: Ints) -> Boxes:
    """Into about this many along each group. Their sums are still whole."""
    if counts.max(initial=0) <= 1:
        return boxes
    extents = np.maximum(boxes.extents, 1)
    lengths = _round_up(_ceil_div(extents, np.maximum(counts, 1)), _multiples(route))
    counts = _ceil_div(extents, lengths)
    owner, rest = expand(counts.prod(axis=0))
    boxes, lengths, counts = boxes.take(owner), lengths[:, owner], counts[:, owner]
    index = np.empty_like(counts)
    for group in K, N, M, L:
        rest, index[group] = np.divmod(rest, counts[group])
    before = index * lengths
    return Boxes(boxes.starts + before, np.minimum(lengths, boxes.extents - before), boxes.chunks, counts[K], index[K])


def _even(extents: Ints, limit: Ints | int, multiple: Ints | int) -> Ints:
    """The shortest length that covers an extent in as few parts as the limit does, once that is a multiple too."""
    extents, limit = np.maximum(extents, 1), np.maximum(limit // multiple, 1) * multiple
    return _round_up(_ceil_div(extents, _ceil_div(extents, limit)), multiple)


def _ceil_div(a: Ints, b: Ints | int) -> Ints:
    return (a + (b - 1)) // b


def _round_up(a: Ints, multiple: Ints | int) -> Ints:
    return _ceil_div(a, multiple) * multiple
