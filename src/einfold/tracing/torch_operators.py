"""A call on torch tensors under autograd in either direction, autocast, vmap or a compiler.

It is an autograd function where it has derivatives, and a custom operator under torch.compile. Other tools that record
or watch get torch's own operators where those will do.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from math import inf
from string import ascii_lowercase
from typing import Any

import torch
from torch import Tensor

from einfold.arrays import Spec, torch_tensors
from einfold.arrays.torch_private import (
    DUAL_LEVEL,
    FORWARD_AD,
    are_transforms_active,
    check_sizes,
    is_exporting,
    is_functionalizing,
    is_tracing,
    outside_dynamo,
    untraced,
)
from einfold.arrays.torch_tensors import (
    AUTOCAST_FROM,
    TORCH,
    autocast_dtype,
    can_run_directly,
    needs_derivatives,
    records_derivatives,
)
from einfold.core.config import Config
from einfold.frontend.call import Call, check_devices, describe_call, without_host_runs
from einfold.frontend.contraction import parse_call
from einfold.frontend.dispatch import CAPACITY, Dispatcher
from einfold.frontend.loading import ArrayFunction
from einfold.frontend.notation import Subscripts
from einfold.frontend.planner import plan_call
from einfold.frontend.request import Number, Request, Scaling, frozen, read_scalars

from . import torch_grouped_derivatives as grouped
from .derivatives import Input, cotangents_of_inputs, decomposed, is_multilinear, tangent_of_result
from .operation import Framework, Operation, batched, translate
from .torch_native import native_for_tool

_unseen = Dispatcher(plan_call)
_CONTRACT_TENSORS, _GROUPED_TENSORS = 5, 7  # two operands, c and the scales; and the runs and rows


def prepare(
    request: Request, named: dict[str, Tensor], limit: int | None, scaling: Scaling, check: Callable[[Call], None]
) -> tuple[ArrayFunction, str]:
    check_devices({name: tensor.device for name, tensor in without_host_runs(named).items()})
    specs = {name: _spec(tensor, tensor.dtype) for name, tensor in named.items()}
    call = describe_call(request, TORCH, specs, limit, scaling)
    check(call)
    names = [name for name in named if name not in ("out", "workspace")]
    if call.out and torch.is_grad_enabled() and (wanted := [name for name in names if named[name].requires_grad]):
        raise ValueError(f"{wanted[0]} requires grad, and a call with out cannot be differentiated.")

    lower = _autocast_target(call, named["operand 0"].device.type)
    casts = [name for name in names if lower and "scale" not in name and named[name].dtype in AUTOCAST_FROM]
    if casts := [name for name in casts if named[name].dtype != lower]:
        specs |= {name: _spec(named[name], lower) for name in casts}
        call = describe_call(request, TORCH, specs, limit, scaling)
    # Taking a network apart would keep its intermediates whole, which only derivatives gain from.
    is_taken_apart = (records_derivatives if len(call.operands) > 2 else needs_derivatives)(named.values())
    is_taken_apart &= not is_tracing()  # torch.jit.trace demands the same graph with gradients and without

    def evaluator(operation: Operation, specs: Sequence[Spec]) -> ArrayFunction:
        return _decomposed(operation, specs, call.scaling) if is_taken_apart else partial(_apply, operation)

    evaluate = translate(FRAMEWORK, call, evaluator)
    if request.groups:
        evaluate = partial(_with_bare_errors, evaluate)
    if len(names) == len(named) and not casts:
        return evaluate, call.device
    is_cast = [name in casts for name in names]

    def run(tensors: tuple[Tensor, ...], alpha: Number, beta: Number) -> Tensor:
        inputs = tuple(tensor.to(lower) if flag else tensor for tensor, flag in zip(tensors, is_cast, strict=False))
        result: Tensor = evaluate(inputs, alpha, beta)
        return tensors[len(inputs)].copy_(result) if call.out else result

    return run, call.device


def _with_bare_errors(run: ArrayFunction, tensors: tuple[Tensor, ...], alpha: Number, beta: Number) -> Any:
    """Bad runs or rows show only in `_unseen`, which leads its error with the call. So will the caller's dispatcher."""
    try:
        return run(tensors, alpha, beta)
    except (TypeError, ValueError) as error:
        bare = error.__context__
        raise bare if bare and str(error).endswith(f". {bare}") else error from None


def _decomposed(operation: Operation, specs: Sequence[Spec], scaling: Scaling) -> ArrayFunction:
    if operation.has_groups_or_scales:
        return grouped.decomposed(FRAMEWORK, operation, specs, scaling)
    if is_multilinear(operation):
        return partial(_apply, operation)
    return decomposed(FRAMEWORK, operation, operation.describe(TORCH, specs, scaling))


def _spec(tensor: Tensor, dtype: torch.dtype | None) -> Spec:
    device = "cpu" if tensor.is_meta else tensor.device
    with untraced() if is_tracing() else nullcontext():
        return Spec(map(_hint, tensor.shape), dtype, strides=map(_hint, tensor.stride()), device=device)


