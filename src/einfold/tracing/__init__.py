"""Calls that torch or JAX must see, to differentiate, batch or compile them.

A call becomes an `operation`, which each framework takes as one operator of its own. `derivatives` serves both
frameworks. `torch_operators` and `jax_calls` are the rest of what each needs, and are imported on first use. Only torch
takes Groups and Scales, whose rules are in `torch_grouped_derivatives`, and Blocks, whose rules are in `torch_blocks`.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from einfold.arrays import Array, Library, library_of
from einfold.frontend.call import Call
from einfold.frontend.loading import ArrayFunction
from einfold.frontend.request import Request, Scaling

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Tracer:
    """A `dispatch.Tracer`. It imports a framework's part when it first meets that framework."""

    def __init__(self, check: Callable[[Call], None] | None = None) -> None:
        self._check = check

    def prepare(
        self, request: Request, library: Library, named: dict[str, Array], limit: int | None, scaling: Scaling
    ) -> tuple[ArrayFunction, str]:
        if library.name == "JAX":
            from . import jax_calls

            return jax_calls.prepare(request, named, limit, scaling, self._check)
        from . import torch_operators

        return torch_operators.prepare(request, named, limit, scaling, self._check or (lambda call: None))

    @staticmethod
    def is_compiling() -> bool:
        torch = sys.modules.get("torch")
        try:
            return torch is not None and torch.compiler.is_dynamo_compiling()
        except AttributeError:  # a torch that is too old: only a call on its tensors should say so
            return False

    @staticmethod
    def compile(*arguments: Any) -> Array:
        from . import torch_dynamo

        return torch_dynamo.record(*arguments)


def with_jax_keywords(
    run: Callable[..., Array], request: Request, operands: tuple[Array, ...], out: Array, **keywords: Any
) -> Array:
    """For a call of `einsum` with a keyword or a precision that only JAX has. `run` is the dispatcher's."""
    given = {name: value for name, value in keywords.items() if value is not None}
    try:
        libraries = {library_of(operand).name for operand in operands}
    except TypeError:
        libraries = set()
    if "jax" in sys.modules and libraries and libraries <= {"JAX", "NumPy"}:
        from . import jax_numpy

        return jax_numpy.einsum_with_keywords(run, request, operands, out, given)
    if given:
        raise request.explain(TypeError(f"Only JAX arrays take {' and '.join(given)}."), operands)
    return run(request, operands, out)


def uncompiled(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """torch.compile breaks its graph at such a function, and leaves alone all that the function calls."""

    @wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **keywords)
        from .torch_blocks import call_unread

        return call_unread(function, *arguments, **keywords)  # type: ignore[no-any-return]

    return call


def scriptable_einsum() -> Callable[..., Array]:
    """What TorchScript compiles in place of `einsum`."""
    from . import torch_script

    return torch_script.einsum
