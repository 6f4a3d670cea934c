"""The ground state of the spin-1/2 Heisenberg chain, by two-site DMRG on block-sparse tensors.

    python examples/dmrg.py [--sites 32] [--bond 128] [--sweeps 4]

The Hamiltonian conserves the number of up spins, a U(1) charge. A bond has a section for each number of them to its
left, so a site's tensor has just the blocks (n, s, n + s), where s is 0 for down and 1 for up. Many sections are empty.
Labels a to d are bonds, s to v are spins, and w to y are the Hamiltonian's bonds.
"""

import argparse
from itertools import product
from time import perf_counter

import torch
from side_by_side import DEVICE

from einfold import Blocks, einsum

SPIN, OPERATOR_BOND = (1, 1), (1,) * 5
REAL = {"dtype": torch.float64, "device": DEVICE}


def hamiltonian():
    """One site's tensor of the matrix product operator. Its bond is 0 before a term, 1 to 3 within one, and 4 after."""
    one, up, down, z = torch.tensor([[[1, 0], [0, 1]], [[0, 0], [1, 0]], [[0, 1], [0, 0]], [[-0.5, 0], [0, 0.5]]])
    w = torch.zeros(5, 2, 2, 5, **REAL)
    w[0, ..., :4] = torch.stack([one, up, down, z], dim=-1)
    w[1:, ..., 4] = torch.stack([down / 2, up / 2, z, one])
    return Blocks.from_dense(w, [OPERATOR_BOND, SPIN, SPIN, OPERATOR_BOND])


def neel_state(sites):
    """Each site's tensor for the state down, up, down and so on, and the environments at the two ends."""

    def bond(ups):
        return tuple(int(n == ups) for n in range(sites // 2 + 1))

    def one_element(left, middle, right, sections):
        block = torch.ones(1, 1, 1, **REAL)
        return Blocks.from_blocks({(left, middle, right): block}, [bond(left), sections, bond(right)])

    state = [one_element(i // 2, i % 2, (i + 1) // 2, SPIN) for i in range(sites)]
    return state, one_element(0, 0, 0, OPERATOR_BOND), one_element(sites // 2, 4, sites // 2, OPERATOR_BOND)


def joined(first, second):
    """Two sites as one tensor. It has every block that the charge allows, so that the state can spread into them."""
    left, right = first.sections[0], second.sections[-1]
    keys = [(a, s, t, a + s + t) for a, s, t in product(range(len(left)), (0, 1), (0, 1))]
    keys = [(a, s, t, b) for a, s, t, b in keys if b < len(right) and left[a] and right[b]]
    zeros = Blocks.from_dense(torch.zeros(sum(left), 2, 2, sum(right), **REAL), [left, SPIN, SPIN, right], keys=keys)
    return einsum("asc,ctb->astb", first, second, out=zeros.copy())


def lowest_state(left, w, right, guess, steps=10):
    """The lowest energy and its state in a Krylov space. The vectors are flat, and seen as blocks only to apply H."""
    basis, images = guess.buffer.new_empty(2, steps, len(guess.buffer))
    vector = guess.buffer
    for count in range(1, steps + 1):
        basis[count - 1] = vector / vector.norm()
        theta, image = guess.with_buffer(basis[count - 1]), guess.with_buffer(images[count - 1])
        einsum("awc,cstd,wusx,xvty,byd->auvb", left, theta, w, w, right, out=image)
        vector = image.buffer
        for _ in range(2):  # one pass of Gram-Schmidt leaves too much rounding error
            vector = vector - basis[:count] @ vector @ basis[:count]
        if vector.norm() < 1e-10:
            break
    energies, states = torch.linalg.eigh(basis[:count] @ images[:count].T)
    return energies[0].item(), guess.with_buffer(states[:, 0] @ basis[:count])


def split(theta, most, moving_right):
    """Two sites again, by an SVD for each charge between them. The `most` largest values go into the next site."""
    left, _, _, right = theta.sections
    factors = {}
    for n in {a + s for a, s, _, _ in theta}:
        rows = sorted({(a, s) for a, s, _, _ in theta if a + s == n})
        columns = sorted({(t, b) for _, _, t, b in theta if b - t == n})
        matrix = torch.vstack([torch.hstack([theta[a, s, t, b][:, 0, 0] for t, b in columns]) for a, s in rows])
        factors[n] = rows, columns, *torch.linalg.svd(matrix, full_matrices=False)
    least = torch.cat([values for *_, values, _ in factors.values()]).sort().values[-most:][0].clamp(min=1e-12)

    first, second, middle = {}, {}, [0] * len(left)
    for n, (rows, columns, u, values, v) in factors.items():
        middle[n] = kept = int((values >= least).sum())
        u, v = (u, values[:, None] * v) if moving_right else (u * values, v)
        for (a, s), block in zip(rows, u.split([left[a] for a, _ in rows]), strict=True):
            first[a, s, n] = block[:, None, :kept]
        for (t, b), block in zip(columns, v.split([right[b] for _, b in columns], dim=1), strict=True):
            second[n, t, b] = block[:kept, None]
    return Blocks.from_blocks(first, [left, SPIN, middle]), Blocks.from_blocks(second, [middle, SPIN, right])


def dmrg(sites, bond, sweeps):
    """Each sweep's energy and bond dimension. left[i] and right[i] are the environments of site i."""
    w, (state, left_end, right_end) = hamiltonian(), neel_state(sites)
    left, right = {0: left_end}, {sites - 1: right_end}

    def extend_left(i):
        left[i + 1] = einsum("awc,asb,wstx,ctd->bxd", left[i], state[i], w, state[i])

    def extend_right(i):
        right[i - 1] = einsum("bxd,asb,wstx,ctd->awc", right[i], state[i], w, state[i])

    for i in range(sites - 1, 1, -1):
        extend_right(i)
    for _ in range(sweeps):
        for moving_right in True, False:
            for i in range(sites - 1)[:: 1 if moving_right else -1]:
                energy, theta = lowest_state(left[i], w, right[i + 1], joined(state[i], state[i + 1]))
                state[i], state[i + 1] = split(theta, bond, moving_right)
                if moving_right:
                    extend_left(i)
                else:
                    extend_right(i + 1)
        yield energy, max(tensor.shape[0] for tensor in state)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=32)
    parser.add_argument("--bond", type=int, default=128, help="the largest bond dimension")
    parser.add_argument("--sweeps", type=int, default=4)
    options = parser.parse_args(arguments)
    if options.sites < 2 or options.bond < 1 or options.sweeps < 1:
        parser.error("it needs two sites or more, and a positive bond dimension and number of sweeps")
    start = perf_counter()
    for energy, bond in dmrg(options.sites, options.bond, options.sweeps):
        print(f"energy {energy:.10f} with bond dimension {bond}, after {perf_counter() - start:.1f} s on {DEVICE}")
    return energy


if __name__ == "__main__":
    main()