def _autocast_target(call: Call, device_type: str) -> torch.dtype | None:
    """As torch has it: a GPU casts for every einsum, and a CPU only for a sum over two operands."""
    if call.out or call.request.dtype is not None or not (dtype := autocast_dtype(device_type)):
        return None
    equation = parse_call(call).equation
    multiplies = any(sum(label in term for term in equation.varying) > 1 for label in equation.summed)
    return dtype if device_type == "cuda" or multiplies else None


def _apply(operation: Operation, tensors: Sequence[Tensor], alpha: Number, beta: Number) -> Any:
    if not needs_derivatives(tensors) or is_tracing() or is_exporting() or is_functionalizing():
        return _evaluate(operation, tensors, alpha, beta)  # these three cannot keep an autograd function
    # A dispatch mode must not change what is saved: it may see a checkpoint's forward pass and not its recomputation.
    function = _Transformable if are_transforms_active() else _Multilinear
    return function.apply(_Opaque(operation, alpha, beta), *tensors)  # type: ignore[no-untyped-call]


FRAMEWORK = Framework(
    TORCH,
    torch,
    _apply,
    cast=lambda tensor, dtype: tensor.to(getattr(torch, dtype)),
    broadcast=lambda tensor, shape: tensor.expand(shape),
    positions=lambda tensor, axis: torch.arange(tensor.shape[axis], device=tensor.device),
    activations=torch_tensors.ACTIVATIONS,
)


def _hint(size: Any) -> int:
    """The value that a symbolic size has now. Unlike `int`, it does not tie compiled code to that value."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    return 2 if size.node.hint is None else int(size.node.hint)  # one that depends on data is not broadcast


class _Opaque:
    """The arguments that are not tensors, hidden from torch.func, which would look through tuples for some."""

    def __init__(self, operation: Operation, alpha: Number, beta: Number) -> None:
        self.operation, self.alpha, self.beta = operation, alpha, beta


def _remember(ctx: Any, static: _Opaque, tensors: Sequence[Tensor]) -> None:
    operands, wanted = tensors[: len(static.operation.inputs)], ctx.needs_input_grad[1:]
    ctx.static = static
    ctx.inputs = [input_of(tensor) if is_wanted else None for tensor, is_wanted in zip(tensors, wanted, strict=True)]
    if static.operation.has_groups_or_scales:
        operands = tensors
        ctx.save_for_backward(*grouped.needed_for_cotangents(static.operation, tensors, wanted))
    else:
        count = sum(wanted[: len(operands)])  # an operand is needed only for the others' gradients
        ctx.save_for_backward(*(x if count > own else None for x, own in zip(operands, wanted, strict=False)))
    if FORWARD_AD[DUAL_LEVEL] >= 0:
        ctx.save_for_forward(*operands)
    ctx.set_materialize_grads(False)


def input_of(tensor: Tensor) -> Input:
    """A gradient is laid out as its tensor is, which spares autograd a copy."""
    if tensor.is_contiguous():
        return Input(tensor.shape, tensor.dtype)
    strides = [_hint(stride) or inf for stride in tensor.stride()]
    return Input(tensor.shape, tensor.dtype, tuple(sorted(range(tensor.ndim), key=lambda axis: -strides[axis])))


class _Multilinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, static: _Opaque, *tensors: Tensor) -> Any:
        _remember(ctx, static, tensors)
        return _evaluate(static.operation, tensors, static.alpha, static.beta)

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        operation, alpha, beta = ctx.static.operation, ctx.static.alpha.conjugate(), ctx.static.beta.conjugate()
        operands = [x.conj() if x is not None and x.is_complex() else x for x in ctx.saved_tensors]
        rule = grouped.cotangents_of_inputs if operation.has_groups_or_scales else cotangents_of_inputs
        return None, *rule(FRAMEWORK, operation, operands, ctx.inputs, cotangent, alpha, beta)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        static = ctx.static
        rule = grouped.tangent_of_result if static.operation.has_groups_or_scales else tangent_of_result
        return rule(FRAMEWORK, static.operation, ctx.saved_tensors, tangents, static.alpha, static.beta)


class _Transformable(_Multilinear):
    """The form that torch.func needs. torch inspects its signature at every call, so it serves only there."""

    @staticmethod
    def forward(static: _Opaque, *tensors: Tensor) -> Any:  # type: ignore[override]
        return _evaluate(static.operation, tensors, static.alpha, static.beta)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _remember(ctx, inputs[0], inputs[1:])

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], static: _Opaque, *tensors: Tensor) -> tuple[Tensor, int]:
        return _apply(*batched(FRAMEWORK, static.operation, tensors, axes[1:]), static.alpha, static.beta), 0


def _evaluate(operation: Operation, tensors: Sequence[Tensor], alpha: Number, beta: Number) -> Any:
    """Directly, or as operators where torch records or watches what runs."""
    if can_run_directly(tensors):
        return _run(operation, tensors, alpha, beta)
    if native := native_for_tool(operation, tensors, alpha, beta):
        return native.evaluate(tensors, alpha, beta)
    if len(operation.inputs) > 2:
        return torch.ops.einfold.network(_encoded(operation), alpha, tensors, beta=beta)
    if operation.request.groups:
        return torch.ops.einfold.grouped(_encoded(operation), alpha, beta, *_padded(tensors, _GROUPED_TENSORS))
    return torch.ops.einfold.contract(_encoded(operation), alpha, beta, *_padded(tensors, _CONTRACT_TENSORS))


def _run(operation: Operation, tensors: Sequence[Tensor], alpha: Number, beta: Number) -> Any:
    request, _, epilogue, limit, _, _ = operation
    if alpha == 1 and not epilogue and limit is request.groups is None:
        return _unseen.run_plain(request, tuple(tensors))
    operands = tuple(tensors[: len(operation.inputs)])
    return _unseen.run(request, operands, alpha=alpha, beta=beta, workspace=limit, **operation.extras(tensors))


def _shaped(operation: Operation, tensors: Sequence[Tensor]) -> Tensor:
    extents: dict[str, Any] = {}
    for label, extent in operation.modes(tensors):
        check_sizes(extents.setdefault(label, extent) == extent)
    return tensors[0].new_empty(operation.result_shape(tensors), dtype=getattr(torch, operation.result))


@lru_cache(CAPACITY)
def _encoded(operation: Operation) -> str:
    """An operator's arguments are plain values, so that a graph can be cached and saved."""
    request = operation.request
    fields = request._replace(config=request.config and request.config.keywords)._asdict()
    return json.dumps(operation._asdict() | {"request": fields})


