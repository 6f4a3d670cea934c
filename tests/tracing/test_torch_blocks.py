"""Gradients through Blocks, compared exactly with autograd's on the dense tensors."""

import numpy as np
import pytest
import torch
from backends import TORCH, on_torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_blocks import SECTIONS, STORAGES, check, make
from sparse_problems import random_structure, small_integers, window
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import einfold
from einfold import Blocks, contract, einsum


def tracked(rng, labels, on, dtype, storage, sections=SECTIONS):
    """Leaves, the Blocks made of them, and the dense tensor that torch alone makes of them."""
    sections = [tuple(sections[label]) for label in labels]
    structure = random_structure(rng, sections, 0.8)
    keys, shapes = [*map(tuple, structure.keys.tolist())], structure.extents.tolist()

    def leaf(shape):
        return on(small_integers(rng, shape, dtype)).requires_grad_()

    dense = on(np.zeros([*map(sum, sections)], dtype))
    empty = Blocks.from_dense(dense, sections, keys=keys)
    if storage == "windows":
        leaves = [leaf(dense.shape)]
        x, blocks = Blocks.from_dense(*leaves, sections, keys=keys), [leaves[0][window(sections, key)] for key in keys]
    elif storage == "packed":
        leaves = [leaf([structure.sizes.sum()])]
        parts = (leaves[0][start:end] for start, end in zip(structure.starts, structure.starts[1:], strict=False))
        x, blocks = empty.with_buffer(*leaves), [*map(torch.reshape, parts, shapes)]
    else:
        leaves = blocks = [*map(leaf, shapes)]
        x = Blocks.from_blocks(dict(zip(keys, blocks, strict=True)), sections, like=dense)
    dense = dense.clone()
    for key, block in zip(keys, blocks, strict=True):
        dense[(*window(sections, key), ...)] = block
    return leaves, x, dense


def tracked_view(rng, labels, on, dtypes, sections):
    leaves, x, dense = tracked(rng, labels[::-1], on, rng.choice(dtypes), rng.choice(STORAGES), sections)
    x, dense = einfold.transpose(x), dense.permute([*range(len(labels))][::-1])
    for change in rng.permutation(5)[:3]:
        if change == 0:
            x, dense = x.conj(), dense.conj()
        elif change == 1:
            number = small_integers(rng, (), dtypes[-1]).item()
            x, dense = x.scaled(number), dense * number
        elif change == 2:
            factors, weights = (
                {key: small_integers(rng, (), dtypes[-1]).item() for key in x},
                np.ones(x.shape, dtypes[-1]),
            )
            for key, factor in factors.items():
                weights[window(x.sections, key)] = factor
            x, dense = x.scaled(factors), dense * on(weights)
    return leaves, x, dense


def gradients(loss, leaves):
    if not loss.requires_grad:
        return [*map(torch.zeros_like, leaves)]
    return torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)


def squared(tensor):
    return (tensor * tensor.conj()).real.sum()


