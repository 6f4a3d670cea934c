"""The capacities of the kernels' parameter structs, which the planner must keep to."""

MAX_INDEX = 2**31 - 1  # the most that a Divisor can divide
MAX_AXES, MAX_MODES = 12, 48  # index.cuh
MAX_MOVES, MAX_BOXES = 10, 16  # tma.cuh
MAX_GROUP_LENGTH = 2**30  # the indices of M, N, K or L, in the tiled kernel
MAX_GROUPS, MAX_HOST_GROUPS = 2**20, 4096  # group_table.cuh, whose parameters hold the ends that the host has
RAGGED_BOX = 32  # scheduler.cuh
MAX_BLOCKED_MODES = 4  # of scales: each takes an axis
MAX_ROW_DIGITS = 4  # epilogue.cuh
MAX_REDUCE_MODES = 60  # stream_reduce.cuh
DIRECT_MODES, POINTWISE_MODES = 4, 6  # direct.cuh in each of M, N, K and L, and pointwise.cuh in all of D
SPARSE_RANKS = 3, 7, 15, 31  # sectors.cuh is compiled for so many modes in each of M, N, K and L

# stream_box.cuh
MAX_THREAD_DIGITS, MAX_BOXED_MODES, MAX_TERMS, MAX_PRODUCT_STEPS, MAX_COPY_STEPS = 8, 24, 64, 32, 160
COPY_BATCH = 16  # a copy's steps are padded to a multiple of this
