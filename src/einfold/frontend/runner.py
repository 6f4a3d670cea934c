"""Launches a Program on the arrays of one library."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

from numpy.exceptions import ComplexWarning

from ..arrays import Array, Library, Spec
from ..dtypes import DType, uint8
from ..problem import EPILOGUE_INPUTS
from .call import Call
from .compiler import check_buffer
from .engines import Launcher, load_on
from .lowering import could_use_tf32
from .overlap import Aliasing
from .program import Launch, Program
from .scalars import Number, as_type

Compile = Callable[[Call], Program]


class _Loaded(NamedTuple):
    """A launch with its kernels loaded, and with all that does not change from call to call worked out."""

    launcher: Launcher
    slots: tuple[int, ...]
    scratch_offset: int | None
    alpha: Number
    beta: Number
    scaled_in: DType | None  # set if alpha and beta are still to be multiplied by the caller's

    @classmethod
    def of(cls, launch: Launch, call: Call) -> Self:
        step, schedule, offset = launch
        launcher, scratch_offset = load_on(call.device, schedule), offset if schedule.workspace_size else None
        scalar = step.problem.scalar
        alpha, beta = (as_type(sign, scalar) for sign in step.signs)
        return cls(
            launcher, step.slots, scratch_offset, alpha, beta, scalar if step.main and any(call.scaling) else None
        )


class Runner:
    """Holds no data, so any number of threads and streams may use it at once."""

    def __init__(self, call: Call, library: Library, compile_: Compile) -> None:
        self.library, self.device = library, call.device
        self._call, self._compile = call, compile_
        self._program = program = compile_(call)
        if call.buffer:
            check_buffer(call.buffer, program.workspace_size)
        self._aliasing = Aliasing(call) if call.out or call.buffer else None
        self._operand_count = len(call.operands)
        positions = {role: index for index, role in enumerate(call.epilogue_inputs, self._operand_count)}
        self._epilogue_positions = [positions.get(role, 0) for role in EPILOGUE_INPUTS]  # in `arrays`; 0 if absent
        self._follows_tf32_setting = (
            call.request.precision is None
            and call.device != "cpu"
            and any(could_use_tf32(launch.step.problem) for launch in program.launches)
        )
        self._new_result = library.allocator(program.result)
        self._new_workspace = library.allocator(Spec(program.workspace_size, uint8, device=call.device))
        self._current_stream = library.stream_reader(call.device)
        # Every kernel is loaded before the first is launched, so that a failure leaves `out` as it was.
        self._launches = [_Loaded.of(launch, call) for launch in program.launches]

    @cached_property
    def _through_temporary(self) -> "Runner":
        return Runner(replace(self._call, out_overlaps=True), self.library, self._compile)

    @cached_property
    def _at_other_precision(self) -> "Runner":
        return Runner(replace(self._call, tf32=not self._call.tf32), self.library, self._compile)

    def __call__(self, arrays: tuple[Array, ...], addresses: list[int], alpha: Number, beta: Number) -> Array:
        """`arrays` are the operands, then those of c, the scales, out and the workspace buffer that the call has."""
        call, program, library = self._call, self._program, self.library
        if self._follows_tf32_setting and library.allows_tf32() != call.tf32:
            return self._at_other_precision(arrays, addresses, alpha, beta)
        if self._aliasing:
            if call.buffer:
                self._aliasing.check_buffer(addresses)
            if call.out and not call.out_overlaps and self._aliasing.out_overlaps(addresses):
                return self._through_temporary(arrays, addresses, alpha, beta)
        if program.drops_imaginary:
            warnings.warn(f"{call.request} discards an imaginary part.", ComplexWarning, stacklevel=4)

        if call.out:
            result = arrays[-2 if call.buffer else -1]
        elif program.is_view:
            result = library.restride(arrays[0], program.result)
        else:
            result = self._new_result()
        table = [0, library.address(result)]
        for position in self._epilogue_positions:
            table.append(position and addresses[position])
        table += addresses[: self._operand_count]
        base = 0
        if program.workspace_size:
            workspace = arrays[-1] if call.buffer else self._new_workspace()
            base = library.address(workspace)
            table += [base + offset for offset in program.offsets]

        stream = self._current_stream()
        for launcher, (a, b, c, d, scale_a, scale_b), offset, step_alpha, step_beta, scaled_in in self._launches:
            if scaled_in:
                step_alpha, step_beta = as_type(step_alpha * alpha, scaled_in), as_type(step_beta * beta, scaled_in)
            scratch = 0 if offset is None else base + offset
            launcher(
                table[a],
                table[b],
                table[c],
                table[d],
                scratch,
                step_alpha,
                step_beta,
                stream,
                table[scale_a],
                table[scale_b],
            )

        if call.out:
            library.mark_written(result)
            return result
        return result if program.result.shape else library.scalar(result)
