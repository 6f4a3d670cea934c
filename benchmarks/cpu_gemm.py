"""Plain GEMM on the CPU: numpy.matmul's time over einfold.matmul's, as the medians of alternating calls.

python benchmarks/cpu_gemm.py
"""

from functools import partial
from statistics import geometric_mean

import numpy as np

import einfold
from einfold.testing import CpuTimer, fill_uniform

CASES = [
    ("float32", 512, 512, 512),
    ("float64", 1024, 1024, 1024),
    ("float32", 3144, 3144, 3144),
    ("float64", 2200, 2200, 2200),
    ("complex64", 1500, 1500, 1500),
    ("float32", 64, 4096, 4096),
    ("float64", 3000, 3000, 64),
    ("float32", 4096, 1, 4096),
    ("float32", 6000, 6000, 6000),
]


def speed_up(dtype, m, n, k):
    a, b = fill_uniform(np.empty((m, k), dtype)), fill_uniform(np.empty((k, n), dtype), seed=1)
    runs = {"einfold": partial(einfold.matmul, a, b), "numpy": partial(np.matmul, a, b)}
    for run in runs.values():
        run()
    times = CpuTimer().time(runs)
    return times["numpy"] / times["einfold"]


def main():
    ratios = []
    for case in CASES:
        ratios.append(speed_up(*case))
        print("{:10} {} x {} x {}:".format(*case), f"{ratios[-1]:.3f}")
    print(f"geometric mean: {geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
