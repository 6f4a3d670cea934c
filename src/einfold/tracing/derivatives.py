"""Differentiating an Operation.

It is first decomposed into multilinear operations and the framework's own elementwise functions. The derivatives of a
multilinear operation are such operations again, so there are derivatives of any order.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial, reduce
from itertools import chain
from operator import add, and_, mul
from typing import Any, NamedTuple

from einfold.arrays import Array
from einfold.core.dtypes import BY_NAME, holds
from einfold.core.interop import dtype_of
from einfold.core.problem import Labels
from einfold.frontend.call import Call
from einfold.frontend.contraction import Contraction, parse_call
from einfold.frontend.dispatch import CAPACITY
from einfold.frontend.loading import ArrayFunction
from einfold.frontend.lowering import Lowering
from einfold.frontend.notation import Subscripts
from einfold.frontend.request import Number, Request
from einfold.frontend.type_rules import promote

from .operation import Framework, Operation


def is_multilinear(operation: Operation) -> bool:
    """Whether it is linear in each operand, plus `c`, and would gain nothing from being taken apart.

    Pair by pair, the derivatives reuse the intermediates. But keeping those would break `max_bytes`.
    """
    request = operation.request
    is_one_product = len(operation.inputs) <= 2 or request.max_bytes is not None
    return is_one_product and not (request.conjugated or _has_nonlinear_epilogue(operation))


def _has_nonlinear_epilogue(operation: Operation) -> bool:
    return bool(operation.request.activation) or operation.epilogue not in ((), ("c",))


def decomposed(framework: Framework, operation: Operation, call: Call) -> ArrayFunction:
    """`call` is the operation's own description."""
    if is_multilinear(operation):
        return partial(framework.apply, operation)
    contraction = parse_call(call)
    request, operands, conjugated = operation.request, len(operation.inputs), operation.request.conjugated
    product = operation._replace(request=request._replace(conj_a=False, conj_b=False, conj=(), activation=None))
    has_scales = any(role != "c" for role in operation.epilogue)
    if _has_nonlinear_epilogue(operation):
        # As in the kernel, nothing is rounded before the end. The products of the way back are no wider for that.
        wide = contraction.types.scalar.name
        cotangent = operation.result if BY_NAME[operation.result].size == 2 else None
        epilogue = () if has_scales else operation.epilogue
        widened = product.request._replace(out_dtype=wide)
        product = Operation(widened, wide, epilogue, product.workspace_limit, cotangent)
    multiply = (
        partial(framework.apply, product) if is_multilinear(product) else _in_pairs(framework, product, contraction)
    )

    def run(arrays: tuple[Array, ...], alpha: Number, beta: Number) -> Array:
        inputs = [framework.xp.conj(array) if index in conjugated else array for index, array in enumerate(arrays)]
        value = multiply(tuple(inputs[: operands + len(product.epilogue)]), alpha, 0 if has_scales else beta)
        if has_scales:
            cast = (framework.cast(array, product.result) for array in inputs[operands:])
            scales = dict(zip(operation.epilogue, cast, strict=True))
            addend = scales.pop("c", None)
            value = reduce(mul, scales.values(), value)
            if addend is not None:
                value = value + (addend if beta == 1 else beta * addend)
        if request.activation:
            value = framework.activations[request.activation](value)
        return framework.cast(value, operation.result)

    return run


def _in_pairs(framework: Framework, operation: Operation, contraction: Contraction) -> ArrayFunction:
    """The last product takes alpha, beta and `c`."""
    call, equation, types, _, products = contraction
    layouts, terms, steps = Lowering(contraction, {}, presum=False).layouts, dict(enumerate(operation.inputs)), []
    pairwise = Request("contract", None, call.request.precision, accumulate=types.accumulator.name)
    for product in products:
        inputs = tuple(map(terms.pop, product.factors))
        is_last = product is products[-1]
        units = (label for label in chain(*inputs) if equation.extents[label] == 1 and label in operation.output)
        output = operation.output if is_last else (*dict.fromkeys(units), *layouts.get(product.number, product.labels))
        terms[product.number], result = output, operation.result if is_last else types.intermediate.name
        request = pairwise._replace(subscripts=Subscripts(inputs, output), out_dtype=result)
        last = operation._replace(request=request._replace(config=call.request.config))
        steps.append((product, last if is_last else Operation(request, result, (), operation.workspace_limit)))
    too_wide = [not holds(types.accumulator, operand.spec.dtype) for operand in call.operands]  # integers among floats

    def run(arrays: tuple[Array, ...], alpha: Number, beta: Number) -> Array:
        operands, addend = arrays[: len(too_wide)], arrays[len(too_wide) :]
        tensors = {i: framework.cast(x, types.accumulator.name) if too_wide[i] else x for i, x in enumerate(operands)}
        for (number, factors, _), step in steps:
            pair = [tensors.pop(factor) for factor in factors]
            tensors[number] = (
                framework.apply(step, pair, 1, 0) if tensors else framework.apply(step, [*pair, *addend], alpha, beta)
            )
        return tensors[number]

    return run


class Input(NamedTuple):
    """What a cotangent must match. `order` has the modes from outermost to innermost, or is None for C order."""

    shape: Sequence[Any]
    dtype: Any
    order: tuple[int, ...] | None = None


