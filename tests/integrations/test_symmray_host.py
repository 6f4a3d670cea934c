"""symmray's arrays as Blocks and back, and its contractions under the switch, against its own tensordot."""

from collections import Counter
from math import inf

import numpy as np
import pytest
import symmray as sr
import torch
from backends import CUPY, everywhere, on_torch, to_numpy
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import einfold
from einfold.integrations.switch import reasons, report, symmray_guards
from einfold.integrations.symmray import from_blocks, to_blocks

SYMMETRIES = ["Z2", "Z4", "U1", "Z2Z2", "U1U1"]
AXES = (3, 0), (0, 2)


def operands(symmetry="U1", fermionic=False, *, seed=0, ranks=(4, 3), axes=AXES, dtype=float, extent=7):
    """Arrays of small integers, with any total charge and some blocks missing. Fermionic ones have lazy phases."""
    random = np.random.default_rng(seed)
    of_a, of_b = ([sr.utils.rand_index(symmetry, extent, seed=random) for _ in range(rank)] for rank in ranks)
    for i, j in zip(*axes, strict=True):
        of_b[j] = of_a[i].conj()

    def array(indices, label):
        group = sr.get_symmetry(symmetry)
        charge = group.combine(*(group.sign([*x.charges][random.integers(x.num_charges)], x.dual) for x in indices))
        made = sr.utils.get_rand(symmetry, indices, charge=charge, fermionic=fermionic, label=label)
        for sector in [x for x in made.sectors[1:] if random.random() < 0.25]:
            del made.blocks[sector]
        unit = 1 + 2j if dtype is complex else 1.0
        made.apply_to_arrays(lambda block: random.integers(-2, 3, block.shape) * unit)
        return made.phase_flip(0) if fermionic else made

    return array(of_a, "a"), array(of_b, "b")


def moved(array, on):
    return array.copy_with(blocks={sector: on(block) for sector, block in array.blocks.items()})


def assert_same(array, expected):
    def described(x):
        indices = [(index.chargemap, index.dual, index.subinfo and index.subinfo.extents) for index in x.indices]
        blocks = {sector: (type(block), block.dtype) for sector, block in x.blocks.items()}
        return type(x), indices, x.charge, x.label, blocks, [getattr(x, name, 0) for name in ("phases", "dummy_modes")]

    assert described(array) == described(expected)
    for sector, block in expected.blocks.items():
        assert_array_equal(to_numpy(array.blocks[sector]), to_numpy(block))


# Conversions


@pytest.mark.parametrize("symmetry", SYMMETRIES)
def test_a_product_of_converted_arrays_is_symmrays_own(symmetry):
    a, b = operands(symmetry)
    expected = sr.tensordot(a, b, AXES, mode="blockwise")
    result = einfold.tensordot(to_blocks(a), to_blocks(b), AXES)
    array = from_blocks(result, type(a), [*a.indices[1:3], b.indices[1]], symmetry=symmetry)
    assert expected.blocks
    assert_same(array.sync_charges(), expected)


def test_neither_way_copies():
    a, _ = operands()
    back = from_blocks(to_blocks(a), type(a), a.indices, label="a")
    assert_same(back, a)
    assert all(np.shares_memory(back.blocks[sector], block) for sector, block in a.blocks.items())


def test_lazy_phases_are_factors():
    a, _ = operands(fermionic=True)
    blocks = to_blocks(a)
    a.blocks[next(iter(a.phases))][...] = 7  # a copy would not see this
    assert_array_equal(blocks.to_dense(), a.to_dense())
    assert_same(from_blocks(blocks, type(a), a.indices, label="a"), a.phase_sync())


def test_other_indices_bring_back_dropped_charges():
    index = sr.BlockIndex({0: 1, 1: 2, 2: 2})
    vector = sr.U1Array([index.drop_charges({0, 1})], blocks={(2,): np.ones(2)})
    assert_array_equal(to_blocks(vector, [index]).to_dense(), [0, 0, 0, 1, 1])
    with pytest.raises(ValueError, match=r"lack a charge of block \(2,\)"):
        to_blocks(vector, [index.drop_charges({2})])


def test_what_does_not_fit_is_named():
    a, _ = operands()
    blocks, (first, *rest) = to_blocks(a), a.indices
    with pytest.raises(ValueError, match="4 modes, but there are 3 indices"):
        from_blocks(blocks, sr.U1Array, rest)
    with pytest.raises(ValueError, match="Index 0 has the sections"):
        from_blocks(blocks, sr.U1Array, [sr.BlockIndex({0: 7}), *rest])
    with pytest.raises(ValueError, match="do not add up to the total charge 99"):
        from_blocks(blocks, sr.U1Array, [first, *rest], charge=99)
    with pytest.raises(TypeError, match="not ndarray"):
        to_blocks(a.to_dense())


# The switch


@pytest.fixture(scope="class")
def take_all():
    with pytest.MonkeyPatch.context() as patch:
        rates = {kind: each._replace(least_saving=-inf) for kind, each in symmray_guards.RATES.items()}
        for name, value in {"RATES": rates, "FEWEST_BLOCKS": 0, "decisions": type(symmray_guards.decisions)()}.items():
            patch.setattr(symmray_guards, name, value)
        yield


def switched(function):
    """The function's result under the switch, and what symmray's guards did."""

    def counts():
        return sum((Counter(each) for name, each in report.calls.items() if "symmray" in name), Counter())

    before = counts()
    with einfold.enable():
        result = function()
    assert not report.unguarded
    return result, list((counts() - before).elements())


def check_as_stock(a, b, axes=AXES, **options):
    expected = sr.tensordot(a, b, axes, **options)
    result, [outcome] = switched(lambda: sr.tensordot(a, b, axes, **options))
    assert_same(result, expected)
    return outcome


