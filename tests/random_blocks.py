"""Random Blocks in each way of storing them, each beside the dense NumPy array that it stands for."""

import numpy as np
import pytest
from backends import CUDA, CUPY, NUMPY, TORCH, to_numpy
from sparse_problems import random_structure, small_integers, store, window

from einfold import Blocks, transpose

STORAGES = "listed", "packed", "windows"
SECTIONS = {"i": (2, 0, 1), "j": (1, 3), "k": (2, 1, 1), "l": (1, 2), "m": (3,), "n": (0, 1)}
in_every_library = pytest.mark.parametrize(
    "on",
    [
        pytest.param(NUMPY, id="numpy"),
        pytest.param(TORCH, id="torch"),
        pytest.param(CUDA, id="cuda", marks=pytest.mark.gpu),
        pytest.param(CUPY, id="cupy", marks=pytest.mark.gpu),
    ],
)


def make(labels, on=NUMPY, dtype="float64", *, storage="listed", pattern=0.7, seed=0, sections=SECTIONS):
    """Blocks and their dense tensor. Listed blocks have any strides. NaN lies around those and around windows."""
    rng = np.random.default_rng([seed, *map(ord, labels)])
    sections = [tuple(sections[label]) for label in labels]
    structure = random_structure(rng, sections, pattern)
    stored = store(rng, structure, dtype, "any")
    blocks, dense = dict(zip(map(tuple, structure.keys.tolist()), stored.blocks(), strict=True)), stored.dense()
    if storage == "windows":
        array = np.full(dense.shape, np.nan, dtype, order=rng.choice(["C", "F"]))
        for key, block in blocks.items():
            array[window(sections, key)] = block
        return Blocks.from_dense(on(array), sections, keys=blocks), dense
    shuffled = [[*blocks][place] for place in rng.permutation(len(blocks))]
    listed = Blocks.from_blocks({key: on(blocks[key]) for key in shuffled}, sections, like=on(np.zeros(1, dtype)))
    if storage == "listed":
        return listed, dense
    return listed.with_buffer(on(np.concatenate([np.zeros(0, dtype), *map(np.ravel, blocks.values())]))), dense


def random_view(rng, labels, on, dtype, sections=SECTIONS, *, is_plain=False):
    """Any storage, perhaps permuted; and unless `is_plain`, perhaps scaled or conjugated, in any order."""
    order = rng.permutation(len(labels)) if rng.random() < 0.4 else np.arange(len(labels))
    pattern = ["charges", 0.5, 0.9, 1][rng.integers(4)]
    options = {"storage": rng.choice(STORAGES), "pattern": pattern, "seed": rng.integers(99), "sections": sections}
    x, dense = make([labels[mode] for mode in np.argsort(order)], on, dtype, **options)
    x, dense = transpose(x, order), dense.transpose(order)
    for change in () if is_plain else rng.permutation(5)[:2]:
        if change == 0:
            x, dense = x.conj(), dense.conj()
        elif change == 1:
            x, dense = x.scaled(-2), dense * -2
        elif change == 2:
            factors, dense = {key: small_integers(rng, (), dtype)[()] for key in x}, np.array(dense)
            x = x.scaled(factors)
            for key, factor in factors.items():
                dense[window(x.sections, key)] *= factor
    return x, np.asarray(dense)


def only(keys, dense, sections):
    """The dense tensor with zeros outside these blocks."""
    kept = np.zeros_like(dense)
    for key in keys:
        kept[window(sections, key)] = dense[window(sections, key)]
    return kept


def check(on, x, expected):
    """Reads the blocks one by one, so that it does not rest on `to_dense`."""
    if not isinstance(x, Blocks):
        return on.check(x, expected)
    assert x.shape == expected.shape and str(x.dtype).removeprefix("torch.") == expected.dtype.name
    found = np.zeros_like(expected)
    for key, block in x.items():
        found[window(x.sections, key)] = to_numpy(block)
    np.testing.assert_array_equal(found, expected)
