"""The examples at a small size, each against a reference of its own."""

from importlib import import_module
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from pyscf import cc, gto, scf

import einfold
from einfold.engines.cuda.runtime.launch import launches_of


@pytest.fixture(autouse=True)
def examples_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")


def test_ccsd_agrees_with_pyscf(capsys):
    example = import_module("ccsd")
    answers = example.main(["--waters", "1", "--basis", "6-31g"])
    field = scf.RHF(gto.M(atom=example.WATER, basis="6-31g", verbose=0)).run(conv_tol=1e-12)
    assert answers == pytest.approx([cc.CCSD(field).run(conv_tol=1e-12, conv_tol_normt=1e-9).e_corr] * 2, abs=1e-9)
    assert f"{answers[0]:.11g}" in capsys.readouterr().out


def test_ccsd_at_full_size_needs_few_kernels_on_an_h100():
    kernels = set()

    def planning_einsum(subscripts, *tensors):
        specs = (einfold.Spec(x.shape, x.dtype, strides=x.stride(), device="h100") for x in tensors)
        (step,) = einfold.plan(subscripts, *specs)._program.steps
        kernels.update(launch.source for launch in launches_of(step.schedule))
        return einfold.einsum(subscripts, *tensors)

    spaces = "ov oovv o v oooo ovoo oovv ovov ovvv vvvv ovoo ovov ovvv"
    shapes = ([30 if letter == "o" else 114 for letter in name] for name in spaces.split())
    import_module("ccsd").update(planning_einsum, *(torch.empty(x, dtype=torch.float64, device="meta") for x in shapes))
    assert 0 < len(kernels) <= 25


def test_the_amplitude_agrees_with_numpy():
    example = import_module("circuit_amplitude")
    gates, terms = example.random_circuit(3, 5)
    numbers = {wire: number for number, wire in enumerate({wire: None for term in terms for wire in term})}
    arguments = [x for gate, term in zip(gates, terms, strict=True) for x in (gate, [numbers[wire] for wire in term])]
    expected = np.einsum(*arguments, [], optimize=("greedy", 2**20)).item()
    assert example.main(["--side", "3", "--depth", "5"]) == pytest.approx([expected] * 2, rel=1e-4)


def exact_heisenberg_energy(sites):
    """On the states with half of the spins up. A bond gives 1/4 if its spins agree, and else -1/4 and half a swap."""
    states = [state for state in range(2**sites) if state.bit_count() == sites // 2]
    matrix = np.zeros((len(states), len(states)))
    for (row, state), bond in product(enumerate(states), range(sites - 1)):
        differ = (state >> bond & 3) in (1, 2)
        matrix[row, row] += -1 / 4 if differ else 1 / 4
        if differ:
            matrix[row, states.index(state ^ 3 << bond)] = 1 / 2
    return np.linalg.eigvalsh(matrix)[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dmrg_agrees_with_exact_diagonalisation(monkeypatch, device):
    example = import_module("dmrg")
    monkeypatch.setitem(example.REAL, "device", device)
    assert example.main(["--sites", "10"]) == pytest.approx(exact_heisenberg_energy(10), abs=1e-10)
    truncated = example.main(["--sites", "7", "--bond", "4", "--sweeps", "2"])
    assert 1e-6 < truncated - exact_heisenberg_energy(7) < 1e-2


def test_training_lowers_the_loss_as_it_does_with_torch():
    example, size = import_module("triangle_update"), ["--residues", "12", "--channels", "8"]
    ours, theirs = example.main([*size, "--steps", "10"])
    assert ours == pytest.approx(theirs, rel=1e-2 if example.DEVICE == "cuda" else 1e-5)
    assert ours < example.main([*size, "--steps", "1"])[0]
