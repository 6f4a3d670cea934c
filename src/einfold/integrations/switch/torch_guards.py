"""The guards of torch's functions.

`torch.einsum` and `torch.tensordot` first serve `__torch_function__` and read their arguments, and then call a builtin
of the same name in `torch._VF`. Only those builtins are replaced, so fx, compilers and subclasses meet what they know.
"""

import marshal
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from einfold.arrays.torch_private import (
    BUILTINS,
    DUAL_LEVEL,
    FORWARD_AD,
    are_transforms_active,
    einsum_along_path,
    has_saved_tensor_hooks,
    is_any_autocast_enabled,
    is_tracing,
    outside_dynamo,
    register_script_builtin,
)
from einfold.arrays.torch_tensors import PLAIN_TYPES, TORCH, autocast_dtype, can_run_directly
from einfold.core.forks import delays_fork

from . import reasons, report
from .guard import Replacement
from .matrix_products import FEWEST_ELEMENTS

_einsum_calls, _tensordot_calls = report.calls["torch.einsum"], report.calls["torch.tensordot"]
_torchs_tensordot = BUILTINS.tensordot


@outside_dynamo
def _einsum(equation: Any, operands: Any, *, path: Any = None) -> Any:
    outcome = _offer(equation, operands, path) if type(equation) is str else reasons.FORM
    if type(outcome) is not str:
        _einsum_calls[report.TAKEN] += 1
        return outcome
    _einsum_calls[outcome] += 1
    return einsum_along_path(equation, operands) if path is None else einsum_along_path(equation, operands, path=path)


@outside_dynamo
def _tensordot(a: Any, b: Any, dims_a: Any, dims_b: Any, **out: Any) -> Any:
    outcome = reasons.OPTIONS if out else _offer((dims_a, dims_b), (a, b), None)
    if type(outcome) is not str:
        _tensordot_calls[report.TAKEN] += 1
        return outcome
    _tensordot_calls[outcome] += 1
    return _torchs_tensordot(a, b, dims_a, dims_b, **out)


def _offer(written: Any, operands: Sequence[Any], path: Any) -> Tensor | str:
    """The result, or the reason to hand the call back."""
    if is_tracing():
        return reasons.WATCHED
    elements = 0
    for x in operands:
        if type(x) not in PLAIN_TYPES:
            return reasons.NOT_PLAIN
        elements += x.numel()
    if elements < FEWEST_ELEMENTS:
        return reasons.TOO_SMALL
    try:
        if type(written) is tuple:
            written = marshal.dumps(written, 2)  # the quickest key for lists, and one that tells 1 from 1.0
        autocast = autocast_dtype(x.device.type) if is_any_autocast_enabled() else None
        call = [written, path and tuple(path), is_grad_enabled(), autocast, x.is_cuda and TORCH.allows_tf32()]
        for x in operands:
            call += x.shape, x.stride(), x.dtype, x.device, x.requires_grad
        products = decision(*call)
    except Exception:  # such as a nested tensor, which has no shape
        return reasons.NOT_PLAIN
    if type(products) is str:
        return products
    if reason := products.failure or obstacle(operands):
        return reason
    try:
        result: Tensor = products.run(operands)
    except MemoryError:
        return reasons.MEMORY
    except Exception as error:  # such as a missing compiler: torch can still run it
        products.failure = reason = reasons.failure(error)
        return reason
    return result


@lru_cache(4096)
@delays_fork
def decision(*call: Any) -> Any:
    from .torch_decisions import decide

    return decide(*call)


def obstacle(operands: Sequence[Tensor]) -> str | None:
    # A checkpoint matches what its recomputation saves to what its forward pass saved, by position alone. Both run
    # under hooks, so if torch gets every such call, it does not matter whether the switch is on for either.
    if has_saved_tensor_hooks():
        return reasons.HOOKS
    if are_transforms_active() or FORWARD_AD[DUAL_LEVEL] >= 0:
        return reasons.WATCHED
    for x in operands:
        if x.layout != torch.strided or any(getattr(x, "names", ())) or (x.is_inference() and is_grad_enabled()):
            return reasons.NOT_PLAIN
    return None if can_run_directly(operands) else reasons.WATCHED


class _Builtin:
    def __init__(self, name: str, guard: Callable[..., Any]) -> None:
        self._name, self._guard = name, guard
        register_script_builtin(guard, f"aten::{name}")  # TorchScript compiles the source of torch.tensordot

    def install(self) -> None:
        setattr(BUILTINS, self._name, self._guard)

    def remove(self) -> None:
        delattr(BUILTINS, self._name)  # the module finds the original by `__getattr__`


GUARDS: list[Replacement] = [_Builtin("einsum", _einsum), _Builtin("tensordot", _tensordot)]
