"""The harness that `bench`, `profile` and `tune` share: check each contestant, then time the right ones in turns.

`measure` applies it to one case, with einfold and its peers as the contestants.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Generic

from einfold.core.config import Config
from einfold.testing import Run, Timer, Tolerances
from einfold.testing.timer import Key

from . import sparse_checking
from .case import Case
from .checking import Reference, Verdict
from .inputs import Fill, einfold_call, random_inputs
from .machine import Machine
from .sparse_case import AnyCase, SparseCase


class Harness(Generic[Key]):
    """Contestants that compute one result. The speed of a wrong answer means nothing, so it is never timed."""

    def __init__(self, timer: Timer | Machine) -> None:
        self._timer = timer
        self._runs: dict[Key, Run] = {}
        self.faults: dict[Key, str] = {}  # why each of the others was left out

    def __len__(self) -> int:
        return len(self._runs)

    def add(self, key: Key, run: Run, check: Callable[[Run], Verdict] | None = None) -> Verdict:
        """Enter a contestant, unless the check finds a fault in it."""
        verdict = check(run) if check else Verdict()
        if verdict.fault:
            self.faults[key] = verdict.fault
        else:
            self._runs[key] = run
        return verdict

    def warm_up(self) -> None:
        for run in self._runs.values():
            run()

    def time(self, repeats: int | None = None) -> dict[Key, float]:
        """The median seconds of each contestant."""
        return self._timer.time(self._runs, repeats)


def check_runs(run: Run) -> Verdict:
    """The only check of a peer: that it raises no error."""
    try:
        run()
    except Exception as error:
        return Verdict(_describe(error))
    return Verdict()


class Status(StrEnum):
    OK = "ok"
    WRONG = "wrong"
    FAILED = "failed"


@dataclass(frozen=True)
class Options:
    config: Config | None = None  # for einfold's call
    fill: Fill | None = None
    verify: bool = True
    tolerances: Tolerances | None = None  # in place of those that rounding explains
    dump: Path | None = None  # where to list the wrong elements
    is_timed: bool = True
    peers: Collection[str] | None = None  # only these
    repeats: int | None = None
    timer: Timer | None = None  # in place of the machine's


@dataclass(frozen=True)
class Result:
    """Times are in seconds. Only a case that passed has any."""

    case: AnyCase
    status: Status
    error: float | None = None
    floor: float | None = None
    seconds: float | None = None
    peers: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    plain_seconds: float | None = None  # einfold's without the bias and the activation, timed in the same turns
    failure: type[Exception] | None = None

    @property
    def passed(self) -> bool:
        return self.status is Status.OK

    @property
    def best_peer(self) -> float | None:
        return min(self.peers.values(), default=None)

    @property
    def speedup(self) -> float | None:
        return self.over_time(self.best_peer)

    @property
    def share_of_floor(self) -> float | None:
        return self.over_time(self.floor)

    @property
    def tflops(self) -> float | None:
        return self.over_time(self.case.flops / 1e12)

    @property
    def gigabytes_per_second(self) -> float | None:
        return self.over_time(self.case.bytes / 1e9)

    def over_time(self, amount: float | None) -> float | None:
        return amount / self.seconds if amount and self.seconds else None


def measure(machine: Machine, case: AnyCase, options: Options | None = None) -> Result:
    """Whatever goes wrong is in the result, so that one case does not end a long run."""
    try:
        if isinstance(case, SparseCase):
            return _measure_sparse(machine, case, options or Options())
        return _measure(machine, case, options or Options())
    except Exception as error:
        return Result(case, Status.FAILED, notes=(_describe(error),), failure=type(error))


def _measure(machine: Machine, case: Case, options: Options) -> Result:
    inputs = random_inputs(machine, case, options.fill)
    ours = partial(einfold_call(case, inputs), config=options.config)

    def check(run: Callable[..., object]) -> Verdict:
        reference = Reference(machine, case, inputs)
        out = reference.poisoned()
        run(out=out)
        return Verdict.of(reference.check(out, options.tolerances, options.dump))

    harness = Harness[str](options.timer or machine)
    fault, error = harness.add("einfold", ours, check if options.verify else None)
    if fault:
        return Result(case, Status.WRONG, error, notes=(fault,))
    if not options.is_timed:
        if not options.verify:
            ours()
        return Result(case, Status.OK, error)

    if case.bias or case.activation:
        # A GPU's clock drifts with its heat, so only times taken in turns show what an epilogue costs.
        harness.add("plain", partial(ours, c=None, beta=None, activation=None))
    return _timed(machine, case, options, harness, machine.peers(case, inputs), error)


def _measure_sparse(machine: Machine, case: SparseCase, options: Options) -> Result:
    """Of the options, only those for the peers and the timing apply."""
    operands, harness = sparse_checking.random_operands(machine, case), Harness[str](options.timer or machine)
    ours = sparse_checking.einfold_call(case, operands)
    fault, error = harness.add("einfold", ours, partial(sparse_checking.check, machine, case, operands))
    if fault:
        return Result(case, Status.WRONG, error, notes=(fault,))
    return _timed(machine, case, options, harness, machine.sparse_peers(case, operands), error)


def _timed(
    machine: Machine,
    case: AnyCase,
    options: Options,
    harness: Harness[str],
    peers: Mapping[str, Run],
    error: float | None,
) -> Result:
    """The harness has einfold, whose result passed with this error."""
    harness.warm_up()  # the check may have planned another call, with `out`
    for name, run in peers.items():
        if options.peers is None or name in options.peers:
            harness.add(name, run, check_runs)
    notes = tuple(f"{name} failed: {fault}" for name, fault in harness.faults.items())
    floor = machine.floor_seconds(case)
    times = harness.time(options.repeats)
    seconds, plain_seconds = times.pop("einfold"), times.pop("plain", None)
    return Result(case, Status.OK, error, floor, seconds, times, notes, plain_seconds)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
