"""A call on JAX arrays, eager or traced: XLA's own product, or a primitive with its derivatives and batching rule.

To run the primitive, XLA calls back with its buffers and its stream, so no data moves.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from einfold.arrays import Array, Spec
from einfold.arrays.dlpack_arrays import borrow
from einfold.arrays.jax_arrays import JAX, canonical, default_device, device_name
from einfold.core.dtypes import BY_NAME, holds, is_exact
from einfold.core.interop import dtype_of
from einfold.core.problem import MAX_ALIGNMENT
from einfold.engines import engine_for
from einfold.frontend.call import Call, describe_call
from einfold.frontend.contraction import parse_call
from einfold.frontend.dispatch import CAPACITY
from einfold.frontend.executable import Executable
from einfold.frontend.loading import ArrayFunction
from einfold.frontend.planner import plan_call
from einfold.frontend.program import Program, announce, listeners
from einfold.frontend.request import Number, Request, Scaling, read_scalars

from . import jax_choice, jax_native, jax_numpy
from .derivatives import Input, cotangents_of_inputs, decomposed, is_multilinear, tangent_of_result
from .operation import Framework, Operation, batched, translate

_primitive = Primitive("einfold")
_SYMBOLIC_EXTENT = 8  # stands for one in the search for a path, as in jax.numpy.einsum


def prepare(
    request: Request, named: dict[str, Array], limit: int | None, scaling: Scaling, check: Callable[[Call], None] | None
) -> tuple[ArrayFunction, str]:
    """`check` is a Plan's."""
    if request.groups or request.scales:
        raise TypeError(f"JAX arrays do not take {'Groups' if request.groups else 'a Scale'}.")
    request, device = jax_numpy.with_named_precision(request), "cpu"
    as_written = partial(jax_numpy.call, request) if not check and jax_numpy.has_every_option(request) else None
    try:
        device = JAX.device_of(named["operand 0"])  # JAX itself moves the others there, or refuses to
        call = describe_call(request, JAX, {name: _spec(x, device) for name, x in named.items()}, limit, scaling)
        if check:
            check(call)
        run = translate(FRAMEWORK, _with_jaxs_types(call, named), lambda operation, _: partial(_apply, operation))
    except (TypeError, ValueError):  # JAX has more types, labels, precisions and devices than einfold
        if not (as_written and jax_numpy.can_trace(as_written, [*named.values()])):
            raise
    else:
        if as_written and not jax.dtypes.result_type(*named.values(), return_weak_type_flag=True)[1]:
            as_written = None  # it stays for a weakly typed result, which only JAX can make

    def traced(arrays: tuple[Array, ...], alpha: Number, beta: Number) -> Array:
        return as_written(arrays) if as_written else run(arrays, alpha, beta)

    return partial(_raising_memory_errors, jax.jit(traced, static_argnums=(1, 2), inline=True)), device


def _spec(array: Array, device: str) -> Spec:
    shape = [_SYMBOLIC_EXTENT if jax.export.is_symbolic_dim(extent) else extent for extent in array.shape]
    return Spec(shape, array.dtype, device=device)


def _with_jaxs_types(call: Call, named: dict[str, Array]) -> Call:
    request = call.request._replace(order=None)
    if request.is_contract:
        return call._replace(request=request._replace(out_dtype=canonical(parse_call(call).types.result).name))
    if request.out_dtype is not None:  # the preferred_element_type
        dtype = canonical(dtype_of(request.out_dtype))
        if not all(holds(dtype, operand.spec.dtype) for operand in call.operands):
            raise TypeError(f"preferred_element_type is {dtype}, which is narrower than an operand.")
    elif request.dtype is None and request.casting not in ("no", "equiv"):
        dtype = dtype_of(jnp.result_type(*named.values()))
    else:
        dtype = canonical(parse_call(call).types.common)
    return call._replace(request=request._replace(dtype=dtype.name, casting="unsafe", out_dtype=None))


def _raising_memory_errors(run: ArrayFunction, arrays: tuple[Array, ...], alpha: Number, beta: Number) -> Array:
    try:
        return run(arrays, alpha, beta)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if str(error).startswith("RESOURCE_EXHAUSTED"):
            raise MemoryError(str(error)) from None
        raise


