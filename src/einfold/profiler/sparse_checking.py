"""A block-sparse case's data, einfold's call on it, and the check of every element of the result."""

import math
from collections.abc import Callable, Iterable
from functools import partial

from einfold.arrays import Array
from einfold.blocks import Blocks
from einfold.core import dtypes
from einfold.core.dtypes import DType
from einfold.functions import einsum
from einfold.testing import compare, fill_normal, tolerances

from .checking import Verdict
from .machine import Machine
from .pair_loop import Operands, pairs_of
from .sparse_case import Key, SparseCase


def random_operands(machine: Machine, case: SparseCase) -> Operands:
    """Each block is an array of its own, as in the programs that loop over them."""

    def blocks(term: str, keys: Iterable[Key], seed: int) -> dict[Key, Array]:
        flat, views = _zeros(machine, case, term, keys, case.dtype)
        fill_normal(flat, seed=seed)
        copies = {key: machine.empty(tuple(view.shape), case.dtype) for key, view in views.items()}
        for key, copy in copies.items():
            copy[...] = views[key]
        return copies

    return blocks(case.terms[0], case.a_blocks, seed=0), blocks(case.terms[1], case.b_blocks, seed=1)


def as_blocks(case: SparseCase, operands: Operands) -> list[Blocks]:
    return list(map(Blocks.from_blocks, operands, map(case.sections_of, case.terms)))


def einfold_call(case: SparseCase, operands: Operands) -> Callable[..., Blocks]:
    return partial(einsum, case.equation, *as_blocks(case, operands))


def check(machine: Machine, case: SparseCase, operands: Operands, run: Callable[..., Blocks]) -> Verdict:
    """A new result, and then one that is written over NaN, so that an element left unwritten fails."""
    keys, expected = _reference(machine, case, operands)
    result = run()
    if differing := set(keys).symmetric_difference(result.keys()):
        block = min(differing)
        return Verdict(f"Block {block} is missing." if block in keys else f"No pair reaches block {block}.")
    rtol, atol = tolerances(case.dtype, int(case.problem.sizes["k"].max()))
    comparison = compare(result.buffer, expected, rtol=rtol, atol=atol)
    if comparison.passed:
        result.buffer[...] = math.nan
        run(out=result)
        comparison = compare(result.buffer, expected, rtol=rtol, atol=atol)
    return Verdict.of(comparison)


def _reference(machine: Machine, case: SparseCase, operands: Operands) -> tuple[list[Key], Array]:
    """The result's keys, and its buffer in double precision."""
    wide, pairs = dtypes.widest_float(case.dtype), list(pairs_of(case))
    a, b = ({key: machine.convert(block, wide) for key, block in blocks.items()} for blocks in operands)
    keys = sorted({key for _, _, key in pairs})
    flat, views = _zeros(machine, case, case.terms[-1], keys, wide)
    for of_a, of_b, key in pairs:
        views[key] += machine.einsum(case.equation, a[of_a], b[of_b])
    return keys, flat


def _zeros(
    machine: Machine, case: SparseCase, term: str, keys: Iterable[Key], dtype: DType
) -> tuple[Array, dict[Key, Array]]:
    """A flat array, and the blocks that are its consecutive parts."""
    shapes = {key: [case.sections[label][index] for label, index in zip(term, key, strict=True)] for key in keys}
    flat, views, start = machine.full((sum(map(math.prod, shapes.values())),), 0, dtype), {}, 0
    for key, shape in shapes.items():
        end = start + math.prod(shape)
        views[key], start = flat[start:end].reshape(shape), end
    return flat, views
