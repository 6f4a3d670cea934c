"""The routes through the tiled kernel: each family that suits the types, and perhaps a copy of the result."""

from collections.abc import Callable
from functools import lru_cache
from math import inf

from ...config import Config
from ...problem import Problem, size
from ...rounding import round_up
from ..gpu import Gpu
from ..launch import Place, Route, Schedule
from . import mma, params, rates, tiled, wgmma
from .constraints import Constraints
from .design import WORKSPACE_ALIGNMENT, Design
from .family import Family
from .result_copy import ResultCopy
from .search import Scored, Side, best_design

_FAMILIES: tuple[Callable[[Problem, Gpu], Family | None], ...] = (
    wgmma.family_for,
    mma.mma_family_for,
    mma.fma_family_for,
)
_LONGEST_GROUP = 2**30
_FALLBACK = Config(family="mma.sync")


def families(problem: Problem, gpu: Gpu) -> list[Family]:
    groups = problem.m, problem.n, problem.k, problem.l
    can_index = sum(map(len, groups)) <= params.MAX_MODES and all(size(group) <= _LONGEST_GROUP for group in groups)
    return [family for find in _FAMILIES if problem.b and can_index and (family := find(problem, gpu))]


def best_tiled(problem: Problem, gpu: Gpu, config: Config, limit: float, to_beat: float) -> Route | None:
    copied = None
    if copy := ResultCopy.of(problem, config, limit):
        staged = _direct(copy.staged, gpu, config, copy.room, to_beat - copy.seconds)
        copied = staged and copy.after(staged)
    return _direct(problem, gpu, config, limit, copied.seconds if copied else to_beat) or copied


def sides_by_family(problem: Problem, gpu: Gpu, config: Config, limit: float) -> list[tuple[Side, Side]]:
    """Raises ValueError if some family suits the types but none could follow the Config."""
    found, refusals, swapped = [], [], problem.swapped() if problem.b else problem
    pairs = zip(families(problem, gpu), families(swapped, gpu), strict=True)
    suitable = [(family, mirror) for family, mirror in pairs if config.family in (None, family.name)]
    # The quickest come first, and the first that can take any strides leaves no use for the rest.
    last = next((index for index, (family, _) in enumerate(suitable) if family.gathers), len(suitable))
    for family, mirror in suitable[: last + 1]:
        room = limit - 2 * WORKSPACE_ALIGNMENT if family.splits_operands else limit  # for the gate
        try:
            constraints = Constraints.of(problem, family, config, max(room, 0))
        except ValueError as refusal:
            refusals.append(refusal)
            continue
        as_given = Side(problem, False, family, gpu, constraints)
        found.append((as_given, Side(swapped, True, mirror, gpu, constraints.on_side(True))))
    if refusals and not found:
        raise refusals[-1]
    return found


def guard_seconds(family: Family) -> float:
    """See `_guarded`."""
    return 2 * rates.EXTRA_LAUNCH_SECONDS * family.splits_operands


def route_of(design: Design, seconds: float, problem: Problem, gpu: Gpu, config: Config) -> Route:
    if design.family.splits_operands:
        return Route(seconds + guard_seconds(design.family), _guarded(design, problem, gpu, config))
    return Route(seconds, tiled.schedule(design, gpu, config))


def _direct(problem: Problem, gpu: Gpu, config: Config, limit: float, to_beat: float) -> Route | None:
    best = Scored(inf, None)
    for sides in sides_by_family(problem, gpu, config, limit):
        extra = guard_seconds(sides[0].family)
        if (scored := best_design(sides, to_beat - extra)).design:
            best, to_beat = scored, scored.seconds + extra
    return route_of(best.design, best.seconds, problem, gpu, config) if best.design else None


def _guarded(design: Design, problem: Problem, gpu: Gpu, config: Config) -> Schedule:
    """Splitting into bf16 fails for Inf, NaN and extreme exponents. Packing raises a flag if it meets one, and then
    f64 tensor cores do the work. The host never looks: both are launched, and one of them returns at once."""
    plain = _fallback(problem, gpu, inf)
    if plain.workspace_size > design.workspace_size:
        plain = _fallback(problem, gpu, design.workspace_size)
    gate = Place("workspace", round_up(design.workspace_size, WORKSPACE_ALIGNMENT))
    split, end = tiled.schedule(design, gpu, config, gate), gate.offset + WORKSPACE_ALIGNMENT
    launches = *split.launches, *(launch.behind(gate, 1) for launch in tiled.schedule(plain, gpu, _FALLBACK).launches)
    note = "redone by mma.sync in float64 if an operand has Inf, NaN, or a nonzero value outside 2^-100 to 2^60"
    zeroed = range(split.zeroed.start if split.zeroed else gate.offset, end)
    return Schedule(launches, end, (*split.summary, note), zeroed, split.choice)


@lru_cache(maxsize=4)  # a tuner asks for each of its candidates
def _fallback(problem: Problem, gpu: Gpu, limit: float) -> Design:
    (sides,) = sides_by_family(problem, gpu, _FALLBACK, limit)
    for side in sides:
        side.may_pack = False  # a launch of many blocks takes long even to do nothing
        side.may_count = False  # packing would have written over the counters
    plain = best_design(sides).design
    assert plain is not None
    return plain
