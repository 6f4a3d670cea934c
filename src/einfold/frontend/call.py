"""A call with its arrays described: everything that planning may depend on."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from einfold.arrays import NUMPY, Array, Library, Operand, Spec, library_for_specs, library_of
from einfold.core.problem import EPILOGUE_INPUTS, Role
from einfold.engines import engine_for
from einfold.engines.protocol import GROUPING_TABLE, Engine, Threads

from .host_runs import is_on_host, spec_of
from .request import UNSCALED, Request, Scaling, check_operand_count, whole_count

WRITTEN = ("out", "workspace")
# A call's arrays are its operands, then those of these that it has. The runs are a Groups' sizes or ends.
EXTRAS = (*EPILOGUE_INPUTS, *GROUPING_TABLE, *WRITTEN)
_NONE_OF_THEM = (None,) * len(EXTRAS)
# Set by a program that calls on NumPy arrays and has threads of its own. It reads their number.
host_thread_setting: ContextVar[Callable[[], int] | None] = ContextVar("host_thread_setting", default=None)


class Call(NamedTuple):
    request: Request
    operands: tuple[Operand, ...]
    c: Operand | None = None
    scale_a: Operand | None = None  # a scale that is a number is part of alpha
    scale_b: Operand | None = None
    out: Operand | None = None
    buffer: Operand | None = None  # the caller's workspace
    workspace_limit: int | None = None
    scaling: Scaling = UNSCALED
    torch_rules: bool = False
    tf32: bool = False  # whether products of float32 and complex64 may round their factors
    shares_cores: bool = False  # whether the array library's threads will want the CPU between calls
    thread_setting: Callable[[], int] | None = None  # reads the array library's own limit
    threads: Threads | None = None  # to plan for, in place of the current ones
    out_overlaps: bool = False  # whether writing to `out` would change something still to be read
    runs: Operand | None = None  # on the host, they are described as the engine gets them: contiguous int64
    rows: Operand | None = None

    def current_threads(self) -> Threads:
        return current_threads(self.engine, self.thread_setting, self.shares_cores)

    @property
    def device(self) -> str:
        return self.operands[0].spec.device

    @property
    def engine(self) -> Engine[Any, Any]:
        return engine_for(self.operands[0].spec.device)

    @property
    def scratch_limit(self) -> int | None:
        """The most bytes for temporaries and scratch together."""
        limit, max_bytes = self.workspace_limit, self.request.max_bytes
        return max_bytes if limit is None else limit if max_bytes is None else min(limit, max_bytes)

    def workspace_limit_above(self, offset: int) -> int | None:
        """What that leaves to a step whose scratch starts at this offset."""
        return None if (limit := self.scratch_limit) is None else max(limit - offset, 0)

    @property
    def epilogue_inputs(self) -> dict[Role, Operand]:
        """Those of c and the scales that the call has."""
        if self.c is self.scale_a is self.scale_b is None:
            return {}
        return {role: operand for role in EPILOGUE_INPUTS if (operand := getattr(self, role))}

    @property
    def epilogue_reads(self) -> dict[Role, Operand]:
        """The same, but for a c whose beta is 0."""
        inputs, (_, beta_type) = self.epilogue_inputs, self.scaling
        if self.c and not beta_type:
            del inputs["c"]
        return inputs

    @property
    def extras(self) -> tuple[Operand | None, ...]:
        return self.c, self.scale_a, self.scale_b, self.runs, self.rows, self.out, self.buffer

    @property
    def arrays(self) -> dict[str, Operand]:
        """All of them, by name, in the order in which an ArrayFunction takes them."""
        return name_arrays(self.operands, self.extras)


def current_threads(engine: Engine[Any, Any], setting: Callable[[], int] | None, shares_cores: bool) -> Threads:
    setting = host_thread_setting.get() or setting
    return engine.allowed_threads(setting() if setting else None, shares_cores=shares_cores or bool(setting))


def split_workspace(workspace: Any) -> tuple[int | None, Array]:
    """The `workspace` argument as a byte limit and a buffer, of which one at most is not None."""
    return (whole_count("workspace", workspace), None) if isinstance(workspace, Number) else (None, workspace)


def name_arrays(operands: Sequence[Array], extras: Sequence[Array] = ()) -> dict[str, Array]:
    """The arrays that are present, by the names that errors give them."""
    check_operand_count(len(operands))
    named = {}
    for index, operand in enumerate(operands):
        named[f"operand {index}"] = operand
    for index, array in enumerate(extras):
        if array is not None:
            named[EXTRAS[index]] = array
    return named


def without_host_runs(arrays: dict[str, Array]) -> dict[str, Array]:
    """Those that must be of one library, and on one device."""
    if "runs" in arrays and is_on_host(arrays["runs"]):
        return {name: array for name, array in arrays.items() if name != "runs"}
    return arrays


def split_host_runs(request: Request, arrays: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Spec]]:
    """The same, and a Spec in place of any runs on the host."""
    others = without_host_runs(arrays)
    return others, {} if others is arrays else {"runs": spec_of(request, arrays["runs"])}


def converted(arrays: Mapping[str, Array]) -> tuple[Library, dict[str, Array]]:
    """The one library of a call's arrays, and each as a plain array of it."""
    libraries = {name: _library_of_named(name, array) for name, array in arrays.items()}
    for name in filter(libraries.__contains__, WRITTEN):
        libraries[name].check_writeable(name, arrays[name])
    if any(library.takes_numbers for library in libraries.values()):
        libraries = {name: libraries[name] for name, x in arrays.items() if not isinstance(x, Number | np.generic)}
    if any(library.takes_numpy for library in libraries.values()):
        libraries = {name: library for name, library in libraries.items() if library is not NUMPY or name in WRITTEN}
    first, library = next(iter(libraries.items()))
    for name, other in libraries.items():
        if other is not library:
            raise TypeError(f"The libraries differ: {first} is from {library.name} but {name} is from {other.name}.")
    return library, {name: library.convert(array) for name, array in arrays.items()}


