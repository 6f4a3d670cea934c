"""The libraries that einfold races on the CPU. Each takes NumPy arrays and makes a contiguous one."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays.dtype_names import dtype_of
from ..cpu.activations import ACTIVATIONS
from ..cpu.target import thread_count
from ..dtypes import DType, float32, is_inexact
from ..testing import Run
from .case import Case
from .machine import Inputs

Peer = Callable[[Case, Inputs], NDArray[Any]]


def _numpy(case: Case, inputs: Inputs) -> NDArray[Any]:
    accumulator = case.problem.accumulator.name
    if case.is_matrix_product and all(x.dtype.kind in "iu" and x.itemsize <= 2 for x in inputs.operands):
        # NumPy has no BLAS for integers, and float64 holds these sums.
        wide = np.einsum(case.equation, *(x.astype(np.float64) for x in inputs.operands), optimize=True)
        result = wide.astype(np.int64)
    else:
        is_widened = case.result_dtype.size > case.dtype.size
        operands = [x.astype(accumulator, copy=False) if is_widened else x for x in inputs.operands]
        result = np.einsum(case.equation, *operands, optimize=True)
    return _finished(case, inputs, result)


def _tblis(case: Case, inputs: Inputs) -> NDArray[Any]:
    import pytblis

    return _finished(case, inputs, pytblis.einsum(case.equation, *inputs.operands))


def _finished(case: Case, inputs: Inputs, result: NDArray[Any]) -> NDArray[Any]:
    result = inputs.finish(result)
    if case.activation:
        result = ACTIVATIONS[case.activation](np.asarray(result, case.problem.scalar.name))
    is_view = np.may_share_memory(result, inputs.operands[0])
    return np.asarray(result).astype(case.result_dtype.name, order="C", copy=is_view)


def _torch(case: Case, inputs: Inputs) -> NDArray[Any]:
    import torch

    from . import torch_peer

    result: NDArray[Any] = torch_peer.bind(case, _mapped(torch.from_numpy, inputs))().numpy()
    return result


_BY_MODULE: dict[str, Peer] = {"numpy": _numpy, "torch": _torch, "pytblis": _tblis}


def installed() -> dict[str, Peer]:
    """Each is given einfold's number of threads. NumPy's BLAS finds that number for itself, by the same rules."""
    peers = {module: peer for module, peer in _BY_MODULE.items() if find_spec(module)}
    for module in peers.keys() - {"numpy"}:
        import_module(module).set_num_threads(thread_count())
    return peers


def takes(peer: Peer, case: Case) -> bool:
    return peer is not _tblis or all(map(is_inexact, case.operand_dtypes))


def bind(peer: Peer, case: Case, inputs: Inputs) -> Run:
    """On most CPUs the peers multiply narrow floats up to a hundred times slower than by way of float32."""
    result = case.result_dtype
    wide = replace(case, dtype=_widened(case.dtype), b_dtype=case.b_dtype and _widened(case.b_dtype))
    wide = replace(wide, out_dtype=_widened(result))

    def widened(array: NDArray[Any]) -> NDArray[Any]:
        return array.astype(_widened(dtype_of(array.dtype)).name, copy=False)

    return lambda: peer(wide, _mapped(widened, inputs)).astype(result.name, copy=False)


def _widened(dtype: DType) -> DType:
    return float32 if dtype.kind == "float" and dtype.size <= 2 else dtype


def _mapped(function: Callable[[NDArray[Any]], Any], inputs: Inputs) -> Inputs:
    operands, *others = inputs
    return Inputs(tuple(map(function, operands)), *(None if x is None else function(x) for x in others))