@lru_cache(CAPACITY)
def _decoded(text: str) -> Operation:
    fields = json.loads(text)
    request = Request(**{name: frozen(value) for name, value in fields.pop("request").items()})
    config = None if request.config is None else Config(**request.config)
    request = request._replace(subscripts=Subscripts(*request.subscripts), config=config)
    return Operation(request, **{name: frozen(value) for name, value in fields.items()})


def _padded(tensors: Sequence[Tensor | None], count: int) -> tuple[Tensor | None, ...]:
    return *tensors, *[None] * (count - len(tensors))


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _gradients(ctx: Any, cotangent: Tensor) -> list[Tensor | None]:
    """For an operator in a recorded graph. It was not taken apart, so that is done now, and it runs once more."""
    (text, alpha, beta), tensors = ctx.static, ctx.saved_tensors
    operation, creates_graph = _decoded(text), torch.is_grad_enabled()
    _, _, scaling = read_scalars(alpha, beta, "c" in operation.epilogue)
    run = _decomposed(operation, [_spec(tensor, tensor.dtype) for tensor in tensors], scaling)
    with torch.enable_grad():
        inputs = tuple(tensor.view_as(tensor) for tensor in tensors)  # one tensor may be two of them
        result = run(inputs, alpha, beta)
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    gradients = iter(torch.autograd.grad(result, wanted, cotangent, create_graph=creates_graph))
    return [next(gradients) if tensor.requires_grad else None for tensor in inputs]


def _save_for_contract(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.static = inputs[:3]
    ctx.save_for_backward(*_present(inputs[3:]))


def _contract_backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    return None, None, None, *_padded(_gradients(ctx, cotangent), len(ctx.needs_input_grad) - 3)


def _save_for_network(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Tensor) -> None:
    text, alpha, tensors = inputs
    ctx.static = text, alpha, keyword_only_inputs["beta"]
    ctx.save_for_backward(*tensors)


def _network_backward(ctx: Any, cotangent: Tensor) -> tuple[Any, ...]:
    return None, None, _gradients(ctx, cotangent)


def _define(name: str, count: int) -> Any:
    """The fallback that batches gradients takes no list of tensors, so the usual calls have operators without one."""
    optional = ", ".join(f"Tensor? {letter}" for letter in ascii_lowercase[1:count])
    operator = torch.library.custom_op(
        name,
        lambda text, alpha, beta, *tensors: _run(_decoded(text), _present(tensors), alpha, beta),
        mutates_args=(),
        schema=f"(str operation, Scalar alpha, Scalar beta, Tensor a, {optional}) -> Tensor",
    )
    operator.register_fake(lambda text, alpha, beta, *tensors: _shaped(_decoded(text), _present(tensors)))
    operator.register_autograd(_contract_backward, setup_context=_save_for_contract)
    return operator


_contract, _grouped = _define("einfold::contract", _CONTRACT_TENSORS), _define("einfold::grouped", _GROUPED_TENSORS)
_network = torch.library.custom_op(
    "einfold::network",
    lambda text, alpha, tensors, beta=0: _run(_decoded(text), tensors, alpha, beta),
    mutates_args=(),
    schema="(str operation, Scalar alpha, Tensor[] operands, *, Scalar beta=0) -> Tensor",
)
_network.register_fake(lambda text, alpha, tensors, beta=0: _shaped(_decoded(text), tensors))
_network.register_autograd(_network_backward, setup_context=_save_for_network)
