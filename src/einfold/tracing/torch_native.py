"""An Operation in torch's own operators, for the tools that know only those."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from itertools import chain
from string import ascii_letters
from typing import Any, NamedTuple

import torch
from torch import Tensor

from einfold.arrays import Spec
from einfold.arrays.torch_private import (
    dispatch_mode_count,
    einsum_along_path,
    is_compiling,
    is_counting_flops,
    is_exporting,
    is_functionalizing,
    is_selecting_checkpoints,
    is_tracing,
    untracked_view,
)
from einfold.arrays.torch_tensors import ACTIVATIONS, TORCH, autocast_dtype
from einfold.core import dtypes
from einfold.frontend.contraction import parse_call
from einfold.frontend.dispatch import CAPACITY
from einfold.frontend.request import UNSCALED, Number, Scaling, read_scalars

from .operation import Operation

_SINGLE = dtypes.float32, dtypes.complex64
_INTEGERS = dtypes.int32, dtypes.int64  # torch multiplies these on the CPU, and wraps as einfold does


class Native(NamedTuple):
    """How torch computes an operation, at no lower precision than einfold's."""

    operation: Operation
    equation: str
    factor: torch.dtype
    scalar: torch.dtype
    is_equivalent: bool  # whether it widens no product, and ignores no option

    def evaluate(self, tensors: Sequence[Tensor], alpha: Number, beta: Number) -> Any:
        request, result, epilogue, *_ = self.operation
        count, device = len(self.operation.inputs), tensors[0].device.type
        operands = [_cast(tensor, self.factor) for tensor in tensors[:count]]
        for index in request.conjugated:
            operands[index] = operands[index].conj()
        path = [*chain(*request.optimize)] if count > 2 and request.optimize is not True else None
        with torch.autocast(device, enabled=False) if autocast_dtype(device) else nullcontext():
            value = _cast(einsum_along_path(self.equation, operands, path=path), self.scalar)
            if alpha != 1:
                value = alpha * value
            inputs = {role: _cast(tensor, self.scalar) for role, tensor in zip(epilogue, tensors[count:], strict=True)}
            addend = inputs.pop("c", None)
            for scale in inputs.values():
                value = value * scale
            if addend is not None:
                value = value + (addend if beta == 1 else beta * addend)
            if request.activation:
                value = ACTIVATIONS[request.activation](value)
        value = _cast(value, getattr(torch, result))
        if count == 1:
            return value.clone(memory_format=torch.contiguous_format)
        value = value.contiguous()
        # An autograd function may be around this call, and a view that one returns cannot be written to.
        return value if is_tracing() or is_exporting() else untracked_view(value, value.shape)


def native_for_tool(operation: Operation, tensors: Sequence[Tensor], alpha: Number, beta: Number) -> Native | None:
    """None unless a tool is watching that is better served by it than by einfold's operator."""
    is_watched = dispatch_mode_count() or is_tracing() or is_exporting()
    if not (is_watched or is_functionalizing()) or (is_compiling() and not is_selecting_checkpoints()):
        return None
    native = native_of(operation, tensors, alpha, beta)
    return native if native and (native.is_equivalent or _knows_only_torchs_operators()) else None


def native_of(operation: Operation, tensors: Sequence[Tensor], alpha: Number, beta: Number) -> Native | None:
    """None for Groups and Scales, or if torch has too few letters for the labels, or cannot compute in the types."""
    if operation.has_groups_or_scales:
        return None
    _, _, scaling = read_scalars(alpha, beta, "c" in operation.epilogue)
    is_cuda = tensors[0].is_cuda
    return _native(operation, tuple(x.dtype for x in tensors), scaling, is_cuda, is_cuda and TORCH.allows_tf32())


def _knows_only_torchs_operators() -> bool:
    return bool(is_functionalizing() or is_counting_flops() or torch.onnx.is_in_onnx_export())


@lru_cache(CAPACITY)
def _native(
    operation: Operation, given: tuple[torch.dtype, ...], scaling: Scaling, is_cuda: bool, has_tf32: bool
) -> Native | None:
    request, result, count = operation.request, dtypes.BY_NAME[operation.result], len(operation.inputs)
    # A mode that is broadcast gets its label back, so that a traced graph still holds when its extent is not 1.
    terms = [[label.partition(":")[0] for label in term] for term in (*operation.inputs, operation.output)]
    labels = dict.fromkeys(chain(*terms))
    if len(labels) > len(ascii_letters):
        return None
    letters = dict(zip(labels, ascii_letters, strict=False))
    *inputs, output = ("".join(map(letters.__getitem__, term)) for term in terms)

    ranks = [*map(len, operation.inputs), *[0] * len(operation.epilogue)]
    specs = [Spec((1,) * rank, dtype) for rank, dtype in zip(ranks, given, strict=True)]
    types = parse_call(operation.describe(TORCH, specs, scaling)).types
    factor, scalar, operands = types.accumulator, types.scalar, {spec.dtype for spec in specs[:count]}
    if not dtypes.is_inexact(factor) and (is_cuda or factor not in _INTEGERS):
        return None
    if dtypes.is_fp8(result) or not (dtypes.is_inexact(result) or {scalar, result} <= set(_INTEGERS)):
        return None

    is_bare = scaling == UNSCALED and not (operation.epilogue or request.activation)
    if is_bare and operands == {result} and result.size == 2 and factor == dtypes.float32:
        factor = scalar = result  # torch too sums these in float32
    names_precision = is_cuda and factor in _SINGLE and request.precision is not None
    if names_precision and has_tf32 and request.precision == "highest":
        factor = dtypes.float64 if factor == dtypes.float32 else dtypes.complex128
    has_options = names_precision or (request.config, request.max_bytes, operation.workspace_limit) != (None,) * 3
    # torch's plain sums make int64, which its products then refuse beside an int32.
    in_torch = torch.int64 if factor in _INTEGERS else getattr(torch, factor.name), getattr(torch, scalar.name)
    return Native(operation, f"{','.join(inputs)}->{output}", *in_torch, factor in operands and not has_options)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A graph would record even a cast that does nothing, and so tie itself to the type."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
