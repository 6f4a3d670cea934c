"""The cost model's constants, in cycles of one multiprocessor unless named otherwise.

They are a least-squares fit to the times of many designs on an H100 SXM, not hardware figures.
"""

CLOCK = 1.7e9
LAUNCH_SECONDS, EXTRA_LAUNCH_SECONDS = 4e-6, 2e-6
OVERLAP = 4.0  # the norm that combines things that go on at once
IDLE_SHARE = 0.8  # of a last wave's idle time: the rest comes back as a higher clock

# Between L2 and a multiprocessor.
LOAD_PER_BYTE, PER_TMA_RUN, PER_GATHERED_RUN = 1 / 45, 2.0, 1.5
STORE_PER_BYTE, PER_STORED_RUN, PER_PART_SECTOR = 1 / 24, 3.0, 6.0
LOAD_LATENCY = 1200.0

# Instructions.
PER_BOX, PER_BOX_LINE = 40.0, 0.5
PER_ASYNC_COPY, PER_NARROW_COPY, PER_REGISTER_COPY, PER_CONVERSION = 10.0, 10.0, 40.0, 6.0
PER_STORE, PER_CHUNK, PER_STAGED_BYTE = 16.0, 200.0, 0.01
PER_STAGE, LEAST_PER_STAGE, PER_TILE, LEAST_PER_TILE = 20.0, 250.0, 300.0, 1200.0

# Loads slow the tensor cores by this share of their own time: they draw on the same power and shared memory.
FABRIC_DRAG, GATHER_DRAG = 0.05, 0.1
WGMMA_PACE, WGMMA_READ_DRAG, MMA_PACE, MMA_READ_DRAG, WIDENING_DRAG, PROMOTION_DRAG = 0.92, 0.15, 1.0, 0.09, 0.1, 0.25

# DRAM takes this many bytes' time extra for each run, and more when the run is carried on only much later.
LOAD_RUN_BYTES, STORE_RUN_BYTES, LATE_LOAD_RUN_BYTES, LATE_STORE_RUN_BYTES = 4.0, 8.0, 16.0, 64.0
COPY_SHARE, REDUCTION_SHARE = 0.85, 0.6  # of the bandwidth