@on_torch
@pytest.mark.parametrize("dtypes", [["float64"], ["float64", "complex128"]], ids="+".join)
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32))
def test_first_and_second_derivatives_agree_with_the_dense_ones(on, dtypes, seed):
    rng = np.random.default_rng(seed)
    sections = {label: rng.choice([0, 1, 1, 1, 2, 2], rng.integers(1, 3)).tolist() for label in "ijkl"}
    terms = ["".join(rng.choice([*sections], rng.integers(0, 4))) for _ in range(rng.choice([1, 2, 2, 3]))]
    output = "".join(label for label in rng.permutation(sorted(set("".join(terms)))) if rng.random() < 0.6)
    subscripts, alpha, beta = f"{','.join(terms)}->{output}", *small_integers(rng, (2,), dtypes[-1]).tolist()
    leaves, (*operands, c), dense = zip(
        *(tracked_view(rng, x, on, dtypes, sections) for x in (*terms, output)), strict=True
    )
    leaves, (*dense, dense_c) = (
        [*(x for each in leaves for x in each)],
        [x.to(getattr(torch, dtypes[-1])) for x in dense],
    )
    if len(terms) > 1 and rng.random() < 0.3:
        operands[0] = dense[0]

    result = contract(subscripts, *operands, c=c, alpha=alpha, beta=beta)
    expected = alpha * torch.einsum(subscripts, *dense) + beta * dense_c
    losses = [squared(result.to_dense() if output else result), squared(expected)]
    for _ in range(2):
        ours, theirs = (gradients(loss, leaves) for loss in losses)
        torch.testing.assert_close(ours, theirs, rtol=1e-14, atol=0)
        losses = [sum((x.real.sum() for x in each), torch.zeros(())) for each in (ours, theirs)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradcheck(dtype):
    torch.manual_seed(0)
    shapes = (1, 1), (2, 2), (3, 3)

    def function(first, second, dense):
        x = Blocks.from_blocks({(0, 0): first, (1, 1): second.T}, [(1, 2)] * 2, factors={(1, 1): -1})
        y = contract("ik,kj->ij", x, Blocks.from_dense(dense, x.sections), x, conj_a=True, alpha=0.5)
        return y.buffer, y[1, 0], y.scaled(3).values()[1], einsum("ii", y)

    arguments = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(function, arguments, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, arguments, fast_mode=True)


@pytest.mark.parametrize("storage", STORAGES)
def test_checkpoints_and_saved_tensor_hooks(storage):
    leaves, x, dense = tracked(np.random.default_rng(0), "kk", TORCH, "float64", storage)
    expected = gradients(torch.trace(dense @ dense @ dense), leaves)

    def cubed():
        return einsum("ij,jk,ki", x, x, x)

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        hooked = cubed()
    for loss in hooked, checkpoint(cubed, use_reentrant=False):
        torch.testing.assert_close(torch.autograd.grad(loss, leaves), expected, rtol=0, atol=0)


def test_an_optimiser_steps_the_same_blocks_again_and_again():
    x, dense = make("ij", TORCH, storage="packed")
    optimiser = torch.optim.SGD([x.buffer.requires_grad_()], lr=0.25)
    for _ in range(2):
        optimiser.zero_grad()
        einsum("ij,ij", x, x).backward()
        optimiser.step()
    with torch.no_grad():
        check(TORCH, x, dense / 4)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_write_to_a_saved_operand_is_noticed(storage):
    _, x, _ = tracked(np.random.default_rng(0), "ij", TORCH, "float64", storage)
    y, _ = make("ij", TORCH, storage=storage)
    loss = einsum("ij,ij", x, y)
    contract("ij->ij", y.copy(), alpha=2, out=y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_one_block_may_come_to_need_a_gradient_after_it_is_wrapped():
    x, y = (Blocks.from_blocks({(i,): torch.ones(2) for i in range(3)}, [(2, 2, 2)]) for _ in "xy")
    x[1].requires_grad_()
    assert torch.autograd.grad(einsum("i,i", x, x), x[1])[0].tolist() == [2, 2]
    assert [einsum("i,i", y, y) for _ in range(2)] == [6, 6]
    y[2].mul_(weight := torch.tensor(3.0, requires_grad=True))
    assert torch.autograd.grad(einsum("i,i", y, y), weight)[0] == 12


def test_what_cannot_be_differentiated_is_refused():
    (_, x, _), (y, _) = tracked(np.random.default_rng(0), "ij", TORCH, "float64", "listed"), make("ij", TORCH)
    with pytest.raises(ValueError, match="a call with out cannot be differentiated"):
        einsum("ij->ij", x, out=y)
    with pytest.raises(ValueError, match="of out requires grad"):
        einsum("ij->ij", y, out=x)
    with pytest.raises(ValueError, match="a call with out cannot be differentiated"):
        einsum("ij->ij", x, out=torch.zeros(3, 4, dtype=torch.complex128))
    flat = y.copy().buffer
    with forward_ad.dual_level(), pytest.raises(TypeError, match="no forward-mode"):
        y.with_buffer(forward_ad.make_dual(flat, flat)).copy()
    with pytest.raises(TypeError, match="no memory of its own"):
        torch.vmap(lambda row: y.with_buffer(row).to_dense())(flat[None])
    with pytest.raises(TypeError, match="transforms"):
        torch.func.grad(lambda number: einsum("ij->", y) * number)(torch.ones(()))


def test_torch_compile_breaks_its_graph_at_blocks():
    x, dense = make("kk", TORCH, storage="packed")

    def function(flat, matrix):
        y = x.with_buffer(flat * 2)
        z = Blocks.from_blocks(dict(einsum("ik,kj->ij", y, y.conj()).items()), y.sections)
        return einsum("ik,kj->ij", matrix + 1, z.scaled(-1)).to_dense() + 1

    compiled, flat = torch.compile(function, backend="aot_eager"), x.buffer.clone().requires_grad_()
    for _ in range(2):
        result = compiled(flat, torch.zeros(2, 4, dtype=torch.float64))
        TORCH.check(result.detach(), 1 - 4 * np.ones((2, 4)) @ dense @ dense)
    expected = function(flat, torch.zeros(2, 4, dtype=torch.float64))
    assert torch.equal(*(torch.autograd.grad(each.sum(), flat)[0] for each in (result, expected)))
