"""The warm-call cache. A call that has been seen before is one lookup, an allocation and its launches."""

from collections.abc import Hashable
from threading import Lock
from typing import Any

from ..arrays import BY_TYPE, Array, library_of
from ..problem import alignment_of
from .call import describe_call, name_arrays, split_workspace
from .request import REPORTED, Request
from .runner import Compile, Runner
from .scalars import UNSCALED, read_scalars

CAPACITY = 4096
_insertion = Lock()


class Dispatcher:
    """Keeps a Runner for each of the last CAPACITY kinds of call that it has compiled."""

    def __init__(self, compile_: Compile) -> None:
        self._compile = compile_
        self._runners: dict[Hashable, Runner] = {}

    def run(
        self,
        request: Request,
        operands: tuple[Array, ...],
        out: Array = None,
        c: Array = None,
        alpha: Any = 1,
        beta: Any = None,
        workspace: Any = None,
        stream: Any = None,
    ) -> Array:
        try:
            return self._run(request, operands, out, c, alpha, beta, workspace, stream)
        except REPORTED as error:
            raise request.explain(error, operands).with_traceback(error.__traceback__) from None

    def _run(
        self,
        request: Request,
        operands: tuple[Array, ...],
        out: Array,
        c: Array,
        alpha: Any,
        beta: Any,
        workspace: Any,
        stream: Any,
    ) -> Array:
        if type(alpha) is int and alpha == 1 and beta is None and c is None:
            beta, scaling = 0, UNSCALED
        else:
            alpha, beta, scaling = read_scalars(alpha, beta, c is not None)
        limit, buffer = (None, None) if workspace is None else split_workspace(workspace)
        arrays = operands
        if c is not None:
            arrays += (c,)
        if out is not None:
            arrays += (out,)
        if buffer is not None:
            arrays += (buffer,)

        key: Hashable
        try:
            library = BY_TYPE[type(operands[0])]
            addresses = list(map(library.address, arrays))
            key = (
                request,
                scaling,
                limit,
                c is None,
                out is None,
                buffer is None,
                all(addresses),  # a tensor whose storage was freed looks like any other, but for its address
                *map(library.signature, arrays),
                *map(alignment_of, addresses),
            )
            runner = self._runners.get(key)
        except Exception:  # an argument is of an unusual type, or of a wrong one: the cold path tells which
            key = runner = None

        if runner is None:
            named = name_arrays(operands, c, out, buffer)
            is_new_type = type(operands[0]) not in BY_TYPE
            adopted = {name: _adopt(name, array) for name, array in named.items()}
            if is_new_type or any(adopted[name] is not array for name, array in named.items()):
                plain_c, plain_out, plain_workspace = (
                    adopted.pop("c", None),
                    adopted.pop("out", None),
                    adopted.pop("workspace", limit),
                )
                result = self._run(
                    request, (*adopted.values(),), plain_out, plain_c, alpha, beta, plain_workspace, stream
                )
                if plain_out is out:
                    return result
                out[...] = result
                return out
            library = library_of(operands[0])
            runner = Runner(describe_call(request, named, limit, scaling), library, self._compile)
            addresses = list(map(library.address, arrays))
            if key is not None:
                self._remember(key, runner)

        if stream is None:
            return runner(arrays, addresses, alpha, beta)
        with runner.library.on_stream(stream, runner.device):
            return runner(arrays, addresses, alpha, beta)

    def _remember(self, key: Hashable, runner: Runner) -> None:
        with _insertion:
            if len(self._runners) >= CAPACITY:
                del self._runners[next(iter(self._runners))]
            self._runners[key] = runner


def _adopt(name: str, array: Array) -> Array:
    library = library_of(array)
    library.check_use(name, array, written=name in ("out", "workspace"))
    return library.adopt(array)
