"""The rules of `derivatives` for an operation on torch tensors that has Groups or Scales.

A grouped product is linear in each operand, and each transpose is a grouped product over the same runs. A Scale that
has only its own operand's labels is one more factor, and stays with that operand in the other's transpose.
"""

from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from einfold.arrays import Spec
from einfold.core.dtypes import BY_NAME, accumulator_for, is_fp8
from einfold.core.interop import dtype_of
from einfold.core.problem import SCALES, Role
from einfold.frontend.contraction import parse_call
from einfold.frontend.dispatch import CAPACITY
from einfold.frontend.loading import ArrayFunction
from einfold.frontend.request import Number, Request, Scaling
from einfold.frontend.scales import term_scales

from . import derivatives
from .derivatives import Input, Transpose, apply_transpose, cotangent_of_addend, meeting_type, transpose_to
from .operation import Framework, Operation
from .torch_rows import gather, scatter_add
from .torch_runs import by_row, reached, reached_by_rows, varies_by_group
from .torch_scales import block_sums, spread


def decomposed(framework: Framework, operation: Operation, specs: Sequence[Spec], scaling: Scaling) -> ArrayFunction:
    """The Scales of the terms stay in a product of two operands. torch applies the others, and the activation."""
    call, equation, types, _, _ = parse_call(operation.describe(framework.library, specs, scaling))
    request, count, of_terms = operation.request, len(operation.inputs), term_scales(call, equation)
    of_result = [role for role in SCALES if role in operation.epilogue and role not in of_terms]
    is_widened = bool(of_result or request.activation or count == 1)
    if not (is_widened or request.conjugated):
        return partial(framework.apply, operation)

    wide = types.scalar.name
    fused: list[Role] = ["c"] if "c" in operation.epilogue and not of_result else []
    product = _with_epilogue(operation, [*fused, *of_terms] if count > 1 else fused)
    product = product._replace(request=product.request._replace(conj_a=False, conj_b=False, conj=(), activation=None))
    if is_widened:  # as in the kernel, nothing is rounded before the end
        cotangent = operation.result if BY_NAME[operation.result].size == 2 else None
        product = product._replace(request=product.request._replace(out_dtype=wide), result=wide, cotangent=cotangent)
    multiply: ArrayFunction = partial(framework.apply, product)
    if count > 2:
        taken = _taken(product, specs[:count], operation.extras(specs))
        described = product.describe(framework.library, taken, (scaling[0], scaling[1] if fused else None))
        multiply = derivatives.decomposed(framework, product, described)

    def run(tensors: tuple[Tensor, ...], alpha: Number, beta: Number) -> Any:
        operands = [x.conj() if index in request.conjugated else x for index, x in enumerate(tensors[:count])]
        extras = operation.extras(tensors)
        if count == 1 and of_terms:
            scale = _over_operand(operation, 0, framework.cast(extras["scale_a"], wide), operands[0].shape)
            operands[0] = framework.cast(operands[0], wide) * scale
        value = multiply(_taken(product, operands, extras), alpha, beta if fused else 0)
        for role in of_result:
            value = value * _over_result(operation, role, framework.cast(extras[role], wide), tensors)
            if request.groups:  # no scale matters outside the runs, not even NaN
                extent = dict(operation.modes(tensors))[request.groups[0]]
                is_reached = reached(operation, operation.output, extras["runs"], extent, value.device)
                value = torch.where(is_reached, value, 0)
        if "c" in extras and not fused:
            addend = _over_result(operation, "c", framework.cast(extras["c"], wide), tensors)
            value = value + (addend if beta == 1 else beta * addend)
        if request.activation:
            value = framework.activations[request.activation](value)
        return framework.cast(value, operation.result)

    return run


def _with_epilogue(operation: Operation, roles: Sequence[Role]) -> Operation:
    given = operation.request.scales or (None, None)
    scales = tuple(scale if role in roles else None for role, scale in zip(SCALES, given, strict=True))
    request = operation.request._replace(scales=scales if any(scales) else None)
    return operation._replace(request=request, epilogue=tuple(roles))


def _taken(operation: Operation, operands: Sequence[Any], extras: dict[str, Any]) -> tuple[Any, ...]:
    return *operands, *map(extras.__getitem__, operation.epilogue + operation.indices)


def _over_operand(operation: Operation, index: int, values: Tensor, shape: Sequence[Any]) -> Tensor:
    """That operand's Scale as an array that broadcasts against it."""
    scale = operation.scale(SCALES[index])
    assert scale
    return spread(values, *scale, operation.inputs[index], shape)


