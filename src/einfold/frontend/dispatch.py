"""The warm-call cache. A call that has been seen before is one lookup, an allocation and its launches."""

from collections.abc import Hashable
from threading import Lock
from typing import Any

from ..arrays import BY_TYPE, Array, library_of
from ..problem import alignment_of
from .call import describe_call, library_of_named, name_arrays, split_workspace
from .request import REPORTED, Request
from .runner import Compile, Runner
from .scalars import UNSCALED, Scaling, read_scalars, split_scale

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
        scale_a: Any = None,
        scale_b: Any = None,
    ) -> Array:
        try:
            if scale_a is not None or scale_b is not None:
                number_a, scale_a = split_scale("scale_a", scale_a)
                number_b, scale_b = split_scale("scale_b", scale_b)
                alpha, beta, scaling = read_scalars(alpha, beta, c is not None, number_a, number_b)
            elif type(alpha) is int and alpha == 1 and beta is None and c is None:
                beta, scaling = 0, UNSCALED
            else:
                alpha, beta, scaling = read_scalars(alpha, beta, c is not None)
            limit, buffer = (None, None) if workspace is None else split_workspace(workspace)
            arrays, extras = operands, (c, scale_a, scale_b, out, buffer)
            for extra in extras:
                if extra is not None:
                    arrays += (extra,)
            options = request, scaling, limit, c is None, scale_a is None, scale_b is None, out is None, buffer is None

            try:
                addresses, key = _identify(options, arrays)
                runner, replaced_out = self._runners[key], None
            except Exception:  # a new kind of call, an array to convert or a mistake: the cold path tells which
                named = {name: _adopt(name, array) for name, array in name_arrays(operands, extras).items()}
                runner, addresses = self._prepare(request, named, limit, scaling, options)
                arrays, replaced_out = tuple(named.values()), None if named.get("out") is out else named["out"]

            if stream is None:
                result = runner(arrays, addresses, alpha, beta)
            else:
                with runner.library.on_stream(stream, runner.device):
                    result = runner(arrays, addresses, alpha, beta)
            if replaced_out is None:
                return result
            out[...] = replaced_out
            return out
        except REPORTED as error:
            raise request.explain(error, operands).with_traceback(error.__traceback__) from None

    def _prepare(
        self, request: Request, named: dict[str, Array], limit: int | None, scaling: Scaling, options: Hashable
    ) -> tuple[Runner, list[int]]:
        call = describe_call(request, named, limit, scaling)
        arrays = tuple(named.values())
        addresses, key = _identify(options, arrays)
        try:
            runner = self._runners.get(key)  # there may be one for the arrays as they are now, converted
        except TypeError:  # an option cannot be hashed
            return Runner(call, library_of(arrays[0]), self._compile), addresses
        if runner is None:
            runner = Runner(call, library_of(arrays[0]), self._compile)
            self._remember(key, runner)
        return runner, addresses

    def _remember(self, key: Hashable, runner: Runner) -> None:
        with _insertion:
            if len(self._runners) >= CAPACITY:
                del self._runners[next(iter(self._runners))]
            self._runners[key] = runner


def _identify(options: Hashable, arrays: tuple[Array, ...]) -> tuple[list[int], Hashable]:
    """The arrays' addresses, and the call's key."""
    library = BY_TYPE[type(arrays[0])]
    addresses = [*map(library.address, arrays)]
    has_memory = all(addresses)  # nothing else sets apart a tensor whose storage was freed
    return addresses, (options, has_memory, *map(library.signature, arrays), *map(alignment_of, addresses))


def _adopt(name: str, array: Array) -> Array:
    library = library_of_named(name, array)
    library.check_use(name, array, written=name in ("out", "workspace"))
    return library.adopt(array)
