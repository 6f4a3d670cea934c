"""The warm-call cache. A call that has been seen before is one lookup, an allocation and its launches."""

from collections.abc import Callable, Hashable
from functools import partial
from threading import Lock
from typing import Any, Protocol
from weakref import WeakSet

from einfold.arrays import BY_TYPE, NUMPY, Array, Library, library_of
from einfold.core.forks import delays_fork
from einfold.core.sampled_lru import SampledLru, Stamped

from .call import WRITTEN, converted, describe_call, name_arrays, split_host_runs, split_workspace, without_host_runs
from .fallbacks import library_call, numpy_fallback, refuse_overrides
from .host_runs import count_of, integers, is_on_host, spec_of
from .loading import ArrayFunction, Planner, load_call
from .request import REPORTED, UNSCALED, Request, Scaling, read_scalars, split_scale

CAPACITY = 20_480
_SCALARS_WITHOUT_C, _SCALARS_WITH_C = (1, 0, UNSCALED), read_scalars(1, None, has_c=True)  # by default
_registration = Lock()
_caches: "WeakSet[Cache]" = WeakSet()
# Blocks enters itself here when it is imported, with the function that takes any call that has one.
SPARSE_ROUTES: dict[type, Callable[..., Array]] = {}


class Cache(Protocol):
    def forget(self) -> None: ...


class Tracer(Protocol):
    """Takes the calls that the array library must see."""

    def prepare(
        self, request: Request, library: Library, named: dict[str, Array], limit: int | None, scaling: Scaling
    ) -> tuple[ArrayFunction, str]:
        """The function for the call, and its device."""

    def is_compiling(self) -> bool:
        """Whether this code is being read by a compiler, and not run."""

    def compile(self, *arguments: Any) -> Array:
        """What such a compiler gets in place of `Dispatcher.run`."""


class _Entry(Stamped):
    __slots__ = "device", "library", "run"

    def __init__(self, run: ArrayFunction, device: str, library: Library) -> None:
        self.run, self.device, self.library = run, device, library