class Transpose(NamedTuple):
    """An operation on the result's cotangent and the other operands. Then its modes are put back in their places."""

    operation: Operation
    axes: list[int] | None
    new_axes: tuple[slice | None, ...] | None  # adds the modes that only this operand has, and diagonals
    diagonals: list[tuple[int, int]]


def tangent_of_result(
    framework: Framework,
    operation: Operation,
    operands: Sequence[Array],
    tangents: Sequence[Array],
    alpha: Number,
    beta: Number,
) -> Array:
    """There is a tangent for each operand, and then for `c`. One that is zero is None, but not all are."""
    product = operation._replace(epilogue=())
    parts = [
        framework.apply(product, [*operands[:index], tangent, *operands[index + 1 :]], alpha, 0)
        for index, tangent in enumerate(tangents[: len(operands)])
        if tangent is not None
    ]
    if operation.epilogue and tangents[-1] is not None:
        addend = beta * framework.cast(tangents[-1], meeting_type(operation.result, tangents[-1].dtype))
        parts.append(framework.broadcast(framework.cast(addend, operation.result), operation.result_shape(operands)))
    return reduce(add, parts)


def cotangents_of_inputs(
    framework: Framework,
    operation: Operation,
    operands: Sequence[Array],
    targets: Sequence[Input | None],
    cotangent: Array,
    alpha: Number,
    beta: Number,
) -> Iterator[Array]:
    """The transpose, with nothing conjugated, for each operand and then for `c`. It is None where the target is."""
    for index, target in enumerate(targets):
        if target is None or cotangent is None:
            yield None
        elif index == len(operands):
            yield cotangent_of_addend(framework, operation, target, cotangent, beta)
        else:
            first = framework.cast(cotangent, operation.cotangent) if operation.cotangent else cotangent
            arrays = [first, *operands[:index], *operands[index + 1 :]]
            dtypes = target.dtype, *(array.dtype for array in arrays)
            transpose = _transpose_of_operand(operation, index, target.order, dtypes)
            yield apply_transpose(framework, transpose, arrays, alpha, target)


def cotangent_of_addend(
    framework: Framework, operation: Operation, addend: Input, cotangent: Array, beta: Number
) -> Array:
    output = operation.output
    modes = zip(output[len(output) - len(addend.shape) :], addend.shape, strict=True)
    term = tuple(f"{label}:c" if extent == 1 else label for label, extent in modes)
    if term == output and beta == 1 and addend.dtype == cotangent.dtype:
        return cotangent
    transpose = transpose_to(operation.request, (output,), term, None, meeting_type(addend.dtype, cotangent.dtype))
    return apply_transpose(framework, transpose, [cotangent], beta, addend)


def meeting_type(*dtypes: Any) -> str:
    return promote(map(dtype_of, dtypes), torch_rules=True).name


@lru_cache(CAPACITY)
def _transpose_of_operand(
    operation: Operation, index: int, order: tuple[int, ...] | None, dtypes: tuple[Any, ...]
) -> Transpose:
    inputs = operation.output, *operation.inputs[:index], *operation.inputs[index + 1 :]
    transpose = transpose_to(operation.request, inputs, operation.inputs[index], order, meeting_type(*dtypes))
    return transpose._replace(operation=transpose.operation._replace(workspace_limit=operation.workspace_limit))


def transpose_to(
    forward: Request, inputs: tuple[Labels, ...], term: Labels, order: tuple[int, ...] | None, dtype: str
) -> Transpose:
    present = set(chain(*inputs, (forward.groups or ())[1:2]))
    is_formed = [label in present and term.index(label) == axis for axis, label in enumerate(term)]
    formed = [axis for axis in order or range(len(term)) if is_formed[axis]]
    subscripts = Subscripts(inputs, tuple(term[axis] for axis in formed))
    request = Request("einsum", subscripts, forward.precision, dtype, "C", "unsafe", max_bytes=forward.max_bytes)
    return Transpose(
        Operation(request, dtype),
        None if formed == sorted(formed) else list(map(formed.index, sorted(formed))),
        None if all(is_formed) else tuple(slice(None) if is_own else None for is_own in is_formed),
        [(term.index(label), axis) for axis, label in enumerate(term) if term.index(label) != axis],
    )


def apply_transpose(
    framework: Framework, transpose: Transpose, arrays: list[Array], scalar: Number, target: Input
) -> Array:
    xp, value = framework.xp, framework.apply(transpose.operation, arrays, scalar, 0)
    if value.dtype != target.dtype:
        dtype = dtype_of(target.dtype)
        value = framework.cast(value if dtype.kind == "complex" else xp.real(value), dtype.name)
    if transpose.axes:
        value = framework.library.permute(value, transpose.axes)
    if transpose.new_axes:
        value = framework.broadcast(value[transpose.new_axes], target.shape)
    if transpose.diagonals:  # chosen, since multiplying by an identity would spread Inf and NaN

        def along(axis: int) -> Array:
            return framework.positions(value, axis)[(slice(None), *[None] * (value.ndim - axis - 1))]

        value = xp.where(reduce(and_, (along(first) == along(other) for first, other in transpose.diagonals)), value, 0)
    return value
