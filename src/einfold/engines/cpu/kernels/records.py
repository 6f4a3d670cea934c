"""What Python hands to the kernels. Every field has 64 bits, and every offset counts bytes."""

import ctypes
from enum import IntEnum

from einfold.core.problem import ROLES

# What the scheduler calls.
PYTHON_FUNCTIONS = (
    "PyErr_CheckSignals",
    "PyGILState_Ensure",
    "PyGILState_Release",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyThread_acquire_lock",
    "PyThread_acquire_lock_timed",
    "PyThread_release_lock",
)


def words(*names: str) -> list[tuple[str, type[ctypes.c_int64]]]:
    return [(name, ctypes.c_int64) for name in names]


class Access(IntEnum):
    """How the lanes of a vector lie in a tensor."""

    WHOLE = 0  # side by side
    SAME = 1  # all at one place
    PIECES = 2  # in runs of `piece_lanes`
    ACROSS = 3  # anywhere, but the next `piece_lanes` - 1 vectors lie right after them, lane by lane
    APART = 4  # anywhere


class Sweep(ctypes.Structure):
    """Vectors of one kind, to move between a tensor and a panel.

    `outer` and `inner` are tables of pairs of offsets, in the tensor and in the panel. There is a vector at each sum of
    an entry of one and an entry of the other. `lanes` is a table of its lanes' offsets in the tensor. `across` is
    the distance in the panel between the vectors that Access.ACROSS moves together.
    """

    _fields_ = words("access", "lanes", "outer", "outer_end", "inner", "inner_end", "across", "next")


class Block(ctypes.Structure):
    """One shape of block: a whole one, or one that the ends of some modes cut short.

    Each role is that tensor's first Sweep. `in_panel` and `in_d` are the Places where the micro-kernel may put a tile.
    `in_d` is null unless D can take whole vectors, the batch is 1 and the sum is short. `vectors` counts those of rows.

    A thin product finds A by `in_a`: in the tensor itself if `is_in_place`, and otherwise in the panel. Its columns
    are the offsets across the vectors, which are along M for dots and otherwise along K.
    """

    _fields_ = words("rows", "columns", "depth", "batch", "vectors", "in_panel", "in_d", "in_a", "is_in_place", *ROLES)


class Places(ctypes.Structure):
    """Tables of offsets: one for each vector of rows, and one for each column.

    `adjacent` counts the first vectors that lie one right after another.
    """

    _fields_ = words("vectors", "columns", "adjacent")


class Loop(ctypes.Structure):
    """A loop over the blocks of a mode. Its last turn adds `last` to the address of the Block."""

    _fields_ = words("count", "last", *ROLES)


class Nest(ctypes.Structure):
    """A whole problem. A task is one block of D in one slice of the sum, and takes a step for each block of K."""

    _fields_ = words(
        "work",  # a kernel that does the job in place of the scheduler's loops, or null
        *("kept", "kept_end", "summed", "summed_end"),  # Loops, fastest first
        "blocks",
        *("tasks", "tasks_per_slice", "tasks_per_claim", "steps", "steps_per_slice", "slice_bytes"),
        "steps_per_poll",
        "touched_bytes",  # of D, whose pages are touched before any task
        *("a_pitch", "b_pitch", "a_layer", "b_layer", "accumulator_layer", "accumulator_count"),  # of the `Panel`s
        "cached_vectors",  # see `Design`
        *("a_lines", "a_line_count", "b_lines", "b_line_count"),  # tables of the cache lines to fetch ahead
        *(f"move_{role}" for role in ROLES),  # kernels; null for a tensor that the problem lacks
        *("interleave_a", "interleave_b"),  # null unless the panels hold bytes for VNNI
        *("compute", "compensate", "epilogue"),  # `compensate` is null unless the sum is long
        *(f"panel_{role}" for role in ROLES),  # offsets in a thread's scratch
        "panel_accumulators",
    )


# `team` is null unless the job is to run on one, in place of the pool's workers. `scratch` is the caller's.
JOB_ARGUMENTS = "nest", *ROLES, "threads", "pool", "polls", "scratch", "team"


class Job(ctypes.Structure):
    """A call in progress. `scalars` holds alpha and beta, and is null if the accumulators are already the result."""

    _fields_ = words(*JOB_ARGUMENTS, "scalars", "claims", "pages", "cancelled", "has_pool")


class Pool(ctypes.Structure):
    """`sleep_lock` is never released. A timed wait for it is a portable sleep.

    Unless `workers_spin`, they go to sleep as soon as a job ends. All write to `busy`, so it has its own cache line.
    """

    _fields_ = [
        *words("taken", "job", "workers", "sleep_lock", "workers_spin", "callers_core"),
        ("padding", ctypes.c_int64 * 7),
        *words("busy"),
        ("more_padding", ctypes.c_int64 * 7),
    ]


class Team(ctypes.Structure):
    """An OpenMP runtime's GOMP_parallel, omp_get_thread_num and omp_get_wtime.

    `done_at` is the time on that clock when a job's last task ended. The team may keep the caller waiting after it.
    """

    _fields_ = [*words("parallel", "thread_number", "clock"), ("done_at", ctypes.c_double)]


class Worker(ctypes.Structure):
    """It sleeps on `wake_lock`. The padding keeps each worker on its own cache line."""

    _fields_ = [*words("state", "wake_lock", "scratch"), ("padding", ctypes.c_int64 * 5)]


class InPlace(IntEnum):
    """Whether a mainloop can read A where it lies, and along which modes its vectors then run."""

    NEVER = 0
    ALONG_M = 1
    ALONG_K = 2
    ALONG_M_OVERLAPPING = 3  # the mainloop can add to vectors that overlap


# The rest is for the kernel that writes a Nest. Its arrays start with their counts, and a list of modes is an array of
# their positions.


class Word(ctypes.Structure):
    _fields_ = words("value")


class Pair(ctypes.Structure):
    _fields_ = words("in_tensor", "in_panel")


class Axis(ctypes.Structure):
    _fields_ = words("extent", "in_tensor", "in_panel")


class Mode(ctypes.Structure):
    """Its strides count elements. The kernel keeps in it its `bit` in a shape's index, and its extent in that shape."""

    _fields_ = words("bit", "current", "block", "extent", *ROLES)


class Tensor(ctypes.Structure):
    """One role's `Layout` and `Panel`. All is 0 if the problem lacks it.

    `column` is the offset of its stride among a Mode's. `fetched` lists its modes by stride, if it is fetched ahead.
    """

    _fields_ = words(
        *("column", "element_bytes", "fetched"),
        *("along", "across", "batch", "lanes", "piece", "is_dense", "pitch", "step", "layer"),
    )


class Template(ctypes.Structure):
    """What all the problems of a class have in common. `nest` has the fields that do not depend on extents."""

    _fields_ = words(
        *("nest", "tensors", "m", "n", "k", "l", "task_order"),
        *("has_places", "may_be_direct", "in_place", "accumulator_bytes", "accumulator_step"),
    )


class Arena(ctypes.Structure):
    _fields_ = words("next", "end")


class Binding(ctypes.Structure):
    """One problem. The kernel writes its tables to `kept`, and sets `nest` unless an arena was too small."""

    _fields_ = [
        *words("template", "modes", "slices", "slice_bytes", "touched_bytes", "nest"),
        *((name, Arena) for name in ("kept", "temporary")),
    ]