@pytest.mark.usefixtures("take_all")
class TestAtAnySize:
    @settings(max_examples=120, deadline=None, derandomize=True)
    @given(st.sampled_from(SYMMETRIES), st.booleans(), st.sampled_from(["auto", "fused", "blockwise", None]), st.data())
    def test_the_result_is_symmrays_own(self, symmetry, fermionic, mode, data):
        ranks = data.draw(st.tuples(st.integers(1, 4), st.integers(1, 3)))
        count, seed = data.draw(st.integers(0, min(*ranks, (sum(ranks) - 1) // 2))), data.draw(st.integers(0, 999))
        axes = [data.draw(st.permutations(range(rank)))[:count] for rank in ranks]
        a, b = operands(symmetry, fermionic, seed=seed, ranks=ranks, axes=axes, extent=5)
        a, b = a.sync_charges(), b.sync_charges()  # so that two summed indices may have different charges
        assume(sr.tensordot(a, b, axes).blocks)
        assert check_as_stock(a, b, axes, mode=mode) == report.TAKEN

    @everywhere
    @pytest.mark.parametrize("dtype", [float, complex])
    def test_on_each_library(self, on, dtype):
        a, b = operands(fermionic=True, dtype=dtype)
        assert check_as_stock(moved(a, on), moved(b, on)) == report.TAKEN
        assert check_as_stock(moved(a, on).conj(), moved(b, on).conj()) == report.TAKEN

    @pytest.mark.gpu
    def test_on_cupy(self):
        a, b = operands(fermionic=True)
        assert check_as_stock(moved(a, CUPY), moved(b, CUPY)) == report.TAKEN

    def test_a_known_structure_follows_new_phases(self):
        a, b = operands(fermionic=True)
        assert {check_as_stock(x, b) for x in (a, a.phase_flip(1), a.phase_sync(), a.phase_global())} == {report.TAKEN}

    def test_a_kept_index_can_still_be_unfused(self):
        a, b = operands()
        a = a.fuse((1, 2))
        result, outcomes = switched(lambda: sr.einsum("kil,ljk->ji", a.transpose((2, 1, 0)), b.transpose((2, 1, 0))))
        assert_same(result.unfuse(1), sr.einsum("lik,kjl->ji", a, b).unfuse(1))
        assert outcomes == [report.TAKEN]

    @on_torch
    @pytest.mark.parametrize("dtype", [float, complex])
    def test_gradients_are_symmrays_own(self, on, dtype):
        a, b = (moved(x, lambda block: on(block).requires_grad_()) for x in operands(fermionic=True, dtype=dtype))

        def gradients():
            c = sr.tensordot(a, b, AXES)
            c *= 2
            loss = sum((block * block + block).real.sum() for block in c.phase_sync().blocks.values())
            found = torch.autograd.grad(loss, [*a.blocks.values(), *b.blocks.values()], allow_unused=True)
            return [x if x is None else x.tolist() for x in found]

        assert switched(gradients) == (gradients(), [report.TAKEN])

    def test_a_call_under_saved_tensor_hooks_is_left_to_torch(self):
        a, b = (moved(x, lambda block: torch.tensor(block, requires_grad=True)) for x in operands())
        with torch.autograd.graph.save_on_cpu():
            assert switched(lambda: sr.tensordot(a, b, AXES))[1] == [reasons.HOOKS]

    def test_what_einfold_cannot_honour_is_handed_back(self):
        a, b = operands()
        assert check_as_stock(a, moved(b, lambda block: 1j * block)) == reasons.TYPE
        assert check_as_stock(*(moved(x, lambda block: block.astype(int)) for x in (a, b))) == reasons.TYPE
        assert check_as_stock(a, moved(b, np.ma.array)) == reasons.NOT_PLAIN
        assert check_as_stock(a, b.copy_with(blocks={})) == reasons.TOO_SMALL
        assert switched(lambda: sr.tensordot(a, a.conj(), 2 * [range(4)]))[1] == [reasons.FORM]
        with np.errstate(over="raise"):
            assert check_as_stock(a, b) == reasons.FLOATING_POINT
        a, b = (moved(x, lambda block: torch.tensor(block).float()) for x in (a, b))
        with torch.autocast("cpu"):
            assert check_as_stock(a, b) == reasons.TYPE

    @pytest.mark.parametrize(
        ("axes", "mode"), [(((0,), (0, 1)), "auto"), (AXES, "quick"), ("ab", "auto"), ((1, 0), None)]
    )
    def test_errors_are_symmrays_own(self, axes, mode):
        a, b = operands()
        with pytest.raises((TypeError, ValueError)) as expected:
            sr.tensordot(a, b, axes, mode=mode)
        with einfold.enable(), pytest.raises(expected.type) as found:
            sr.tensordot(a, b, axes, mode=mode)
        assert str(found.value) == str(expected.value)


def test_only_a_call_that_should_gain_is_taken():
    assert check_as_stock(*operands("Z2")) == reasons.TOO_SMALL
    assert check_as_stock(*operands("Z2", ranks=(2, 2), axes=((1,), (0,)), extent=300), 1) == reasons.NO_FASTER
    index = sr.BlockIndex(dict.fromkeys(range(-3, 4), 2))
    a = sr.U1FermionicArray.from_fill_fn(np.ones, [index.conj(), index.conj(), index, index])
    assert check_as_stock(a, a, 2, mode="blockwise") == report.TAKEN
    assert check_as_stock(a, a, 2, mode="fused") != report.TAKEN
    assert "symmray's fermionic tensordot: " in report.summary()