def _over_result(operation: Operation, role: Role, x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """c or a scale, or its tangent, as an array that broadcasts against the result."""
    (label, by, _), term = operation.request.groups or ("", "", False), operation.output
    extents, extras = dict(operation.modes(tensors)), operation.extras(tensors)
    if scale := operation.scale(role):
        term = (by, *term) if by and by not in term else term
        shape, index = [extents[each] for each in term], SCALES.index(role)
        is_gathered = index == operation.gathered and label in scale[0]
        if is_gathered:
            shape[term.index(label)] = tensors[index].shape[operation.inputs[index].index(label)]
        x = spread(x, *scale, term, shape)
        if is_gathered and x.shape[term.index(label)] != 1:
            x = gather(x, term.index(label), extras["rows"])
    if x.ndim <= len(operation.output):
        return x
    is_by_group = varies_by_group(operation, x.shape, extras["runs"])
    return by_row(operation, x, extras["runs"], extents[label]) if is_by_group else x[0]


def tangent_of_result(
    framework: Framework,
    operation: Operation,
    tensors: Sequence[Tensor],
    tangents: Sequence[Tensor | None],
    alpha: Number,
    beta: Number,
) -> Any:
    """There is a tangent for each tensor. One that is zero is None, but not all are."""
    count, parts = len(operation.inputs), []
    product = _with_epilogue(operation, [role for role in operation.epilogue if role != "c"])
    for index, tangent in enumerate(tangents):
        if tangent is None or index >= count + len(operation.epilogue):
            continue
        if index == count and "c" in operation.epilogue:
            addend = framework.cast(tangent, meeting_type(operation.result, tangent.dtype))
            addend = framework.cast(beta * _over_result(operation, "c", addend, tensors), operation.result)
            parts.append(framework.broadcast(addend, operation.result_shape(tensors)))
        else:
            moved = [*tensors[:index], tangent, *tensors[index + 1 :]]
            parts.append(framework.apply(product, _taken(product, moved[:count], operation.extras(moved)), alpha, 0))
    return reduce(add, parts)


def needed_for_cotangents(operation: Operation, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> list[Any]:
    """The tensors, with None for each that need not be saved. A factor is needed only for the others' cotangents."""
    end, addend = len(tensors) - len(operation.indices), 2 if "c" in operation.epilogue else None
    count = sum(wanted[index] for index in range(end) if index != addend)
    factors = [tensors[index] if index != addend and count > wanted[index] else None for index in range(end)]
    return [*factors, *tensors[end:]]


def cotangents_of_inputs(
    framework: Framework,
    operation: Operation,
    tensors: Sequence[Any],
    targets: Sequence[Input | None],
    cotangent: Tensor | None,
    alpha: Number,
    beta: Number,
) -> list[Tensor | None]:
    """The transpose, with nothing conjugated, for each tensor. It is None where the target is."""
    found: dict[Any, Tensor] = {}
    wanted = operation.extras(targets)
    if cotangent is not None:
        narrow = framework.cast(cotangent, operation.cotangent) if operation.cotangent else cotangent
        for index, role in enumerate(SCALES):
            if role in wanted and (targets[index] or wanted[role]):
                found |= _of_scaled_operand(framework, operation, index, tensors, targets, narrow, alpha)
            elif target := targets[index]:
                found[index] = _of_operand(framework, operation, index, tensors, target, narrow, alpha)
        if target := wanted.get("c"):
            found["c"] = _of_addend(framework, operation, operation.extras(tensors), target, cotangent, beta)
    return [found.get(key) for key in (0, 1, *wanted)]


def _of_operand(
    framework: Framework,
    operation: Operation,
    index: int,
    tensors: Sequence[Any],
    target: Input,
    cotangent: Tensor,
    alpha: Number,
) -> Any:
    """Without that operand's own Scale."""
    extras, other = operation.extras(tensors), tensors[1 - index]
    scale = [extras[SCALES[1 - index]]] if SCALES[1 - index] in extras else []
    pair = [other, cotangent] if operation.gathered == 1 - index else [cotangent, other]
    dtypes = target.dtype, *(x.dtype for x in (*pair, *scale))
    if operation.gathered != index:
        transpose = _transpose_of_operand(operation, index, target.order, dtypes)
        return apply_transpose(
            framework, transpose, [*pair, *scale, *map(extras.get, operation.indices)], alpha, target
        )

    axis, rows = operation.inputs[index].index(operation.request.groups[0]), extras["rows"]
    order = axis, *(each for each in range(len(target.shape)) if each != axis)
    dtype = torch.float32 if is_fp8(dtype_of(target.dtype)) else target.dtype
    gathered = Input([*target.shape[:axis], rows.shape[0], *target.shape[axis + 1 :]], dtype, order)
    transpose = _transpose_of_operand(operation, index, order, (dtype, *dtypes[1:]))
    parts = apply_transpose(framework, transpose, [*pair, *scale, extras["runs"]], alpha, gathered)
    return scatter_add(parts, axis, rows, target.shape[axis]).to(target.dtype)


@lru_cache(CAPACITY)
def _transpose_of_operand(
    operation: Operation, index: int, order: tuple[int, ...] | None, dtypes: tuple[Any, ...]
) -> Transpose:
    """The rows index the first operand that has the label, so an operand that they index comes first."""
    forward, has_rows = operation.request, operation.gathered == 1 - index
    step = -1 if has_rows else 1
    inputs = (operation.output, operation.inputs[1 - index])[::step]
    scales = (None, forward.scales and forward.scales[1 - index])[::step]
    meeting = meeting_type(*dtypes)
    dtype = meeting if BY_NAME[meeting].kind == "complex" else dtype_of(dtypes[0]).name
    transpose = transpose_to(forward, inputs, operation.inputs[index], order, dtype)
    request = _as_contract(transpose.operation, forward.groups)._replace(scales=scales if any(scales) else None)
    epilogue = tuple(role for role, scale in zip(SCALES, scales, strict=True) if scale)
    product = Operation(request, dtype, epilogue, operation.workspace_limit, has_rows=has_rows)
    return transpose._replace(operation=product)


def _as_contract(product: Operation, groups: Any) -> Request:
    request = product.request
    return request._replace(function="contract", dtype=None, casting="safe", out_dtype=product.result, groups=groups)


def _of_scaled_operand(
    framework: Framework,
    operation: Operation,
    index: int,
    tensors: Sequence[Any],
    targets: Sequence[Input | None],
    cotangent: Tensor,
    alpha: Number,
) -> dict[Any, Tensor]:
    """The cotangents of an operand and of its Scale, by position and by role, from that of their product."""
    role, term, extras = SCALES[index], operation.inputs[index], operation.extras(tensors)
    target, scale_target = targets[index], operation.extras(targets)[role]
    operand, values = target or tensors[index], scale_target or extras[role]  # whichever has the shape and the type
    wide = getattr(torch, accumulator_for(BY_NAME[meeting_type(operand.dtype, values.dtype, cotangent.dtype)]).name)
    scaled = Input(operand.shape, wide, target and target.order)
    of_scaled = _of_operand(framework, operation, index, tensors, scaled, cotangent, alpha)

    is_reached = _reached_in_operand(operation, index, operand.shape, extras, cotangent) if "runs" in extras else None

    def times(factor: Tensor) -> Any:
        return of_scaled * factor if is_reached is None else torch.where(is_reached, of_scaled * factor, 0)

    found: dict[Any, Tensor] = {}
    if target:
        found[index] = _as_target(times(_over_operand(operation, index, extras[role].to(wide), operand.shape)), target)
    if scale_target and (scale := operation.scale(role)):
        sums = block_sums(times(tensors[index].to(wide)), term, *scale, scale_target.shape)
        found[role] = _as_target(sums, scale_target)
    return found


def _reached_in_operand(
    operation: Operation, index: int, shape: Sequence[Any], extras: dict[str, Any], cotangent: Tensor
) -> Tensor:
    label, term, device = operation.request.groups[0], operation.inputs[index], cotangent.device
    if operation.gathered == index:
        return reached_by_rows(operation, term, extras["runs"], extras["rows"], shape[term.index(label)])
    extent = shape[term.index(label)] if label in term else cotangent.shape[operation.output.index(label)]
    return reached(operation, term, extras["runs"], extent, device)


def _as_target(x: Tensor, target: Input) -> Tensor:
    return (x if target.dtype.is_complex else torch.real(x)).to(target.dtype)


def _of_addend(
    framework: Framework, operation: Operation, extras: dict[str, Any], target: Input, cotangent: Tensor, beta: Number
) -> Any:
    output, shape = operation.output, target.shape
    if len(shape) <= len(output):
        return cotangent_of_addend(framework, operation, target, cotangent, beta)
    if not varies_by_group(operation, shape, extras["runs"]):
        return cotangent_of_addend(framework, operation, Input(shape[1:], target.dtype), cotangent, beta)[None]
    # A sum over each run is a grouped product with ones.
    is_broadcast = tuple(bool(extent == 1) for extent in shape[1:])
    transpose = _transpose_of_addend(operation, is_broadcast, meeting_type(target.dtype, cotangent.dtype))
    extent = cotangent.shape[output.index(operation.request.groups[0])]
    ones = torch.ones(extent, dtype=cotangent.dtype, device=cotangent.device)
    return apply_transpose(framework, transpose, [cotangent, ones, extras["runs"]], beta, target)


@lru_cache(CAPACITY)
def _transpose_of_addend(operation: Operation, is_broadcast: tuple[bool, ...], dtype: str) -> Transpose:
    forward, output = operation.request._replace(precision="highest"), operation.output
    label, by, _ = forward.groups
    term = by, *(f"{each}:c" if flag else each for each, flag in zip(output, is_broadcast, strict=True))
    transpose = transpose_to(forward, (output, (label,)), term, None, dtype)
    return transpose._replace(operation=Operation(_as_contract(transpose.operation, forward.groups), dtype))