def _apply(operation: Operation, arrays: Sequence[Array], alpha: Number, beta: Number) -> Array:
    """Where it is known now that XLA will compute it, JAX gets only its own primitives."""
    contraction = parse_call(_describe(operation, arrays, alpha, beta, default_device()))
    native = partial(jax_native.evaluate, FRAMEWORK, operation, contraction, alpha=alpha, beta=beta)
    is_symbolic = any(jax.export.is_symbolic_dim(extent) for array in arrays for extent in array.shape)
    if jax_native.can_evaluate(contraction):
        if any(map(_is_sharded, arrays)):
            # JAX refuses a product whose sharding it cannot infer, as one that sums over a sharded mode.
            return native(arrays if jax_numpy.can_trace(native, arrays) else list(_placed_alike(arrays)))
        is_asked_for = listeners or operation.request.config is not None  # a recording is of einfold's steps
        if is_symbolic or not (is_asked_for or jax_choice.callback_pays(contraction)):
            return native(arrays)
    elif is_symbolic:
        raise ValueError("Only XLA takes symbolic shapes, and it cannot keep to this call's max_bytes or types.")
    result = _primitive.bind(*_placed_alike(arrays), operation=operation, alpha=alpha, beta=beta)
    return _as_a_dot(result, operation)


def _as_a_dot(result: Array, operation: Operation) -> Array:
    """Checkpoint policies such as `dots_saveable` look for a dot_general. This one is by 1, so XLA removes it."""
    if len(operation.inputs) != 2 or not is_multilinear(operation) or is_exact(BY_NAME[operation.result]):
        return result
    has_batch = bool(set(operation.output).intersection(*operation.inputs))
    ones, batch = jnp.ones(result.shape[:has_batch], result.dtype), (0,) * has_batch
    return jax.lax.dot_general(result, ones, (((), ()), (batch, batch)), jax.lax.Precision.HIGHEST)


FRAMEWORK = Framework(
    JAX,
    jnp,
    _apply,
    cast=jnp.astype,
    broadcast=jnp.broadcast_to,
    positions=lambda array, axis: jnp.arange(array.shape[axis]),
    activations={
        "relu": jax.nn.relu,
        "gelu": partial(jax.nn.gelu, approximate=False),
        "gelu_tanh": partial(jax.nn.gelu, approximate=True),
        "silu": jax.nn.silu,
    },
)


def _is_sharded(array: Array) -> bool:
    """Over a mesh axis of the explicit kind. Only XLA knows of the others."""
    return any(axis is not None for axis in jax.typeof(array).sharding.spec)


def _placed_alike(arrays: Sequence[Array]) -> Iterator[Array]:
    """Each device gets whole arrays. Under shard_map, all vary over the same mesh axes, as the result then does."""
    types = list(map(jax.typeof, arrays))
    varying = frozenset[Any]().union(*map(_varying_axes, types))
    for array, each in zip(arrays, types, strict=True):
        if _is_sharded(array):
            array = jax.reshard(array, NamedSharding(each.sharding.mesh, PartitionSpec()))
        missing = tuple(varying - _varying_axes(each))
        yield jax.lax.pcast(array, missing, to="varying") if missing else array


def _varying_axes(array_type: Any) -> Any:
    """JAX 0.9 calls them `vma`."""
    return array_type.manual_axis_type.varying if hasattr(array_type, "manual_axis_type") else array_type.vma


def _result_type(*types: Any, operation: Operation, **_: Number) -> Any:
    mesh = max((each.sharding.mesh for each in types), key=lambda mesh: mesh.size)
    shape, dtype = tuple(operation.result_shape(types)), jnp.dtype(operation.result)
    return types[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=NamedSharding(mesh, PartitionSpec()))


def _run(*arrays: Array, **static: Any) -> Array:
    with jax.disable_jit(False):
        return _bound(*arrays, **static)


@partial(jax.jit, static_argnames=("operation", "alpha", "beta"))
def _bound(*arrays: Array, **static: Any) -> Array:
    return _primitive.bind(*arrays, **static)


