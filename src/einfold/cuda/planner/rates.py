"""The cost model's constants, in cycles of one multiprocessor unless named otherwise.

Most come from a fit to the times of thousands of designs on an H100 SXM. They are not hardware figures.
"""

CLOCK = 1.7e9
LAUNCH_SECONDS, EXTRA_LAUNCH_SECONDS, TILED_START_SECONDS, CLUSTER_SECONDS = 4e-6, 2.6e-6, 1.5e-6, 8e-7
OVERLAP = 3.7  # the norm that combines things that go on at once
IDLE_SHARE = 0.83  # of a last wave's idle time: the rest comes back as a higher clock
RAGGED_DRAG = 1.3  # ragged tiles run at another pace, so blocks drift apart and stop sharing operands in L2

# Between L2 and a multiprocessor.
LOAD_PER_BYTE, TMA_PER_BYTE, PER_TMA_RUN, PER_GATHERED_RUN = 0.018, 0.012, 1.6, 2.0
PER_TMA_STRADDLE, PER_GATHERED_STRADDLE = 1.6, 1.0
STORE_PER_BYTE, PER_STORED_RUN, PER_PART_SECTOR, PER_MISALIGNED_RUN = 0.042, 3.0, 5.0, 34.0
LOAD_LATENCY, WGMMA_HOLD = 940.0, 0.5
# While DRAM is busy reading, loads take longer and unevenly, and blocks that share them also wait for each other's.
QUEUE_LATENCY, MULTICAST_LATENCY, MULTICAST_STALL = 1400.0, 190.0, 0.22
ACROSS_LATENCY = 255.0  # of a cluster along N, which lies across the order of the tiles
BYTES_PER_FABRIC_CYCLE = 1.9  # that DRAM loses, as loads keep L2 busy

# Instructions.
PER_BOX, PER_BOX_LINE, PER_CUT_LINE = 25.0, 0.32, 7.0
PER_ASYNC_COPY, PER_NARROW_COPY, PER_REGISTER_COPY, PER_CONVERSION = 14.0, 9.7, 40.0, 6.0
PER_STORE, PER_CHUNK, PER_STAGED_BYTE, PER_LOCATED_MODE = 12.0, 125.0, 0.014, 150.0
PER_STAGE, LEAST_PER_STAGE, PER_TILE, LEAST_PER_TILE = 22.0, 250.0, 1350.0, 1400.0
PER_FINISHED_WORD = 1400.0  # a storer waits for the matrices once for each word

# Tensor cores. A drag is the share of something's time by which it slows them, through power or shared memory.
WGMMA_PER_INSTRUCTION, WGMMA_PER_COLUMN, MMA_PACE = 9.2, 0.505, 0.932
FABRIC_DRAG, WGMMA_GATHER_DRAG, MMA_GATHER_DRAG = 0.025, 1.0, 0.055
MMA_READ_DRAG, WIDENING_DRAG, PROMOTION_DRAG = 0.053, 0.13, 0.15

# A reduction within one launch: clearing its counters, and a block's putting a tile of sums down or adding one.
FILL_SECONDS = 9.9e-7
PER_PUT, PUT_PER_BYTE, PER_ADD, ADD_PER_BYTE, PER_BLOCK = 1100.0, 0.085, 80.0, 0.038, 1300.0
SECOND_PASS_SECONDS = 8.6e-7  # of a parallel reduction, besides its bytes
KEPT_IN_L2, L2_BANDWIDTH = 2e7, 3.4e12  # in bytes, and bytes a second

# DRAM takes this many bytes' time extra for each run, and more when the run is carried on only much later.
ROW_RUN_BYTES, K_RUN_BYTES, STORE_RUN_BYTES = 3.3, 8.5, 18.0
LATE_LOAD_RUN_BYTES, LATE_STORE_RUN_BYTES, LATENESS_POWER = 96.0, 120.0, 3.0
COPY_SHARE = 0.92  # of the bandwidth
