"""The public functions. docs/api.md has the rules that they share."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .arrays import Array, library_of
from .core.config import Config
from .core.problem import Activation
from .frontend.arguments import Groups, Scale, needs_taking_apart, take_apart
from .frontend.dispatch import SPARSE_ROUTES, Dispatcher
from .frontend.fallbacks import library_call
from .frontend.notation import read_permutation
from .frontend.planner import plan_call
from .frontend.request import REPORTED, Request, frozen, read_conj, split_addend, split_arguments
from .tracing import Tracer, scriptable_einsum, with_jax_keywords

_dispatcher = Dispatcher(plan_call, Tracer())
_run, _run_plain = _dispatcher.run, _dispatcher.run_plain
_MATMUL = Request("matmul", casting="same_kind")
_NO_EINSUM_OPTIONS = Request("")[Request._fields.index("dtype") : Request._fields.index("out_dtype")]


def einsum(
    subscripts: Any = None,
    *operands: Any,
    out: Array = None,
    dtype: Any = None,
    order: str | None = None,
    casting: str = "safe",
    optimize: Any = True,
    precision: Any = None,
    max_bytes: int | None = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
    _dot_general: Any = None,
) -> Array:
    """Evaluate an Einstein summation, as `numpy.einsum` does, on NumPy, torch, CuPy, JAX or DLPack arrays.

    A new result is C-contiguous unless `order` says otherwise. `optimize` orders the products of three or more
    operands, and takes what opt_einsum takes. `max_bytes` bounds the intermediates plus scratch. The last three
    keywords are `jax.numpy.einsum`'s.
    """
    if type(subscripts) is not str or len(operands) == 1:
        subscripts, operands = split_arguments(subscripts, operands)
    if optimize is not True:
        optimize = frozen(optimize)
    request = "einsum", subscripts, precision, dtype, order, casting, optimize, max_bytes
    if preferred_element_type is out_sharding is _dot_general is None and (precision is None or type(precision) is str):
        return _run_plain(request, operands) if out is None else _run(request, operands, out)
    jaxs = {
        "preferred_element_type": preferred_element_type,
        "out_sharding": out_sharding,
        "_dot_general": _dot_general,
    }
    return with_jax_keywords(_run, Request(*request), operands, out, **jaxs)


einsum.__prepare_scriptable__ = scriptable_einsum  # type: ignore[attr-defined]  # torch.jit.script asks for it


def contract(
    subscripts: str,
    a: Array,
    b: Array = None,
    *more: Array,
    c: Array = None,
    alpha: complex = 1,
    beta: complex | None = None,
    out: Array = None,
    out_dtype: Any = None,
    accumulate: Any = None,
    conj_a: bool = False,
    conj_b: bool = False,
    conj: int | Sequence[int] | None = None,
    scale_a: Array | Scale | complex | None = None,
    scale_b: Array | Scale | complex | None = None,
    groups: Groups | None = None,
    activation: Activation | None = None,
    optimize: Any = True,
    precision: str | None = None,
    max_bytes: int | None = None,
    config: Config | None = None,
    workspace: Any = None,
    stream: Any = None,
) -> Array:
    """Compute `activation(alpha * scale_a * scale_b * einsum(subscripts, a, b, ...) + beta * c)`, with every control.

    There is an operand for each term of the equation. After two or more, another positional array is `c`. `conj` has
    the positions of the operands to conjugate, or a bool for each. `optimize` and `max_bytes` are as in `einsum`.

    `c` broadcasts against the result and may be `out`. `beta` defaults to 1 with `c`; when it is 0, `c` is not read.
    Each scale is a number, an array that broadcasts against the result, or a `Scale`. `groups` cuts a label into runs
    that each have their own slice of a tensor. `activation` is "relu", "gelu", "gelu_tanh" or "silu".
    `precision="high"` lets a GPU multiply float32 as TF32, and None follows torch's setting.
    Products are summed in `accumulate`, and only the result is converted to `out_dtype`. `workspace` is a limit in
    bytes or a buffer to use. `stream` is a torch or CuPy stream or a raw handle, and defaults to the current one.
    """
    operands: tuple[Array, ...] = (a,) if b is None else (a, b)
    if more:
        operands, c = split_addend(subscripts, (a, b, *more)) if c is None else ((a, b, *more), c)
    if optimize is not True:
        optimize = frozen(optimize)
    conj = () if conj is None else read_conj(conj, Request("contract", subscripts), operands)
    request = (
        "contract", subscripts, precision, None, None, "safe", optimize, max_bytes,
        out_dtype, accumulate, conj_a, conj_b, config, activation, conj,
    )  # fmt: skip
    if groups is scale_a is scale_b is None or not needs_taking_apart(groups, scale_a, scale_b):
        return _run(request, operands, out, c, alpha, beta, workspace, stream, scale_a, scale_b)
    fields, arrays = take_apart(groups, scale_a, scale_b)
    return _run(request + fields, operands, out, c, alpha, beta, workspace, stream, *arrays)


def gemm(
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: complex = 1,
    beta: complex | None = None,
    out: Array = None,
    out_dtype: Any = None,
    accumulate: Any = None,
    conj_a: bool = False,
    conj_b: bool = False,
    scale_a: Array | Scale | complex | None = None,
    scale_b: Array | Scale | complex | None = None,
    activation: Activation | None = None,
    precision: str | None = None,
    config: Config | None = None,
    workspace: Any = None,
    stream: Any = None,
) -> Array:
    """Compute `alpha * a @ b + beta * c`. This is `contract("...mk,...kn->...mn", a, b, c, ...)`."""
    options = out_dtype, accumulate, conj_a, conj_b, config, activation
    request = "gemm", "...mk,...kn->...mn", precision, *_NO_EINSUM_OPTIONS, *options
    if scale_a is scale_b is None or not needs_taking_apart(None, scale_a, scale_b):
        return _run(request, (a, b), out, c, alpha, beta, workspace, stream, scale_a, scale_b)
    fields, arrays = take_apart(None, scale_a, scale_b)
    return _run((*request, (), *fields), (a, b), out, c, alpha, beta, workspace, stream, *arrays)


def matmul(a: Array, b: Array, *, out: Array = None) -> Array:
    """The matrix product, as in `numpy.matmul`: either operand may be a vector, and batch modes broadcast."""
    return _run_plain(_MATMUL, (a, b)) if out is None else _run(_MATMUL, (a, b), out)


def tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    """Sum over the last `axes` modes of `a` and the first of `b`, or over a pair of lists, as in `numpy.tensordot`."""
    result = _run_plain(("tensordot", frozen(axes)), (a, b))
    return np.asarray(result) if isinstance(result, np.generic) else result


def transpose(a: Array, axes: Sequence[int] | None = None) -> Array:
    """A view with the modes permuted, or reversed if `axes` is None, as in `numpy.transpose`."""
    if Tracer.is_compiling() and isinstance(a, sys.modules["torch"].Tensor):
        return a.permute(tuple(reversed(range(a.ndim))) if axes is None else axes)
    if type(a) in SPARSE_ROUTES:
        return _run(("transpose", frozen(axes)), (a,))
    if hand_over := library_call(Request("transpose", frozen(axes)), (a,)):
        return hand_over()
    try:
        library = library_of(a)
        ndim = a.ndim if hasattr(a, "ndim") else len(library.describe(library.adopt(library.convert(a))).spec.shape)
        order = read_permutation(axes, ndim)
    except REPORTED as error:
        raise Request("transpose", frozen(axes)).explain(error, [a]) from None
    return library.permute(a, order)
