"""Makes a Call a function of one library's arrays, which allocates, checks addresses and launches."""

import sys
import traceback
import warnings
from collections.abc import Callable
from ctypes import addressof
from functools import partial

from numpy.exceptions import ComplexWarning

from einfold.arrays import NUMPY, Array, Library, Spec
from einfold.arrays.spec import exact_spec
from einfold.core.dtypes import uint8
from einfold.core.forks import cached_property
from einfold.core.problem import Equation
from einfold.core.stopwatch import timed

from .call import Call, current_threads
from .executable import Executable
from .host_runs import HostRuns
from .lowering import could_use_tf32
from .overlap import Aliasing, check_buffer, check_buffer_address
from .program import Program, announce, listeners
from .request import UNSCALED, Number, as_type
from .tensors import ABSENT, FIRST_OPERAND, RESULT

Planner = Callable[[Call], Program]
# Takes the operands, followed by those of the EXTRAS that the call has; alpha; beta.
ArrayFunction = Callable[[tuple[Array, ...], Number, Number], Array]
_PLAIN_SLOTS = {  # by the number of operands
    1: (FIRST_OPERAND, ABSENT, ABSENT, RESULT, ABSENT, ABSENT),
    2: (FIRST_OPERAND, FIRST_OPERAND + 1, ABSENT, RESULT, ABSENT, ABSENT),
}
_MAY_NOT_FIT = 1 << 32  # bytes


def load_call(call: Call, library: Library, plan: Planner) -> ArrayFunction:
    """Plan and load. The function holds no data, so any number of threads and streams may use it at once."""
    program = plan(call)
    run = _load_program(call, program, library, plan)
    if call.threads or not program.threads:
        return run
    runs = {program.threads: run}
    # `call.current_threads` would work these out again for every call.
    current = partial(current_threads, call.engine, call.thread_setting, call.shares_cores)

    def following_thread_limits(arrays: tuple[Array, ...], alpha: Number, beta: Number) -> Array:
        if (threads := current()) not in runs:
            runs[threads] = load_call(call._replace(threads=threads), library, plan)
        return runs[threads](arrays, alpha, beta)

    return following_thread_limits


@timed("compiling")
def _load_program(call: Call, program: Program, library: Library, plan: Planner) -> ArrayFunction:
    if program.is_view:
        return viewer_for(program.equation, library)
    if program.shortcut and library is NUMPY and not call.buffer:  # a Plan's program may meet other arrays
        return _announcing(program, program.shortcut.run) if listeners else program.shortcut.run
    if _is_one_step(call, program) and library.has_streams and not listeners:
        return _OneStep(call, program, library, plan).run
    return _AnySteps(call, program, library, plan).run


def _is_one_step(call: Call, program: Program) -> bool:
    if program.workspace_size or program.drops_imaginary or call.scaling != UNSCALED or any(call.extras):
        return False
    is_plain = len(program.steps) == 1 and program.steps[0].slots == _PLAIN_SLOTS.get(len(call.operands))
    return is_plain and bool(program.result.shape)


def viewer_for(equation: Equation, library: Library) -> ArrayFunction:
    """For one operand and no sum. The library's own views keep its records, of owners and of gradients."""
    labels, diagonals = list(equation.inputs[0]), []
    for label in equation.inputs[0]:
        if len(axes := [axis for axis, other in enumerate(labels) if other == label][:2]) == 2:
            diagonals.append(axes)
            labels = [other for axis, other in enumerate(labels) if axis not in axes] + [label]
    order = [labels.index(label) for label in equation.output]

    def view(arrays: tuple[Array, ...], *_: Number) -> Array:
        array = arrays[0]
        for first, second in diagonals:
            array = library.diagonal(array, first, second)
        array = library.permute(array, order)
        return array if order else library.scalar(array)

    return view


def _announcing(program: Program, run: ArrayFunction) -> ArrayFunction:
    def announcing(arrays: tuple[Array, ...], alpha: Number, beta: Number) -> Array:
        announce(program)
        return run(arrays, alpha, beta)

    return announcing


def _callers_level() -> int:
    """The `stacklevel` of the code that called einfold. A first call is deeper than a warm one."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, name in enumerate(modules, 1) if not name.startswith("einfold.")), 1)


def _allocator(spec: Spec, name: str, library: Library) -> Callable[[], Array]:
    """What memory cannot hold is refused now, and not after the kernels are compiled."""
    allocate = library.allocator(spec, name)
    if spec.nbytes > _MAY_NOT_FIT:
        allocate()
    return allocate


class _FollowingTf32:
    """A call that names no precision follows its library's setting, which may change between calls."""

    __slots__ = "_call", "_library", "_other", "_plan", "allows_tf32", "tf32"

    def __init__(self, call: Call, library: Library, plan: Planner) -> None:
        self._call, self._library, self._plan = call, library, plan
        self.tf32, self.allows_tf32 = call.tf32, library.allows_tf32
        self._other: ArrayFunction | None = None

    @classmethod
    def if_needed(cls, call: Call, program: Program, library: Library, plan: Planner) -> "_FollowingTf32 | None":
        for step in program.steps if call.request.precision is None and call.engine.has_tf32 else ():
            if could_use_tf32(step.problem.a, step.problem.b, step.problem.accumulator):
                return cls(call, library, plan)
        return None

    def run_at_other(self, arrays: tuple[Array, ...], alpha: Number, beta: Number) -> Array:
        self._other = self._other or load_call(self._call._replace(tf32=not self.tf32), self._library, self._plan)
        return self._other(arrays, alpha, beta)


