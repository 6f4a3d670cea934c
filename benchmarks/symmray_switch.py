"""symmray's tensordot with the switch off, and with einfold made to take it, beside what the switch chooses.

python benchmarks/symmray_switch.py [numpy|torch|cuda] [--backward] [--mode blockwise]
"""

import argparse
from collections import Counter
from contextlib import nullcontext
from math import inf
from statistics import geometric_mean, median
from time import perf_counter
from unittest import mock

import symmray as sr
import torch

import einfold
from einfold.integrations.switch import report, symmray_guards

REPEATS = 7
STEPS = {  # an equation, and the extents of the labels of each size
    "matrices": ("ik,kj", [{"ijk": 100}, {"ijk": 2000}]),
    "DMRG": ("awc,csb", [{"abc": bond, "w": 10, "s": 4} for bond in (64, 256, 800)]),
    "MPO": ("awsb,wtsv", [{"ab": bond, "wv": 10, "st": 4} for bond in (32, 256)]),
    "PEPS": ("xijklz,sikmn", [{"xz": bond**2, "ijklmn": bond, "s": 2} for bond in (4, 6)]),
}


def operands(symmetry, fermionic, terms, extents):
    """Sectors of a U(1) index are unequal, and grow in number with its extent."""
    indices = {}
    for labels, extent in extents.items():
        count = min(extent, round({"U1": 1.2 * extent**0.35 + 1, "U1U1": 2.2 * extent**0.5}.get(symmetry, 2)))
        sizes = [1 + (extent - count) * 2 * (count - place) // (count * (count + 1)) for place in range(count)]
        sizes[0] += extent - sum(sizes)
        indices |= dict.fromkeys(labels, sr.utils.rand_index(symmetry, extent, dual=False, subsizes=sizes))
    of_a = [indices[x].conj() if x in terms[1] else indices[x] for x in terms[0]]
    of_b = [indices[x] if x in terms[0] else indices[x].conj() for x in terms[1]]
    return [sr.utils.get_rand(symmetry, each, fermionic=fermionic, seed=0) for each in (of_a, of_b)]


def seconds(arrays, axes, options):
    """Each call gets new copies of the blocks, as it would in a program."""

    def copied(block):
        if options.library == "numpy":
            return block.copy()
        return torch.tensor(block, device=options.library.replace("torch", "cpu"), requires_grad=options.backward)

    wait = torch.cuda.synchronize if options.library == "cuda" else lambda: None
    copies = [x.copy_with(blocks={sector: copied(block) for sector, block in x.blocks.items()}) for x in arrays]
    wait()
    start = perf_counter()
    blocks = list(sr.tensordot(*copies, axes, mode=options.mode).blocks.values())
    if options.backward:
        torch.autograd.backward(blocks := [x for x in blocks if x.requires_grad], blocks)
    wait()
    return perf_counter() - start


def race(arrays, axes, options):
    """symmray's seconds, einfold's, and whether the switch takes the call."""
    before = sum((Counter(each) for name, each in report.calls.items() if "symmray" in name), Counter())
    with einfold.enable():
        seconds(arrays, axes, options)
    after = sum((Counter(each) for name, each in report.calls.items() if "symmray" in name), Counter())
    rates = {kind: each._replace(least_saving=-inf) for kind, each in symmray_guards.RATES.items()}
    theirs, ours = [], []
    with mock.patch.multiple(symmray_guards, RATES=rates, FEWEST_BLOCKS=0, decisions=type(symmray_guards.decisions)()):
        for switch, times in [(nullcontext, theirs), (einfold.enable, ours)]:
            with switch():
                times += [seconds(arrays, axes, options) for _ in range(2 + REPEATS)][2:]
    return median(theirs), median(ours), report.TAKEN in after - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("library", nargs="?", choices=["numpy", "torch", "cuda"], default="numpy")
    parser.add_argument("--backward", action="store_true", help="with torch: time the backward pass too")
    parser.add_argument("--mode", choices=["fused", "blockwise"], default="fused")
    options, gains = parser.parse_args(), []
    if options.backward and options.library == "numpy":
        parser.error("--backward needs torch or cuda")
    print(f"{'':44}{'blocks':>7}{'symmray ms':>12}{'einfold ms':>12}{'ratio':>7}")
    for symmetry, fermionic in ("Z2", False), ("Z2", True), ("U1", False), ("U1U1", True):
        for step, (equation, sizes) in STEPS.items():
            terms = equation.split(",")
            axes = [[term.index(x) for x in terms[0] if x in terms[1]] for term in terms]
            for extents in sizes:
                arrays = operands(symmetry, fermionic, terms, extents)
                theirs, ours, is_taken = race(arrays, axes, options)
                gains += [theirs / ours] * is_taken
                title = f"{type(arrays[0]).__name__} {step} {max(extents.values())}"
                times = f"{theirs * 1e3:12.2f}{ours * 1e3:12.2f}{theirs / ours:7.2f}"
                print(f"{title:44}{sum(x.num_blocks for x in arrays):7}{times}{'  taken' * is_taken}", flush=True)
    if gains:
        print(f"Of the {len(gains)} taken: geometric mean {geometric_mean(gains):.2f}, worst {min(gains):.2f}")


if __name__ == "__main__":
    main()
