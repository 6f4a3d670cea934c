"""The guards of `tensordot` on symmray's block-sparse arrays, which `symmray.einsum`, cotengra and quimb call too."""

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from symmray import AbelianArray, FermionicArray
from symmray.bosonic_common import BosonicCommon
from symmray.fermionic_common import FermionicCommon
from symmray.sparse.sparse_array_common import get_default_tensordot_mode

from einfold.core.forks import delays_fork

from . import reasons
from .guard import Guard, Replacement
from .numpy_calls import hidden_from_dynamo, seems_to_overflow, watches_errors
from .symmray_products import Matching, Product, Work


class Rates(NamedTuple):
    """Seconds for one kind of block. `benchmarks/symmray_switch.py` checks them."""

    product: float  # for each of symmray's calls of the library's product
    copy: float  # for each block that it copies
    copied_byte: float
    own_call: float  # einfold's
    own_block: float
    own_flop: float  # what einfold may lose to the library's GEMM
    least_saving: float  # of one call. Planning takes a few times this, which a call repays by being repeated.


# The first two are fitted to one core of an AMD EPYC. The last is fitted to an H100's host, whose calls take the time.
RATES = {
    "numpy": Rates(10e-6, 3.3e-6, 0.45e-9, 400e-6, 3.5e-6, 2e-12, 1e-3),
    "torch": Rates(18e-6, 10e-6, 0.45e-9, 500e-6, 6.5e-6, 2e-12, 1e-3),
    "gpu": Rates(25e-6, 22e-6, 1e-12, 350e-6, 5.5e-6, 2e-15, 500e-6),
}
# Calls below both of these are handed back at once, with no estimate. The elements are those of the dense arrays.
FEWEST_BLOCKS, FEWEST_ELEMENTS = 32, 1 << 17
_LEAST_SAVING_A_BLOCK = 1e-6  # planning grows with their number
_CAPACITY = 1 << 18  # blocks, in all the decisions that are kept
_TYPES = {"float32", "float64", "complex64", "complex128"}


class _Decisions(dict[Hashable, Product | str]):
    blocks = 0


decisions = _Decisions()


def _abelian(self: Any, other: Any, axes: Any, mode: Any, preserve_array: Any) -> Any:
    return _offer(self, other, axes, mode)


def _fermionic(self: Any, other: Any, axes: Any, preserve_array: Any, kwargs: dict[str, Any]) -> Any:
    return _offer(self, other, axes, kwargs.get("mode", "auto")) if kwargs.keys() <= {"mode"} else reasons.OPTIONS


def _offer(a: Any, b: Any, axes: Any, mode: Any) -> Any:
    if type(a) is not type(b) or not isinstance(a, AbelianArray | FermionicArray):
        return reasons.NOT_PLAIN
    if len(a.blocks) + len(b.blocks) < FEWEST_BLOCKS and a.size + b.size < FEWEST_ELEMENTS:
        return reasons.TOO_SMALL
    return _take(a, b, axes, get_default_tensordot_mode() if mode is None else mode)


@hidden_from_dynamo
def _take(a: Any, b: Any, axes: Any, mode: Any) -> Any:
    blocks = [*a.blocks.values(), *b.blocks.values()]
    if not (kind := _kind_of(blocks)):
        return reasons.NOT_PLAIN
    records = kind != "numpy" and _records_gradients(blocks)
    try:
        axes = axes if type(axes) is int else tuple(map(tuple, axes))
        key: Any = type(a), a.symmetry, b.symmetry, axes, mode, kind, blocks[0].dtype, records, _sectors(a), _sectors(b)
        product = decisions.get(key) or _decide_anew(key, a, b, axes, mode, RATES[kind], records)
    except TypeError:  # the axes are no lists, or an argument has no hash
        return reasons.FORM
    if isinstance(product, str):
        return product
    if reason := _obstacle(blocks):
        return reason
    try:
        array, result = product(a, b)
    except MemoryError:
        return reasons.MEMORY
    except Exception as error:  # symmray either manages, or raises its own
        return reasons.failure(error)
    return reasons.FLOATING_POINT if kind == "numpy" and seems_to_overflow(result.buffer, blocks) else array