class _OneStep:
    """What `_AnySteps` comes to in the commonest call: one bare step from the operands to a new array.

    It keeps nothing of the plan, so that thousands of them take little memory and little of the collector's time.
    """

    __slots__ = "_address", "_alpha", "_beta", "_current_stream", "_has_b", "_launcher", "_new_result", "_precision"

    def __init__(self, call: Call, program: Program, library: Library, plan: Planner) -> None:
        (step,), self._has_b = program.steps, len(call.operands) == 2
        self._precision = _FollowingTf32.if_needed(call, program, library, plan)
        self._new_result = _allocator(program.result, "result", library)
        self._address, self._current_stream = library.address, library.stream_reader(program.result.device)
        (self._launcher,) = call.engine.load([step.schedule])
        (alpha, beta), scalar = step.scalars, step.problem.scalar
        self._alpha, self._beta = as_type(alpha, scalar), as_type(beta, scalar)

    def run(self, arrays: tuple[Array, ...], alpha: Number, beta: Number) -> Array:
        if (precision := self._precision) and precision.allows_tf32() != precision.tf32:
            return precision.run_at_other(arrays, alpha, beta)
        launch, address, new_result, stream = self._launcher, self._address, self._new_result, self._current_stream
        a, b, result = address(arrays[0]), address(arrays[1]) if self._has_b else 0, new_result()
        launch((a, b, 0, address(result), 0, 0, 0), self._alpha, self._beta, stream())
        return result


class _AnySteps:
    """Around an Executable: reads the arrays' addresses, checks them, allocates, and finds the stream."""

    def __init__(self, call: Call, program: Program, library: Library, plan: Planner) -> None:
        self._call, self._library, self._plan, self._engine = call, library, plan, call.engine
        self._announced = program if listeners else None
        self._workspace_size, self._drops_imaginary = program.workspace_size, program.drops_imaginary
        self._is_scalar, device = not program.result.shape, call.device
        # An `out` that turns out to overlap an input takes another program, which may need less.
        self._checks_size_later = bool(call.out and call.buffer and call.buffer.spec.nbytes < program.workspace_size)
        if call.buffer:
            check_buffer(call.buffer.spec, 0 if self._checks_size_later else program.workspace_size)
        self._aliasing = Aliasing(call) if call.out or call.buffer else None
        self._precision = _FollowingTf32.if_needed(call, program, library, plan)
        if not call.out:
            self._new_result = _allocator(program.result, "result", library)
        if program.workspace_size and not call.buffer:
            workspace = exact_spec((program.workspace_size,), uint8, (1,), device)
            self._new_workspace = _allocator(workspace, "workspace", library)
        self._current_stream = library.stream_reader(device)
        self._host_runs = None
        if call.runs and call.runs.spec.device == "cpu":
            self._host_runs = HostRuns(call.request, program.equation.extents)
            self._runs_at = [*call.arrays].index("runs")
        self._executable = Executable(call, program, self._engine)

    @cached_property
    def _through_temporary(self) -> ArrayFunction:
        return load_call(self._call._replace(out_overlaps=True), self._library, self._plan)

    def run(self, arrays: tuple[Array, ...], alpha: Number, beta: Number) -> Array:
        if (precision := self._precision) and precision.allows_tf32() != precision.tf32:
            return precision.run_at_other(arrays, alpha, beta)
        call, library = self._call, self._library
        address, out, buffer = library.address, call.out, call.buffer
        if self._host_runs:
            at = self._runs_at
            ends = self._host_runs.checked_ends(arrays[at])  # alive until the call returns
            addresses = [*map(address, arrays[:at]), addressof(ends), *map(address, arrays[at + 1 :])]
        else:
            addresses = [*map(address, arrays)]
        if self._aliasing:
            if buffer:
                check_buffer_address(buffer.spec, addresses[-1])
                self._aliasing.check_buffer(addresses)
            if out and not call.out_overlaps and self._aliasing.out_overlaps(addresses):
                return self._through_temporary(arrays, alpha, beta)
            if self._checks_size_later and buffer:
                check_buffer(buffer.spec, self._workspace_size)
        if self._drops_imaginary:
            warnings.warn(f"{call.request} discards an imaginary part.", ComplexWarning, stacklevel=_callers_level())

        result = arrays[-2 if buffer else -1] if out else self._new_result()
        base = 0
        if self._workspace_size:
            workspace = arrays[-1] if buffer else self._new_workspace()
            base = address(workspace)
        stream = self._current_stream()
        if self._announced:
            announce(self._announced)
        self._executable.run(addresses, address(result), base, alpha, beta, stream)
        if not library.has_streams:
            self._engine.wait(stream)
        if out:
            library.mark_written(result)
            return result
        return library.scalar(result) if self._is_scalar else result
