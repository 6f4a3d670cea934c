"""Counts a program's calls, and adds them to a trace when the recording ends."""

import os
import warnings
import weakref
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path
from string import ascii_letters

from einfold.arrays.spec import dense_strides
from einfold.core.dtypes import accumulator_for, complex64, float32
from einfold.core.problem import MAX_ALIGNMENT, Equation
from einfold.frontend.program import Program
from einfold.frontend.request import UNSCALED

from .appending import append, locked
from .json_lines import MAX_LINE_CHARACTERS, read_text
from .trace import MAX_COUNT, MAX_DISTINCT_CALLS, Trace, TracedCall, line_of, trace_in

_BEYOND_LIMITS = "a size or type beyond a trace's limits"


class TraceRecorder:
    """Raises OSError or ValueError at once for a file that cannot be added to. Later trouble only warns."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self._process = Path(path).absolute(), os.getpid()  # the program may change its folder
        with locked(self._path):
            self._room = MAX_DISTINCT_CALLS - len(trace_in(self._path, read_text(self._path).split("\n")).calls)
        # Threads can step an itertools.count with no lock.
        self._counters: dict[TracedCall | str, Iterator[int]] = {}
        self._by_identity: dict[int, tuple[weakref.ref[Program], Iterator[int]]] = {}

    def add(self, program: Program) -> None:
        identity = id(program)
        if identity not in self._by_identity:
            entry = traced_call(program)
            if entry not in self._counters and len(self._counters) >= self._room:
                entry = _BEYOND_LIMITS
            reference = weakref.ref(program, lambda _: self._by_identity.pop(identity, None))
            self._by_identity[identity] = reference, self._counters.setdefault(entry, count())
        next(self._by_identity[identity][1])

    def save(self) -> None:
        if os.getpid() != self._process:  # a forked child would write its parent's calls again
            return
        trace = Trace(self._path.name)
        for entry, counter in self._counters.copy().items():
            if calls := next(counter):
                trace.add(entry, calls)
        try:
            with locked(self._path) as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
                ends_a_line = file.read() in (b"", b"\n")  # an editor may leave the last one open
                append(file, "".join(f"{line}\n" for line in chain([""] * (not ends_a_line), trace.lines())).encode())
        except (OSError, ValueError) as error:
            warnings.warn(f"einfold could not save the trace {self._path}. {error}", stacklevel=1)
        if trace.left_out:
            warnings.warn(f"{trace.omissions} A suite can record those.", stacklevel=1)


def traced_call(program: Program) -> TracedCall | str:
    """The plain `einsum` that does the same work, or else what the call has that a trace cannot describe."""
    if obstacle := _obstacle(program):
        return obstacle
    call, operands = program.call, program.call.operands
    dtype, is_on_gpu = operands[0].spec.dtype, call.device != "cpu"
    asked = call.request.conjugated
    conj = tuple(dtype.kind == "complex" and x.conjugate != (place in asked) for place, x in enumerate(operands))
    try:
        traced = TracedCall(
            _lettered(program.equation),
            tuple(operand.spec.shape for operand in operands),
            tuple(operand.spec.strides for operand in operands),
            dtype,
            tuple(operand.alignment if is_on_gpu else MAX_ALIGNMENT for operand in operands),  # a CPU is indifferent
            conj,
            "high" if call.tf32 and dtype in (float32, complex64) else "highest",
        )
    except ValueError:
        return _BEYOND_LIMITS
    return traced if len(line_of(traced, MAX_COUNT)) <= MAX_LINE_CHARACTERS else _BEYOND_LIMITS


def _obstacle(program: Program) -> str | None:
    call, request, result, equation = program.call, program.call.request, program.result, program.equation
    if request.groups:
        return "groups"
    if call.scaling != UNSCALED or call.epilogue_reads or request.activation or any(x.negative for x in call.operands):
        return "an epilogue"
    types, accumulators = {x.spec.dtype for x in call.operands}, {step.problem.accumulator for step in program.steps}
    if types != {result.dtype} or accumulators - {accumulator_for(result.dtype)}:
        return "mixed types"
    is_misplaced = call.out and call.device != "cpu" and call.out.alignment < MAX_ALIGNMENT
    is_broadcast = any(equation.extents[x] > 1 for x in set(equation.output).difference(*equation.varying))
    if not result.has_strides(dense_strides(result.shape)) or is_misplaced or is_broadcast or call.out_overlaps:
        return "a result in a layout of its own"
    if len(call.operands) == 1 and not equation.summed:
        return "a copy where einsum gives a view"
    has_path = len(call.operands) > 2 and request.optimize is not True
    if has_path or call.scratch_limit is not None or (request.config and request.config.keywords):
        return "a path, a Config or a memory limit"
    return None


def _lettered(equation: Equation) -> str:
    """The caller's own labels, if they are all letters. Raises ValueError if there are more labels than letters."""
    labels = dict.fromkeys(chain(*equation.inputs))
    letters = labels if labels.keys() <= set(ascii_letters) else ascii_letters[: len(labels)]
    names = dict(zip(labels, letters, strict=True))
    *inputs, output = ("".join(map(names.__getitem__, term)) for term in (*equation.inputs, equation.output))
    return f"{','.join(inputs)}->{output}"
