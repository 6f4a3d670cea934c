"""The host's time for a warm call on small arrays, beside the array library's own einsum.

python benchmarks/host_time.py
"""

from functools import partial
from itertools import cycle, islice
from statistics import median
from time import perf_counter

import numpy as np
import torch

import einfold
from einfold.testing import fill_normal

CALLS, ROUNDS = 200, 31  # a round's launches fit in the driver's queue, so the GPU's time does not count

CUDA_CASES = [
    ("ik,kj->ij", "bfloat16", (64, 64), (64, 64)),
    ("ik,kj->ij", "float32", (4, 4), (4, 4)),
    ("bik,bkj->bij", "float32", (8, 32, 32), (8, 32, 32)),
    ("bhqd,bhkd->bhqk", "bfloat16", (2, 8, 128, 64), (2, 8, 128, 64)),
    ("abcd,cbef->adfe", "float64", (8, 8, 8, 8), (8, 8, 8, 8)),
    ("ik,kj->ij", "bfloat16", (16, 4096), (4096, 256)),
    ("ij,jk,kl->il", "float32", (16, 16), (16, 16), (16, 16)),
]
NUMPY_CASES = [("ik,kj->ij", 2, False), ("ij,jk,kl->il", 3, True)]  # of 4 x 4 operands, and NumPy's `optimize`


def race(title, theirs, equation, operand_sets, settle=lambda: None):
    """Once on the same operands, and once on two sets in turn, so that each call has new addresses to write."""
    columns = []
    for sets in operand_sets[:1], operand_sets:
        times = {einfold.einsum: [], theirs: []}
        calls = [(equation, *operands) for operands in islice(cycle(sets), CALLS)]
        for _ in range(ROUNDS):
            for einsum, seconds in times.items():
                settle()
                start = perf_counter()
                for arguments in calls:
                    einsum(*arguments)
                seconds.append((perf_counter() - start) / CALLS)
        einfold_us, peer_us = (median(seconds) * 1e6 for seconds in times.values())
        columns.append(f"{einfold_us:5.1f} / {peer_us:5.1f} = {einfold_us / peer_us:.2f}")
    print(f"{title:56}", *columns, sep="   ")


def race_routings(experts=128, tokens=256, width=64):
    """A grouped call with the same routing each time and with a new one, beside a warm dense call."""
    x, w = (
        torch.ones(shape, dtype=torch.bfloat16, device="cuda") for shape in ((tokens, width), (experts, width, width))
    )
    ends = np.random.default_rng(0).multinomial(tokens, [1 / experts] * experts, CALLS).cumsum(1)

    def grouped(ends):
        return einfold.contract("tk,enk->tn", x, w, groups=einfold.Groups("t", by="e", ends=ends))

    def microseconds(call, arguments):
        rounds = []
        for _ in range(ROUNDS):
            torch.cuda.synchronize()
            start = perf_counter()
            for each in arguments:
                call(each)
            rounds.append((perf_counter() - start) / CALLS)
        return median(rounds) * 1e6

    dense = microseconds(partial(einfold.contract, "tk,nk->tn", x), [w[0]] * CALLS)
    for place, routings in (
        ("the GPU", list(torch.tensor(ends, dtype=torch.int32, device="cuda"))),
        ("the host", list(ends)),
    ):
        same, new = microseconds(grouped, routings[:1] * CALLS), microseconds(grouped, routings)
        print(f"{experts} groups, ends on {place}: the same {same:.1f}, new {new:.1f}; a dense call {dense:.1f}")


def main():
    print(f"{'Microseconds: einfold / peer':56}   {'same operands':20}   two sets in turn")
    for equation, count, optimize in NUMPY_CASES:
        sets = [tuple(each) for each in fill_normal(np.empty((2, count, 4, 4)))]
        race(
            f"numpy.einsum(optimize={optimize}) {equation} 4 x 4",
            partial(np.einsum, optimize=True) if optimize else np.einsum,
            equation,
            sets,
        )
    for equation, dtype, *shapes in CUDA_CASES if torch.cuda.is_available() else []:
        blank = partial(torch.empty, dtype=getattr(torch, dtype), device="cuda")
        sets = [[fill_normal(blank(shape), seed=seed) for shape in shapes] for seed in range(2)]
        race(f"torch.einsum {equation} {dtype} {shapes[0]}", torch.einsum, equation, sets, torch.cuda.synchronize)
        if equation.startswith("bhqd"):
            sets = [[operand.requires_grad_() for operand in operands] for operands in sets]
            race("  the same, recording for autograd", torch.einsum, equation, sets, torch.cuda.synchronize)
    if torch.cuda.is_available():
        race_routings()


if __name__ == "__main__":
    main()