def _lower(context: Any, *values: Any, operation: Operation, alpha: Number, beta: Number) -> Any:
    """Only now is it known on which devices the program runs, and whether it will be saved."""
    module = context.module_context
    contraction = parse_call(_describe(operation, context.avals_in, alpha, beta, "cpu"))

    def run(*arrays: Array) -> Array:
        if jax_native.can_evaluate(contraction) and not jax_choice.allows_callbacks(module):
            return jax_native.evaluate(FRAMEWORK, operation, contraction, arrays, alpha, beta)
        # It is planned for the first device, and runs on whichever of its kind XLA chooses.
        device = device_name(jax.local_devices(backend=module.platforms[0])[0])
        return _callback(_describe(operation, arrays, alpha, beta, device), alpha, beta)(*arrays)[0]

    return mlir.lower_fun(run, multiple_results=False)(context, *values)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, operation: Operation, alpha: Number, beta: Number
) -> Any:
    if is_exact(BY_NAME[operation.result]):
        result = _apply(operation, primals, alpha, beta)
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    moving = {index: tangent for index, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    if is_multilinear(operation):
        operands, given = primals[: len(operation.inputs)], [moving.get(index) for index in range(len(primals))]
        tangent = tangent_of_result(FRAMEWORK, operation, operands, given, alpha, beta)
        return _apply(operation, primals, alpha, beta), tangent
    variables = {index: primals[index] for index in moving}
    return jax.jvp(_function_of(variables, operation, primals, alpha, beta), [variables], [moving])


def _transpose(cotangent: Array, *arrays: Array, operation: Operation, alpha: Number, beta: Number) -> list[Array]:
    unknown = {index: array.aval for index, array in enumerate(arrays) if ad.is_undefined_primal(array)}
    if is_multilinear(operation):
        targets = [Input(x.aval.shape, x.aval.dtype) if index in unknown else None for index, x in enumerate(arrays)]
        operands, given = arrays[: len(operation.inputs)], None if type(cotangent) is ad.Zero else cotangent
        return list(cotangents_of_inputs(FRAMEWORK, operation, operands, targets, given, alpha, beta))
    # Only `jax.linear_transpose` comes here: differentiating leaves nothing but multilinear operations.
    transposed = jax.linear_transpose(_function_of(unknown, operation, arrays, alpha, beta), unknown)
    return list(map(transposed(ad.instantiate_zeros(cotangent))[0].get, range(len(arrays))))


def _function_of(
    variables: dict[int, Any], operation: Operation, arrays: Sequence[Array], alpha: Number, beta: Number
) -> Callable[[dict[int, Array]], Array]:
    """The decomposed operation as a function of some of its arrays, by index. The others are held fixed."""

    def replaced(values: dict[int, Any]) -> tuple[Array, ...]:
        return tuple(values.get(index, array) for index, array in enumerate(arrays))

    run = decomposed(FRAMEWORK, operation, _describe(operation, replaced(variables), alpha, beta, "cpu"))
    return lambda values: run(replaced(values), alpha, beta)


def _batch(arrays: Sequence[Array], axes: Sequence[Any], *, operation: Operation, alpha: Number, beta: Number) -> Any:
    return _apply(*batched(FRAMEWORK, operation, arrays, axes), alpha, beta), 0


def _describe(operation: Operation, arrays: Sequence[Array], alpha: Number, beta: Number, device: str) -> Call:
    *_, scaling = read_scalars(alpha, beta, "c" in operation.epilogue)
    return operation.describe(JAX, [_spec(array, device) for array in arrays], scaling)


@lru_cache(CAPACITY)
def _callback(call: Call, alpha: Number, beta: Number) -> Any:
    program = plan_call(call)

    @cache
    def loaded(device: str, threads: Any) -> tuple[Program, Executable]:
        if threads == program.threads:
            return program, Executable(call, program, engine_for(device))
        replanned = plan_call(call._replace(threads=threads, workspace_limit=program.workspace_size))
        return replanned, Executable(call, replanned, engine_for(device))

    loaded(call.device, program.threads)  # a failure is an ordinary exception here, and XLA's own in the callback

    def run(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        buffers = [borrow(buffer) for buffer in (*inputs, *outputs)]
        *addresses, result, workspace = (buffer.address for buffer in buffers)
        device, stream = buffers[0].device, 0
        if device != "cpu":
            stream = context.stream
            if any(address % MAX_ALIGNMENT for address in (*addresses, result, workspace)):
                raise ValueError(f"XLA passed a buffer that is not aligned to {MAX_ALIGNMENT} bytes.")
        running, executable = loaded(device, program.threads and call.current_threads())
        announce(running)
        executable.run(addresses, result, workspace, alpha, beta, stream)

    result = jax.ShapeDtypeStruct(program.result.shape, jnp.dtype(program.result.dtype.name))
    return buffer_callback(run, (result, jax.ShapeDtypeStruct((program.workspace_size,), jnp.uint8)))


_primitive.def_abstract_eval(_result_type)
_primitive.def_impl(_run)
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
