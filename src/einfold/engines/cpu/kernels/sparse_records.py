"""What Python hands to the block-sparse kernels, and what they keep for themselves.

Offsets and strides count bytes. A *position* counts the elements along a group, through all its pieces in turn.
"""

import ctypes

from .records import Block, Nest, Places, words

GROUPS, TENSORS = "lmnk", "abcd"
PANELS = "a", "b", "accumulators", "totals", "c", "tables"  # the parts of a thread's scratch memory
LONGEST_SPAN = 8192  # of those that are moved at once


class Span(ctypes.Structure):
    """A range of positions along a group, and the piece that it starts in."""

    _fields_ = words("start", "end", "piece")


class Task(ctypes.Structure):
    """A box of one sector. It is worked through in chunks, whose extents are at most `l_chunk` and so on.

    `a_m` is the distance in A's panel between neighbours along M, or between vectors if they run along M, and so on.
    `pitch` is the one of A's that the mainloop takes.

    Tasks that are slices of one sum have their accumulators in the workspace, the first slice's at `partials`. They
    count their arrivals at `counter`, and the last to arrive adds them up.
    """

    _fields_ = words(
        *(f"{group}_{field}" for group in GROUPS for field in ("start", "end", "piece", "chunk")),
        *("a_l", "a_m", "a_k", "b_l", "b_n", "b_k", "d_l", "d_m", "d_n", "pitch", "chunk_bytes"),
        *("slices", "slice", "slice_bytes", "partials", "counter"),
    )


class Group(ctypes.Structure):
    """Tables of its pieces: the position where each starts, and its extent along each of `modes` modes."""

    _fields_ = words("starts", "extents", "modes")


class Axis(ctypes.Structure):
    """One group of one tensor. `group` is an index into GROUPS, and `in_panel` the offset of a field in a Task.

    `blocks` has each piece's share of its block's index. `strides` has a row for each block.
    """

    _fields_ = words("group", "in_panel", "blocks", "strides")


class Tensor(ctypes.Structure):
    """`axes` are three: the one that its panel's vectors run along, the one across them, and the outermost.

    `blocks` turns a block's index into one for `offsets` and `factors`, or into -1 if the block is missing.
    `in_job` is the offset of the tensor's address in a Job. `move` is null if the problem lacks the tensor.
    """

    _fields_ = words("move", "in_job", "axes", "blocks", "offsets", "factors", "conjugates")


class Contraction(ctypes.Structure):
    """A whole problem. Its `nest` has the kernels, and the offsets of the panels are those of PANELS.

    `tasks` has a row for each field of a Task. `claims` has the first task of each run that a thread takes at once.
    `ones` is two ones of the problem's type, and `zero` a zero.
    """

    _fields_ = [
        ("nest", Nest),
        *words("groups", "tasks", "task_count", "claims", "claim_count", "touched_from", "touched_bytes"),
        *words("has_tiles", "may_copy", "element_bytes", "lanes", "width", "add", "ones", "zero", "recruit", "poll"),
        *words(*(f"panel_{name}" for name in PANELS)),
        *((role, Tensor) for role in TENSORS),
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
    """A thread's state, at the start of its scratch memory. `spans` are those of the chunk, by GROUPS."""

    _fields_ = [
        *(("task", Task), ("spans", Span * len(GROUPS)), ("move", Move), ("outer", Runs)),
        *(("nest", Nest), ("block", Block), ("places", Places)),
    ]
