"""From a described call to a Program."""

from dataclasses import replace
from functools import cache

from .. import debug
from ..problem import size
from ..rounding import round_up
from .arena import GRAIN
from .call import Call
from .checks import MAX_TERMS, is_view, settle
from .engines import is_one_gemm, schedule_on
from .lowering import Contraction, Lowering, Step
from .numpy_calls import numpy_call_for
from .program import Launch, Program
from .scalars import UNSCALED
from .slicing import MAX_SLICES, Fit, sliced_to_fit
from .type_rules import Types


def compile_call(call: Call) -> Program:
    contraction = _, equation, types, result, _ = settle(call)
    if is_view(contraction):
        program = Program(call, equation, result, is_view=True)
    elif result.size > MAX_TERMS:
        raise MemoryError(f"The result, of shape {result.shape}, would take {result.nbytes} bytes.")
    else:
        program = _scheduled(contraction) if result.size else Program(call, equation, result)
        one_gemm = is_one_gemm([launch.schedule for launch in program.launches])
        program = replace(program, numpy_call=numpy_call_for(call, equation, types, result, one_gemm))
        if call.request.casting == "unsafe":
            program = replace(program, drops_imaginary=_drops_imaginary(call, types))
    debug.trace(debug.PLANS, program)
    return program


def _scheduled(contraction: Contraction) -> Program:
    call = contraction.call
    lowered, arena, slicing = _fitted(contraction, call.scratch_limit)
    if arena.size > MAX_TERMS:
        raise MemoryError(f"The intermediates would take {arena.size} bytes. Pass max_bytes, or a better path.")
    if any(size(step.problem.kept + step.problem.k) > MAX_TERMS for step in lowered.steps):
        raise ValueError(f"One step would have more than 2**{MAX_TERMS.bit_length() - 1} terms.")
    schedule = cache(schedule_on)  # most steps are the same in a short slice

    def launch(step: Step, top: int, short: frozenset[str]) -> Launch:
        problem = slicing.shortened(step.problem, short) if slicing and short else step.problem
        offset = round_up(top, GRAIN)
        config = call.request.config if step.main else None
        return Launch(step, schedule(call.device, problem, config, call.room_above(offset), call.shares_cores), offset)

    launches = {
        short: tuple(launch(step, top, short) for step, top in zip(lowered.steps, arena.tops, strict=True))
        for short in (frozenset[str](), *(slicing.short_kinds if slicing else ()))
    }
    peak = max(arena.size, *(each.scratch_end for variant in launches.values() for each in variant))
    whole = launches.pop(frozenset())
    return Program(
        call, contraction.equation, contraction.result, False, whole, tuple(arena.offsets), peak, slicing, launches
    )


def _fitted(contraction: Contraction, limit: int | None) -> Fit:
    fit, call = Fit.of(Lowering(contraction, {}, presum=True)), contraction.call
    if limit is None or fit.arena.size <= limit:
        return fit
    is_bare = call.scaling == UNSCALED and not call.epilogue_inputs and not call.request.activation
    may_slice = is_bare and call.request.max_bytes is not None
    # Summing first saves time but takes room.
    if may_slice:
        fits = [sliced_to_fit(contraction, limit, presum=presum) for presum in (True, False)]
    else:
        fits = [Fit.of(Lowering(contraction, {}, presum=False))]
    if fitting := [fit for fit in fits if fit.arena.size <= limit]:
        return min(fitting, key=lambda fit: fit.work)
    least = min(fit.arena.size for fit in fits)
    needs = "out overlaps an input, and the temporary for it needs" if call.out_overlaps else "The temporaries need"
    needs += f" {least} bytes" + f" with up to {MAX_SLICES} slices" * may_slice
    if call.request.max_bytes is not None and least > call.request.max_bytes:
        raise MemoryError(f"{needs}, but max_bytes is {call.request.max_bytes}.")
    raise ValueError(f"{needs}, but the workspace is limited to {call.workspace_limit}.")


def _drops_imaginary(call: Call, types: Types) -> bool:
    conversions = [(operand.spec.dtype, types.common) for operand in call.operands] + [(types.scalar, types.result)]
    return any(source.kind == "complex" and target.kind not in ("complex", "bool") for source, target in conversions)
