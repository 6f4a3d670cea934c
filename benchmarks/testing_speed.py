"""How long einfold.testing takes to fill and to compare large tensors on a GPU, with its waits for the device."""

from functools import partial

import torch

from einfold.testing import CpuTimer, compare, fill_arange, fill_identity, fill_integers, fill_normal

RESULT_BYTES, FILLED_BYTES = 200 * 10**6, 10**9
COLUMNS = 10_000


def matrix(size, dtype):
    return torch.empty((size // dtype.itemsize // COLUMNS, COLUMNS), dtype=dtype, device="cuda")


def report(title, runs):
    for run in runs.values():
        run()
    print(title)
    for name, seconds in CpuTimer().time(runs, repeats=3).items():
        print(f"  {name:32} {seconds * 1e3:6.2f} ms")


def comparisons(dtype):
    actual = fill_normal(matrix(RESULT_BYTES, dtype))
    wide = actual.to(torch.complex128 if dtype.is_complex else torch.float64)
    if not (dtype.is_floating_point or dtype.is_complex):
        return {"its own type": partial(compare, actual, actual.clone())}
    return {
        "double, right": partial(compare, actual, wide * (1 + 1e-4), rtol=1e-3),
        "double, all wrong": partial(compare, actual, wide + 1, rtol=1e-3),
        "its own type, equal": partial(compare, actual, actual.clone(), rtol=0),
    }


def waiting_for(fill, tensor):
    fill(tensor)
    torch.cuda.synchronize()


if __name__ == "__main__":
    for dtype in (torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.int32):
        report(f"Comparing {RESULT_BYTES / 1e6:.0f} MB of {dtype} with", comparisons(dtype))
    for dtype in (torch.bfloat16, torch.float32):
        tensor, fills = matrix(FILLED_BYTES, dtype), (fill_normal, fill_integers, fill_arange, fill_identity)
        report(
            f"Filling {FILLED_BYTES / 1e9:.0f} GB of {dtype}",
            {f.__name__: partial(waiting_for, f, tensor) for f in fills},
        )
