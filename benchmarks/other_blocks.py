"""Writes block-sparse cases of the kinds in the suite `blocks`, with other bond dimensions and sector sizes.

python benchmarks/other_blocks.py other_blocks.jsonl [--seed 1]
einfold bench other_blocks.jsonl
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np

from einfold.core.dtypes import complex128, float64
from einfold.profiler import suite
from einfold.profiler.sparse_case import SparseCase

# A leg is a dict from each charge to its sector's size. A capital marks a leg whose charge flows out of the tensor.
DMRG = {"left": "awC,csB->awsb", "mpo": "awsB,wTsV->atvb", "right": "atvB,dvB->atd"}
CTMRG = {"edges": "xiJY,ykLZ->xijklz", "site": "xiJkLZ,sikMN->xjmlnzs"}
CCSD = {"ladder": "ijcd,acbd->ijab", "ring": "akic,kjcb->ijab"}


def cases_of(name, steps, legs, modulus=None, dtype=float64):
    """`legs` has a leg for each string of labels. With no modulus, the charges are those of U(1)."""
    legs = {label: leg for labels, leg in legs.items() for label in labels}

    def conserving(term):
        charges = [np.array(list(legs[x.lower()])) * (1 if x.islower() else -1) for x in term]
        keys = np.array(list(product(*(range(len(each)) for each in charges))))
        total = sum(each[index] for each, index in zip(charges, keys.T, strict=True))
        return tuple(map(tuple, keys[~(total % modulus if modulus else total).any(axis=1)].tolist()))

    for step, equation in steps.items():
        sections = {x: tuple(map(int, legs[x].values())) for x in sorted(legs) if x in equation.lower()}
        a, b = map(conserving, equation.partition("->")[0].split(","))
        yield SparseCase(f"{name}_{step}", equation.lower(), dtype, sections, a, b)


def bell(random, dimension, charges, width):
    """A leg whose sectors' sizes fall off from charge 0, unevenly, and add up to about `dimension`."""
    grid = np.array(list(product(range(-12, 13), repeat=charges)))
    weights = np.exp(-(grid**2).sum(axis=1) / (2 * width**2)) * random.uniform(0.8, 1.2, len(grid))
    sizes = np.rint(dimension * weights / weights.sum())
    return {tuple(charge): size for charge, size in zip(grid.tolist(), sizes, strict=True) if size}


def uneven(random, dimension, bits):
    """A leg with a sector for each irreducible representation of a group of 2**bits elements."""
    sizes = 1 + random.multinomial(dimension - 2**bits, random.dirichlet([5] * 2**bits))
    return dict(zip(product((0, 1), repeat=bits), sizes, strict=True))


def other_cases(seed):
    random = np.random.default_rng(seed)
    between, spin = random.integers, {(0,): 1, (1,): 1}
    for bond in between(300, 900), between(2500, 5000):
        mpo = {(-1,): (hops := between(3, 8)), (0,): hops + 2, (1,): hops}
        legs = {"abcd": bell(random, bond, 1, random.uniform(1.2, 1.9)), "st": spin, "vw": mpo}
        yield from cases_of(f"dmrg_spin_{bond}", DMRG, legs)
    for bond in between(600, 1600), between(4000, 7500):
        mpo = {(0, 0): 2} | dict.fromkeys([(-1, 0), (0, -1), (0, 1), (1, 0)], between(2, 6))
        site = dict.fromkeys(product((0, 1), repeat=2), 1)
        legs = {"abcd": bell(random, bond, 2, random.uniform(1.0, 1.5)), "st": site, "vw": mpo}
        yield from cases_of(f"dmrg_hubbard_{bond}", DMRG, legs)

    legs = {"xyz": uneven(random, between(100, 200), 1), "ijklmn": uneven(random, between(5, 8), 1), "s": spin}
    yield from cases_of("ctmrg_z2", CTMRG, legs, modulus=2)
    bond = {(-1,): (side := between(1, 3)), (0,): side + between(1, 3), (1,): side}
    legs = {"xyz": bell(random, between(130, 240), 1, random.uniform(1.2, 1.7)), "ijklmn": bond, "s": spin}
    yield from cases_of("ctmrg_u1", CTMRG, legs, dtype=complex128)

    for group, bits, virtual in ("d2h", 3, between(170, 250)), ("c2v", 2, between(140, 200)):
        legs = {"ijk": uneven(random, between(18, 36), bits), "abcd": uneven(random, virtual, bits)}
        yield from cases_of(f"ccsd_{group}", CCSD, legs, modulus=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    suite.write(options.file, other_cases(options.seed))
