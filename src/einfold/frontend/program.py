"""A planned call: plain data, which prints."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from einfold.arrays import Spec
from einfold.core.problem import ROLES, Equation, Modes, Problem, size
from einfold.engines.protocol import Shortcut, Threads

from .call import Call
from .lowering import Step
from .slicing import WHOLE, Slicing
from .tensors import RESULT


@dataclass(eq=False, repr=False)  # nothing compares one, and each method would slow the import
class Program:
    """The workspace holds the temporaries, at `offsets`, and above them each step's scratch."""

    call: Call
    equation: Equation
    result: Spec
    is_view: bool = False
    steps: tuple[Step, ...] = ()
    offsets: tuple[int, ...] = ()
    workspace_size: int = 0
    slicing: Slicing | None = None  # if there is one, the steps are those of a slice
    short_steps: Mapping[frozenset[str], tuple[Step, ...]] = field(default_factory=dict)  # by a slice's `short`
    threads: Threads | None = None  # those that it was planned for, if they mattered
    drops_imaginary: bool = False  # only unsafe casting allows it, and every call warns
    shortcut: Shortcut | None = None  # what NumPy arrays get in place of the steps

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self, details: Callable[[Step], Iterable[str]] = lambda step: ()) -> Iterator[str]:
        """`details` adds to what is said of each step."""
        call = self.call
        operands = ", ".join(_tensor(operand.spec) for operand in call.operands)
        yield f"{call.request} on {call.device}: {operands} -> {_tensor(self.result)}"
        if not self.steps:
            yield "a view of the operand: nothing runs" if self.is_view else "the result is empty: nothing runs"
        if self.slicing:
            yield f"{self.slicing}; the steps are those of one"
        for number, step in enumerate(self.steps, 1):
            problem = step.problem
            groups = zip("MNKL", (problem.m, problem.n, problem.k, problem.l), strict=True)
            target = "{} bytes of a temporary" if step.shifts else "a temporary of {} bytes"
            temporary = f", into {target.format(problem.bytes_of('d'))}" * (RESULT not in step.slots)
            yield f"step {number}: {step.title}{temporary}"
            yield f"  modes {' | '.join(_group(name, modes) for name, modes in groups)}"
            yield f"  types {_types(problem)}"
            yield from (f"  {line}" for line in (*_groups_and_scales(problem), *step.schedule.summary, *details(step)))
        if self.shortcut:
            yield f"NumPy arrays go straight to {self.shortcut.description}"
        if call.request.config and not call.engine.takes_config:
            yield f"{call.request.config} steers only the GPU, and is not used"
        runs = [
            (self.slicing.count(short) if self.slicing else 1, step.problem)
            for short, steps in {WHOLE: self.steps, **self.short_steps}.items()
            for step in steps
        ]
        yield total_line(
            self.workspace_size,
            sum(count * problem.flops for count, problem in runs),
            sum(count * problem.bytes for count, problem in runs),
            sum(count * (call.engine.floor_seconds(problem) or 0) for count, problem in runs),
        )


def total_line(workspace_size: int, flops: int, moved: int, floor_seconds: float | None) -> str:
    totals = [f"peak workspace {workspace_size} bytes", with_prefix(flops, "FLOP"), f"{with_prefix(moved, 'B')} moved"]
    return " | ".join([*totals, f"floor {floor_seconds * 1e6:.2f} us"] if floor_seconds else totals)


def _tensor(spec: Spec) -> str:
    return f"{spec.dtype}{list(spec.shape)}"


def _group(name: str, modes: Modes) -> str:
    extents = " ".join(f"{mode.label}={mode.extent}" for mode in modes)
    return f"{name}={size(modes)} ({extents})" if modes else f"{name}=1"


def _types(problem: Problem) -> str:
    parts = [
        f"{role.upper() if len(role) == 1 else role} {element.dtype}{' conjugated' * element.conjugate}"
        for role in ROLES
        if (element := problem.element(role))
    ]
    if problem.tf32:
        parts.append("TF32 allowed")
    parts.append(f"summed in {problem.accumulator}")
    if problem.scalar != problem.accumulator:
        parts.append(f"scaled in {problem.scalar}")
    if problem.activation:
        parts.append(f"then {problem.activation}")
    return " | ".join(parts)


def _groups_and_scales(problem: Problem) -> Iterator[str]:
    if grouping := problem.grouping:
        runs = f"{grouping.runs.dtype} {'sizes' if grouping.are_sizes else 'ends'} on the device"
        parts = [f"groups of {grouping.label} by {grouping.by}", "checked on the host" if grouping.on_host else runs]
        if grouping.rows:
            gathered = " and ".join(role.upper() if len(role) == 1 else role for role in grouping.gathered)
            parts.append(f"{grouping.rows.dtype} rows gather from the {grouping.source_rows} of {gathered}")
        yield " | ".join(parts)
    for role in problem.term_scales:
        blocks = " ".join(f"{block.label}={block.length}" for block in problem.blocks if block.role == role)
        yield f"{role} multiplies the terms{f', in blocks of {blocks}' * bool(blocks)}"


def with_prefix(count: int, unit: str) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.4g} {('', 'k', 'M', 'G', 'T', 'P')[power]}{unit}"


# Each is told of every Program as it runs, on any thread. A warm call that was loaded while there were none has not
# kept its Program, so whoever adds one must then call `forget_warm_calls`.
listeners: list[Callable[[Program], None]] = []


def announce(program: Program) -> None:
    for listener in tuple(listeners):  # one may leave meanwhile
        listener(program)