def _sectors(array: Any) -> Hashable:
    return tuple(array.blocks), *[(index.dual, *index.chargemap.items()) for index in array.indices]


def _kind_of(blocks: list[Any]) -> str | None:
    """The key of their rates, if they are plain arrays of one library."""
    types, torch, cupy = set(map(type, blocks)), sys.modules.get("torch"), sys.modules.get("cupy")
    if types == {np.ndarray}:
        return "numpy"
    if torch and types and types <= {torch.Tensor, torch.nn.Parameter}:
        return "gpu" if blocks[0].is_cuda else "torch"
    return "gpu" if cupy and types == {cupy.ndarray} else None


def _records_gradients(blocks: list[Any]) -> bool:
    is_torch = hasattr(blocks[0], "requires_grad")
    return is_torch and sys.modules["torch"].is_grad_enabled() and any(block.requires_grad for block in blocks)


@delays_fork
def _decide_anew(key: Hashable, a: Any, b: Any, axes: Any, mode: Any, rates: Rates, records: bool) -> Product | str:
    decided = _decide(a, b, axes, mode, rates, records)
    if decisions.blocks > _CAPACITY:
        decisions.clear()
        decisions.blocks = 0
    decisions[key] = decided
    decisions.blocks += decided.blocks if isinstance(decided, Product) else len(a.blocks) + len(b.blocks)
    return decided


def _decide(a: Any, b: Any, axes: Any, mode: Any, rates: Rates, records: bool) -> Product | str:
    if mode not in ("auto", "fused", "blockwise"):
        return reasons.OPTIONS
    if not (a.blocks and b.blocks):
        return reasons.TOO_SMALL
    dtype = a.get_any_array().dtype
    if (name := str(dtype).removeprefix("torch.")) not in _TYPES:
        return reasons.TYPE
    try:
        matching = Matching(a, b, axes, mode)
        saving = _saving(work := matching.work(), rates, np.dtype(name), records)
        if saving < rates.least_saving + work.blocks * _LEAST_SAVING_A_BLOCK:
            return reasons.TOO_SMALL if saving > 0 else reasons.NO_FASTER
        return Product(a, b, matching)
    except Exception:  # symmray either manages, or raises its own
        return reasons.FORM


def _saving(work: Work, rates: Rates, dtype: np.dtype[Any], records: bool) -> float:
    """symmray cuts out a block as quickly as einfold does, but must then copy the block's gradient."""
    theirs = work.products * rates.product + work.copies * rates.copy
    theirs += work.copied_elements * dtype.itemsize * rates.copied_byte
    theirs += work.cuts * (rates.copy if records else rates.own_block)
    flops = work.terms * (8 if dtype.kind == "c" else 2)
    ours = rates.own_call + work.blocks * rates.own_block + flops * rates.own_flop
    return (theirs - ours) * (3 if records else 1)


def _obstacle(blocks: list[Any]) -> str | None:
    """A reason to hand the call back that is not part of its decision."""
    first = blocks[0]
    if len({block.dtype for block in blocks}) > 1:
        return reasons.TYPE
    if type(first) is np.ndarray:
        return reasons.FLOATING_POINT if watches_errors() else None
    if hasattr(first, "requires_grad"):
        return _torch_obstacle(blocks)
    is_current = first.device.id == sys.modules["cupy"].cuda.runtime.getDevice()
    return None if is_current and first.device.compute_capability == "90" else reasons.DEVICE


def _torch_obstacle(blocks: list[Any]) -> str | None:
    from einfold.arrays.torch_private import is_any_autocast_enabled

    from .torch_decisions import rates_of
    from .torch_guards import obstacle

    if not rates_of(blocks[0].device):
        return reasons.DEVICE
    return reasons.TYPE if is_any_autocast_enabled() else obstacle(blocks)


GUARDS: list[Replacement] = [
    Guard("symmray's abelian tensordot", BosonicCommon.tensordot, _abelian),
    Guard("symmray's fermionic tensordot", FermionicCommon.tensordot, _fermionic),
]