class Dispatcher:
    """Keeps a loaded function for each kind of call that it has planned, up to CAPACITY.

    With no `tracer`, it runs every call on the arrays' memory, unseen by their library. With `only_planned`, every
    call must pass through `plan`, so none goes to the `fallbacks`.
    """

    def __init__(self, plan: Planner, tracer: Tracer | None = None, *, only_planned: bool = False) -> None:
        self._plan, self._tracer, self._only_planned = plan, tracer, only_planned
        self._is_compiling = tracer.is_compiling if tracer else bool  # bound now, for the sake of warm calls
        self._warm: SampledLru[_Entry] = SampledLru(CAPACITY)
        register_cache(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as of a pickled Plan, starts with no warm calls, and `forget_warm_calls` knows of it."""
        return partial(Dispatcher, only_planned=self._only_planned), (self._plan, self._tracer)

    def forget(self) -> None:
        self._warm = SampledLru(CAPACITY)

    def run_plain(self, request: tuple[Any, ...], operands: tuple[Array, ...]) -> Array:
        """`run` with none of its options, in fewer microseconds."""
        if self._is_compiling() and self._tracer:
            return self._tracer.compile(request, operands)
        try:
            library = BY_TYPE[type(operands[0])]
            key: Hashable = request, library.signature(operands)
            entry = self._warm.by_key.get(key)
        except Exception:
            key = entry = None
        try:
            if entry is None and key is not None:
                entry = self._prepare_plain(key, Request(*request), library, name_arrays(operands), None, UNSCALED)
            if entry is not None:
                entry.last_use = self._warm.clock
                run = entry.run
                return run(operands, 1, 0)
            if operands and not self._only_planned and (run_sparse := SPARSE_ROUTES.get(type(operands[0]))):
                return run_sparse(request, operands, 1, 0, None, (request, operands, (), None, UNSCALED))
        except REPORTED as error:
            raise Request(*request).explain(error, operands) from None
        return self.run(request, operands)

    def run(
        self,
        request: tuple[Any, ...],
        operands: tuple[Array, ...],
        out: Array = None,
        c: Array = None,
        alpha: Any = 1,
        beta: Any = None,
        workspace: Any = None,
        stream: Any = None,
        scale_a: Any = None,
        scale_b: Any = None,
        runs: Array = None,
        rows: Array = None,
    ) -> Array:
        """`request` is a Request's first fields. A bare tuple is quicker to make.

        A Groups or a Scale has been through `take_apart`. The runs may be on the host, in any form, or on the device.
        """
        if self._is_compiling() and self._tracer:
            options = out, c, alpha, beta, workspace, stream, scale_a, scale_b, runs, rows
            return self._tracer.compile(request, operands, *options)
        try:
            limit = buffer = None
            if beta is scale_a is scale_b is None and type(alpha) is int and alpha == 1:
                alpha, beta, scaling = _SCALARS_WITHOUT_C if c is None else _SCALARS_WITH_C
            else:
                number_a, scale_a = split_scale("scale_a", scale_a)
                number_b, scale_b = split_scale("scale_b", scale_b)
                alpha, beta, scaling = read_scalars(alpha, beta, c is not None, number_a, number_b)
            if workspace is not None:
                limit, buffer = split_workspace(workspace)
            arrays = signed = operands
            kind = request
            if scaling is not UNSCALED or not (out is c is workspace is scale_a is scale_b is runs is None):
                for extra in c, scale_a, scale_b, runs, rows, out, buffer:
                    if extra is not None:
                        arrays += (extra,)
                signed = arrays
                kind = request, scaling, limit, c is None, scale_a is None, scale_b is None, out is None, buffer is None
                if runs is not None:
                    if on_host := is_on_host(runs):  # their values are checked on every call
                        at = len(operands) + (c is not None) + (scale_a is not None) + (scale_b is not None)
                        signed = arrays[:at] + arrays[at + 1 :]
                    kind = kind, count_of(runs) if on_host else None, rows is None

            try:
                library = BY_TYPE[type(arrays[0])]
                key: Hashable = kind, library.signature(signed)
                entry = self._warm.by_key.get(key)
            except Exception:  # an array to convert, or a mistake: `_prepare` tells which
                key = entry = None
            if entry is None:
                extras = c, scale_a, scale_b, runs, rows, out, buffer
                for array in () if self._only_planned else arrays:
                    if run_sparse := SPARSE_ROUTES.get(type(array)):
                        return run_sparse(
                            kind, arrays, alpha, beta, stream, (request, operands, extras, limit, scaling)
                        )
                fields, named = Request(*request), name_arrays(operands, extras)
                if key is None or not (entry := self._prepare_plain(key, fields, library, named, limit, scaling)):
                    is_bare = scaling is UNSCALED and workspace is stream is None
                    may_hand_over = is_bare and self._tracer is not None and not self._only_planned
                    if not (hand_over := may_hand_over and library_call(fields, operands, out)):
                        entry, arrays = self._prepare(fields, named, limit, scaling, kind)

            if entry is not None:
                entry.last_use = self._warm.clock
                if stream is None:
                    result = entry.run(arrays, alpha, beta)
                else:
                    with entry.library.on_stream(stream, entry.device):
                        result = entry.run(arrays, alpha, beta)
                return entry.library.hand_back(result, out)
        except REPORTED as error:
            raise Request(*request).explain(error, operands) from None
        return hand_over and hand_over()  # its errors are the library's own

    def _prepare_plain(
        self, key: Any, request: Request, library: Library, named: dict[str, Array], limit: int | None, scaling: Scaling
    ) -> _Entry | None:
        """What `_prepare` comes to for arrays that need no converting and no tracing. None for any others."""
        signed, host_runs = split_host_runs(request, named)
        if request.dtype is not None or not library.are_plain(signed.values()):  # a dtype may be one of NumPy's own
            return None
        for name in WRITTEN:
            if name in named:
                library.check_writeable(name, named[name])
        warm, call = self._warm, describe_call(request, library, signed | host_runs, limit, scaling)
        entry = _Entry(load_call(call, library, self._plan), call.device, library)
        warm.add(key, entry)
        return entry

    def _prepare(
        self, request: Request, named: dict[str, Array], limit: int | None, scaling: Scaling, kind: Hashable
    ) -> tuple[_Entry, tuple[Array, ...]]:
        """The entry, and the arrays as it takes them."""
        if self._tracer:
            refuse_overrides(named)
        library, signed = converted(without_host_runs(named))
        has_host_runs = len(signed) < len(named)
        tracer = self._tracer if library.is_traced(signed.values()) else None
        may_loop = library is NUMPY and scaling == UNSCALED and not (self._only_planned or request.groups)
        if may_loop and (run := numpy_fallback(request, signed)):
            return _Entry(run, "cpu", library), tuple(signed.values())
        if not tracer:
            signed = {name: library.adopt(array) for name, array in signed.items()}
        named = named | signed
        warm, arrays = self._warm, tuple(named.values())
        try:
            key: Hashable = kind, library.signature(tuple(signed.values()))
            entry = warm.by_key.get(key)  # there may be one for the arrays as they are now, converted
        except (TypeError, LookupError, RuntimeError):  # an option cannot be hashed, or a traced array has no signature
            key = entry = None
        if entry is not None:
            return entry, arrays
        if tracer and has_host_runs:
            run, device = _traced_with_host_runs(tracer, request, library, named, limit, scaling)
        elif tracer:
            run, device = tracer.prepare(request, library, named, limit, scaling)
        else:
            host_runs = {"runs": spec_of(request, named["runs"])} if has_host_runs else {}
            call = describe_call(request, library, signed | host_runs, limit, scaling)
            run, device = load_call(call, library, self._plan), call.device
        if self._tracer and "out" not in named and (as_subclass := library.subclass_maker(signed.values())):
            run = _followed_by(run, as_subclass)
        entry = _Entry(run, device, library)
        if key is not None:
            warm.add(key, entry)
        return entry, arrays


def _traced_with_host_runs(
    tracer: Tracer, request: Request, library: Library, named: dict[str, Array], limit: int | None, scaling: Scaling
) -> tuple[ArrayFunction, str]:
    """The tracer gets the runs as an array of the operands' library, still on the host and not yet checked."""
    at = [*named].index("runs")

    def as_array(runs: Array) -> Array:
        return runs if library_of(runs) is library else library.host_vector(integers(request, runs))

    run, device = tracer.prepare(request, library, named | {"runs": as_array(named["runs"])}, limit, scaling)
    return lambda arrays, alpha, beta: run((*arrays[:at], as_array(arrays[at]), *arrays[at + 1 :]), alpha, beta), device


def _followed_by(run: ArrayFunction, finish: Callable[[Array], Array]) -> ArrayFunction:
    return lambda arrays, alpha, beta: finish(run(arrays, alpha, beta))


@delays_fork
def register_cache(cache: Cache) -> None:
    """For `forget_warm_calls`."""
    with _registration:
        _caches.add(cache)


@delays_fork
def forget_warm_calls() -> None:
    """Each kind of call is prepared again when it is next made. Kernels stay loaded.

    A call that another thread is preparing meanwhile is added to the old cache, and so is forgotten too.
    """
    with _registration:
        for cache in _caches:
            cache.forget()
