"""What Python hands to the block-sparse kernels, and what they keep for themselves.

Offsets and strides count bytes. A *position* counts the elements along a group, through all its pieces in turn.
"""

import ctypes
from typing import Any

from einfold.core.rounding import round_up
from einfold.engines.cpu.decide.design import ACCUMULATORS_BYTES, B_PANEL_BYTES, CHUNK_BYTES
from einfold.engines.cpu.target import LINE_BYTES

from .records import Block, Nest, Places, words

GROUPS = "lmnk"
LONGEST_SPAN = 8192  # of those that are moved at once
MOST_LINES = 1 << 14  # that are listed to be fetched ahead, and then one more run


class Span(ctypes.Structure):
    """A range of positions along a group, and the piece that it starts in."""

    _fields_ = words("start", "end", "piece")


class Task(ctypes.Structure):
    """A box of one sector. It is worked through in chunks, whose extents are at most `l_chunk` and so on.

    `a_m` is the distance in A's panel between neighbours along M, or between vectors if they run along M, and so on.
    `pitch` is the one of A's that the mainloop takes. A run of at least `direct_rows` rows in D is a chunk of its
    own, whose tiles may go straight to D.

    Tasks that are slices of one sum have their accumulators in the workspace, the first slice's at `partials`. They
    count their arrivals at `counter`, and the last to arrive adds them up.
    """

    _fields_ = words(
        *(f"{group}_{field}" for group in GROUPS for field in ("start", "end", "piece", "chunk")),
        *("a_l", "a_m", "a_k", "b_l", "b_n", "b_k", "d_l", "d_m", "d_n", "pitch", "chunk_bytes", "direct_rows"),
        *("slices", "slice", "slice_bytes", "partials", "counter"),
    )


class Group(ctypes.Structure):
    """Tables of its pieces: the position where each starts, and its extent along each of `modes` modes."""

    _fields_ = words("starts", "extents", "modes")


class Axis(ctypes.Structure):
    """One group of one tensor. `group` is an index into GROUPS, and `in_panel` the offset of a field in a Task.

    `shares` has each piece's share of its block's index. `strides` has a row for each block.
    """

    _fields_ = words("group", "in_panel", "shares", "strides")


class Tensor(ctypes.Structure):
    """`axes` are three: the one that its panel's vectors run along, the one across them, and the outermost.

    `blocks` turns a block's index into one for `offsets` and `factors`, or into -1 if the block is missing.
    `in_job` is the offset of the tensor's address in a Job. `move` is null if the problem lacks the tensor.
    The micro-kernel fetches a tensor's cache lines ahead if `is_fetched`.
    """

    _fields_ = words("move", "in_job", "axes", "blocks", "offsets", "factors", "conjugates", "is_fetched")


class Contraction(ctypes.Structure):
    """A whole problem. Its `nest` has the kernels.

    `tasks` has a row for each field of a Task. `claims` has the first task of each run that a thread takes at once.
    `ones` is two ones of the problem's type, and `zero` a zero. `add` is an epilogue that adds C's panel.
    If `may_copy`, A's panel is the result wherever a sum has one term.
    """

    _fields_ = [
        ("nest", Nest),
        *words("groups", "tasks", "task_count", "claims", "claim_count", "touched_from", "touched_bytes"),
        *words(
            "has_tiles",
            "may_copy",
            "element_bytes",
            "lanes",
            "tile_rows",
            "width",
            "add",
            "ones",
            "zero",
            "recruit",
            "poll",
        ),
        *((role, Tensor) for role in "abcd"),
    ]


class Run(ctypes.Structure):
    """Elements of a block that are evenly spaced. `index` is the first one's, in the panel."""

    _fields_ = words("offset", "index", "count")


class Runs(ctypes.Structure):
    """A block's elements along one axis: the Runs from `first` to `last`, which cover indices `start` to `end`."""

    _fields_ = words("first", "last", "stride", "start", "end")


class Move(ctypes.Structure):
    """A matrix, to move between a block and a panel. There, vectors are `pitch` apart along and `step` apart across.

    Unless `along` has a stride that suits whole vectors, `offsets` has the offset of each of its indices.
    """

    _fields_ = [("along", Runs), ("across", Runs), *words("offsets", "pitch", "step", "factor", "conjugates")]


class Frame(ctypes.Structure):
    """A thread's state, at the start of its scratch memory. `spans` are those of the chunk, by GROUPS.

    The list of the cache lines to fetch ahead ends at `lines_end`.
    """

    _fields_ = [
        *(("task", Task), ("spans", Span * len(GROUPS)), ("move", Move), ("outer", Runs)),
        *(("nest", Nest), ("block", Block), ("in_panel", Places), ("in_d", Places)),
        *words("lines_end"),
    ]


def _region(nbytes: int) -> Any:
    """The extra lines put the regions' starts in different sets of the cache."""
    return ctypes.c_char * (nbytes + 9 * LINE_BYTES)


class Scratch(ctypes.Structure):
    """A thread's memory. A sum that is too short to need `totals` may use them as more accumulators."""

    _fields_ = [
        ("frame", _region(round_up(ctypes.sizeof(Frame), LINE_BYTES))),
        *((f"{name}_runs", _region(LONGEST_SPAN * ctypes.sizeof(Run))) for name in ("along", "across", "outer")),
        *((name, _region(8 * LONGEST_SPAN)) for name in ("offsets", "rows_in_panel", "columns_in_panel")),
        *((name, _region(8 * LONGEST_SPAN)) for name in ("rows_in_d", "columns_in_d")),
        ("lines", _region(8 * (MOST_LINES + LONGEST_SPAN))),
        *(("a", _region(CHUNK_BYTES)), ("b", _region(B_PANEL_BYTES)), ("c", _region(CHUNK_BYTES))),
        *((name, _region(ACCUMULATORS_BYTES // 2)) for name in ("accumulators", "totals")),
    ]
