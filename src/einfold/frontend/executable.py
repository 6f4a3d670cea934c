"""Loads a Program's kernels, and runs its steps on addresses."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import add, itemgetter
from typing import Any

from einfold.core.dtypes import DType
from einfold.engines.protocol import Engine, Launcher

from .call import Call
from .program import Program
from .request import Number, as_type
from .slicing import WHOLE, Slicing

# A step with all that does not change from call to call worked out. It has:
# - the launcher;
# - what picks its tensors' addresses, and its scratch's, from the call's;
# - alpha and beta;
# - their type, if they are still to be multiplied by the caller's.
_LoadedStep = tuple[Launcher, Callable[[list[int]], tuple[int, ...]], Number, Number, DType | None]
# For each address that differs between slices, its position and its shift; and the steps to run.
_LoadedSlice = tuple[Sequence[tuple[int, int]], Sequence[_LoadedStep]]
_MOST_SLICES_KEPT = 64  # More are worked out as they run, so that a warm call stays small.


class Executable:
    """Holds no data, so any number of threads and streams may run it at once.

    A call's addresses are its arrays', the result's, a null, and then those of places in the workspace.
    """

    def __init__(self, call: Call, program: Program, engine: Engine[Any, Any]) -> None:
        result, extras = len(call.operands), []
        for operand in call.extras:
            extras.append(result if operand else None)
            result += operand is not None
        null, offsets = result + 1, [*program.offsets]
        c, scale_a, scale_b, runs, rows, _, _ = [position or null for position in extras]
        positions = [null, result, c, scale_a, scale_b]  # by slot
        positions += *range(len(call.operands)), *range(null + 1, null + 1 + len(offsets))

        # Every kernel is loaded before the first is launched, so that a failure leaves `out` as it was.
        steps = sum(program.short_steps.values(), program.steps)
        loaded: list[_LoadedStep] = []
        for step, launcher in zip(steps, engine.load([step.schedule for step in steps]), strict=True):
            scratch, scalar, (alpha, beta) = null, step.problem.scalar, step.scalars
            if step.schedule.workspace_size:
                scratch = null + 1 + len(offsets)
                offsets.append(step.scratch_offset)
            grouping = (runs, rows) if step.problem.grouping else ()
            pick = itemgetter(*map(positions.__getitem__, step.slots), scratch, *grouping)
            if step.shifts:
                launcher = _shifted(launcher, (*step.shifts, 0))
            scaled_in = scalar if step.has_epilogue and any(call.scaling) else None
            loaded.append((launcher, pick, as_type(alpha, scalar), as_type(beta, scalar), scaled_in))
        self._offsets, self._steps = offsets, loaded
        self._slices: Iterable[_LoadedSlice] | None = None
        if program.slicing:
            slices = _Slices(program, program.slicing, loaded, [positions[slot] for slot in program.slicing.slots])
            self._slices = list(slices) if len(program.slicing) <= _MOST_SLICES_KEPT else slices

    def run(self, addresses: list[int], result: int, workspace: int, alpha: Number, beta: Number, stream: int) -> None:
        """`addresses` are those of the call's arrays. The list is used up."""
        addresses += result, 0
        for offset in self._offsets:
            addresses.append(workspace + offset)
        if self._slices is None:
            _launch(self._steps, addresses, alpha, beta, stream)
            return
        starts = addresses.copy()
        for shifts, steps in self._slices:
            for position, shift in shifts:
                addresses[position] = starts[position] + shift
            _launch(steps, addresses, alpha, beta, stream)


class _Slices:
    """The slices of a program, in order. `moving` are the positions of the addresses that they shift."""

    def __init__(self, program: Program, slicing: Slicing, loaded: list[_LoadedStep], moving: list[int]) -> None:
        count, self._slicing, self._moving = len(program.steps), slicing, moving
        kinds = enumerate((WHOLE, *program.short_steps))
        self._variants = {short: loaded[index * count : (index + 1) * count] for index, short in kinds}
        self._main = next(index for index, step in enumerate(program.steps) if step.main)

    def __iter__(self) -> Iterator[_LoadedSlice]:
        for shifts, short, opens, closes in self._slicing:
            # The first step clears the total, and those after the main one deliver it.
            steps = self._variants[short][0 if opens else 1 : None if closes else self._main + 1]
            yield tuple(zip(self._moving, shifts, strict=True)), steps


def _shifted(launcher: Launcher, shifts: tuple[int, ...]) -> Launcher:
    return lambda addresses, alpha, beta, stream: launcher(tuple(map(add, addresses, shifts)), alpha, beta, stream)


def _launch(steps: Sequence[_LoadedStep], addresses: list[int], alpha: Number, beta: Number, stream: int) -> None:
    for launcher, pick, step_alpha, step_beta, scaled_in in steps:
        if scaled_in:
            step_alpha, step_beta = as_type(step_alpha * alpha, scaled_in), as_type(step_beta * beta, scaled_in)
        launcher(pick(addresses), step_alpha, step_beta, stream)
