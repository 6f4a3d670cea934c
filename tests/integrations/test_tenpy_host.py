"""TeNPy's arrays as Blocks and back, against its own tensordot."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from tenpy.linalg import np_conserved as npc

import einfold
from einfold.integrations.tenpy import from_blocks, to_blocks

SYMMETRIES = pytest.mark.parametrize("moduli", [[], [1], [2], [3], [1, 1], [1, 2]], ids=str)


def random_leg(random, info):
    """Its charges are in no order, and some repeat."""
    charges = info.make_valid(random.integers(-1, 2, (5, info.qnumber)))
    return npc.LegCharge.from_qind(info, np.cumsum([0, *random.integers(1, 4, 5)]), charges, random.choice([-1, 1]))


def random_array(random, legs, dtype=float):
    """It has any total charge, and lacks some of the blocks that this allows."""
    qtotal = sum(leg.get_charge(0) for leg in legs)
    array = npc.Array.from_func(lambda shape: random.integers(-2, 3, shape), legs, dtype, qtotal)
    kept = random.permutation(array.stored_blocks)[: array.stored_blocks * 3 // 4 + 1]
    array._data, array._qdata, array._qdata_sorted = [array._data[i] for i in kept], array._qdata[kept], False
    return array * (1 + 2j) if dtype is complex else array


def assert_same(array, expected):
    array.test_sanity()
    assert (array.legs, array.dtype, array.get_leg_labels()) == (
        expected.legs,
        expected.dtype,
        expected.get_leg_labels(),
    )
    assert_array_equal(array.qtotal, expected.qtotal)
    assert sorted(array._qdata.tolist()) == sorted(expected._qdata.tolist())
    assert_array_equal(array.to_ndarray(), expected.to_ndarray())


@SYMMETRIES
@pytest.mark.parametrize("dtype", [float, complex])
def test_a_product_is_tenpys_own(moduli, dtype):
    random, info = np.random.default_rng(moduli), npc.ChargeInfo(moduli)
    i, j, k, l, m = (random_leg(random, info) for _ in range(5))
    a, b = random_array(random, [k, i, l, j], dtype), random_array(random, [l.conj(), m, k.conj()], dtype)
    expected = npc.tensordot(a, b, ([0, 2], [2, 0]))
    result = einfold.tensordot(to_blocks(a), to_blocks(b), ([0, 2], [2, 0]))
    assert expected.stored_blocks
    assert_same(from_blocks(result, [i, j, m]), expected)


@SYMMETRIES
def test_a_pipe_can_be_contracted_or_kept_and_split(moduli):
    random, info = np.random.default_rng(moduli), npc.ChargeInfo(moduli)
    a = random_array(random, [random_leg(random, info) for _ in range(4)]).iset_leg_labels(list("ijkl"))
    a = a.combine_legs([["i", "j"], ["k", "l"]])
    expected = npc.tensordot(a, a.conj(), (1, 1))
    result = einfold.einsum("ik,jk->ij", to_blocks(a), to_blocks(a).conj())
    ours = from_blocks(result, expected.legs, labels=expected.get_leg_labels())
    assert_same(ours.split_legs(), expected.split_legs())


@pytest.fixture
def array():
    random = np.random.default_rng(0)
    return random_array(random, [random_leg(random, npc.ChargeInfo([1])) for _ in range(3)])


def test_neither_way_copies(array):
    back = from_blocks(to_blocks(array), array.legs)
    array.isort_qdata()
    assert_same(back, array)
    assert all(map(np.shares_memory, back._data, array._data))


def test_tenpy_can_compute_with_blocks_that_had_strides_and_factors(array):
    blocks = einfold.transpose(to_blocks(array), (2, 0, 1)).scaled(-2)
    ours, expected = from_blocks(blocks, [array.legs[i] for i in (2, 0, 1)]), -2 * array.transpose([2, 0, 1])
    assert_same(ours + ours, 2 * expected)


def test_an_array_with_no_blocks_keeps_its_type_and_charge(array):
    zero = npc.zeros(array.legs, complex, qtotal=[3])
    assert_same(from_blocks(to_blocks(zero), zero.legs, qtotal=[3]), zero)


def test_what_does_not_fit_is_named(array):
    blocks, (i, j, k) = to_blocks(array), array.legs
    with pytest.raises(ValueError, match="3 modes, but there are 2 legs"):
        from_blocks(blocks, [i, j])
    with pytest.raises(ValueError, match="Leg 1 has the sections"):
        from_blocks(blocks, [i, k, j])
    with pytest.raises(ValueError, match=r"Block \(.*\) has the charge"):
        from_blocks(blocks, [i, j.conj(), k])
    with pytest.raises(ValueError, match=r"the total charge is \[9\]"):
        from_blocks(blocks, array.legs, qtotal=[9])
    in_torch = einfold.Blocks.from_blocks({key: torch.tensor(x) for key, x in blocks.items()}, blocks.sections)
    with pytest.raises(TypeError, match="NumPy arrays"):
        from_blocks(in_torch, array.legs)
    with pytest.raises(TypeError, match="not ndarray"):
        to_blocks(array.to_ndarray())