def _library_of_named(name: str, array: Array) -> Library:
    try:
        return library_of(array)
    except TypeError as error:
        raise TypeError(f"In {name}: {error}") from None


def check_devices(devices: Mapping[str, object]) -> None:
    first = devices["operand 0"]
    for name, device in devices.items():
        if device != first:
            raise ValueError(f"The devices differ: operand 0 is on {first} but {name} is on {device}.")


def describe_call(
    request: Request, library: Library | None, arrays: Mapping[str, Array | Spec], limit: int | None, scaling: Scaling
) -> Call:
    """`arrays` are the library's, adopted, or Specs. With no library, they are all Specs. So are host runs."""
    described = {
        name: Operand(x) if library is None or isinstance(x, Spec) else library.describe(x)
        for name, x in arrays.items()
    }
    host_runs = None
    if "runs" in described and described["runs"].spec.device == "cpu":
        host_runs = Operand(spec_of(request, described.pop("runs").spec))
    device = described["operand 0"].spec.device
    for operand in described.values():
        if operand.spec.device != device:
            check_devices({name: each.spec.device for name, each in described.items()})
    library, torch_rules = (library, library.torch_rules) if library else library_for_specs(device)
    request, engine = request.checked(), engine_for(device)
    if not library.has_strides:
        request = request._replace(order="C")
    tf32 = engine.has_tf32 and (library.allows_tf32() if request.precision is None else request.precision != "highest")
    c, scale_a, scale_b, runs, rows, out, buffer = map(described.pop, EXTRAS, _NONE_OF_THEM)
    threaded = library if engine.has_threads else NUMPY  # so that a GPU's plan serves every library
    settings = torch_rules, tf32, threaded.has_threads, threaded.thread_setting
    operands, runs = tuple(described.values()), runs or host_runs
    return Call(request, operands, c, scale_a, scale_b, out, buffer, limit, scaling, *settings, None, False, runs, rows)
