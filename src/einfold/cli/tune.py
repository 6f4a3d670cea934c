"""`einfold tune`, and its table of outcomes."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import typer
from rich.cells import cell_len, set_cell_size

from einfold.core.problem import Problem
from einfold.engines.cuda.decide import tuning_file
from einfold.plans import TUNING_SECONDS
from einfold.profiler import suite, tuning
from einfold.profiler.case import Case, dtype_named
from einfold.profiler.cutlass.space import Space
from einfold.profiler.devices import open_for_tuning
from einfold.profiler.output_files import check_overwrite, check_writable, open_csv
from einfold.profiler.tuning import Job, Outcome

MOST_CASES = 10_000  # hours of tuning
_COLUMNS = "suite", "name", "dtype", "step", "round", "estimated_us", "us", "workspace", "fault", "summary", "choice"

_TUNABLE = ", ".join(sorted([*suite.DENSE, *suite.WITH_GROUPS_OR_SCALES]))


def tune(
    subjects: Annotated[
        list[str],
        typer.Argument(help=f"One equation, such as 'mk,kn->mn'; or suites ({_TUNABLE}) and files."),
    ],
    extents: Annotated[str | None, typer.Option(help="An equation's, such as m=64,128,nk=4096.")] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(help="This type, not the case's own or an equation's bfloat16. Repeatable.")
    ] = None,
    patterns: Annotated[
        list[str] | None, typer.Option("--filter", "-k", help="Only cases whose name matches this glob. Repeatable.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option(dir_okay=False, help="The tuning file. By default, the one that calls read.")
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Also tune the problems that the file already has.")] = False,
    seconds: Annotated[float, typer.Option(help="About the longest to spend timing one problem.")] = TUNING_SECONDS,
    csv: Annotated[Path | None, typer.Option(dir_okay=False, help="Save every candidate's times here.")] = None,
) -> None:
    """Check and time the planner's candidates on the GPU, and keep the quickest for later calls."""
    tuning.checked_seconds(seconds)
    if extents is not None and all(map(suite.is_named_by, subjects)):
        raise ValueError(f"--extents does not go with the suite {subjects[0]}.")
    if any("->" in subject for subject in subjects) or extents is not None:
        if len(subjects) > 1 or patterns:
            raise ValueError("an equation and its --extents go alone, with no suite or --filter.")
        cases = _sweep(subjects[0], extents, dtype or ["bfloat16"])
    else:
        cases = suite.dense(suite.select(subjects, patterns=patterns or (), dtypes=dtype or ()), "tune")
    path = file or tuning_file.location()
    if csv:
        check_overwrite("--csv", csv, [*map(Path, subjects), path])
        check_writable(csv)
    tuning_file.read(path)  # a damaged one is named before torch is loaded
    machine = open_for_tuning()
    steps = [(case, number, problem) for case in cases for number, problem in enumerate(case.steps, 1)]
    report = _Report(steps)
    tuning_file.check_writable(path)
    with ExitStack() as stack:
        writer = csv and stack.enter_context(open_csv(csv, _COLUMNS))
        workers = tuning.worker_processes()
        stack.callback(workers.shutdown, cancel_futures=True)
        report.begin(machine.gpu.name, path)
        stack.callback(report.summarise)  # after Ctrl-C too, as the problems that are done are kept
        jobs = [Job(problem, sizes=list(map(len, case.runs))) for case, _, problem in steps]
        for index, outcome in tuning.tune(jobs, machine, workers, path, again=again, gpu_seconds=seconds):
            report.add(index, outcome)
            if writer and isinstance(outcome, Outcome):
                writer.write(_csv_rows(*steps[index][:2], outcome))
    if not report.passed:
        raise typer.Exit(1)


def _sweep(equation: str, extents: str | None, dtypes: list[str]) -> list[Case]:
    space, types = Space.of(equation, extents, {}), dict.fromkeys(map(dtype_named, dtypes))
    if len(space) * len(types) > MOST_CASES:
        raise ValueError(f"--extents makes {len(space) * len(types):,} cases. The limit is {MOST_CASES:,}.")
    cases, terms = [], "".join(equation.split())
    for dtype, point in product(types, space):
        name = ",".join(f"{labels}={extent}" for labels, extent in point.extents.items()) or equation
        cases.append(Case(name, terms, point.extent_of_each_label(), dtype, suite=equation))
    return cases


def _csv_rows(case: Case, step: int, outcome: Outcome) -> Iterator[dict[str, object]]:
    for number, choice, estimate, workspace_size, seconds, fault in outcome.trials:
        figures = number, estimate * 1e6, seconds and seconds * 1e6, workspace_size, fault
        cells = case.suite, case.name, case.dtype.name, step, *figures, str(choice), json.dumps(choice.to_json())
        yield dict(zip(_COLUMNS, cells, strict=True))


class _Report:
    def __init__(self, steps: Sequence[tuple[Case, int, Problem]]) -> None:
        self._cases = [case for case, *_ in steps]
        self._names = [case.name + f", step {number}" * (len(case.steps) > 1) for case, number, _ in steps]
        self._width = max(len("suite"), *(cell_len(name) for name in self._names + [c.suite for c in self._cases]))
        self._type_width = max(len(case.dtype.name) for case in self._cases)
        self._speedups = defaultdict[tuple[str, str], list[float]](list)
        self._start = time.perf_counter()
        self.passed = True

    def begin(self, gpu: str, path: Path) -> None:
        print(f"Problems: {len(self._cases)}. Device: {gpu}. Tuning file: {path}\n")
        self._row("case", "dtype", "untuned us", "tuned us", "speed-up", "tried", last="choice")

    def add(self, index: int, outcome: Outcome | MemoryError) -> None:
        case, name = self._cases[index], self._names[index]
        if isinstance(outcome, MemoryError):
            self.passed = False
            self._row(name, case.dtype.name, *"----", last=f"FAILED: {outcome}")
            return
        times = (f"{seconds * 1e6:.1f}" for seconds in (outcome.untuned_seconds, outcome.seconds))
        tried = str(outcome.candidates or "earlier")
        self._row(name, case.dtype.name, *times, f"{outcome.speedup:.2f}", tried, last=str(outcome.choice))
        self._speedups[case.suite, case.dtype.name].append(outcome.speedup)
        for trial in outcome.faults:
            self.passed = False
            print(f"  WRONG, and left out: {trial.choice}. {trial.fault}")

    def summarise(self) -> None:
        every = [speedup for speedups in self._speedups.values() for speedup in speedups]
        if len(every) > 1:
            print("\nGeometric means. A speed-up is the untuned time over the tuned one.")
            self._row("suite", "dtype", "problems", "speed-up", "largest")
            for (title, dtype), speedups in (*self._speedups.items(), (("all", ""), every)):
                self._row(title, dtype, str(len(speedups)), f"{geometric_mean(speedups):.3f}", f"{max(speedups):.2f}")
        print(f"\nSaved {len(every)} of {len(self._cases)} in {time.perf_counter() - self._start:.1f} s.")

    def _row(self, name: str, dtype: str, *cells: str, last: str = "") -> None:
        figures = " ".join(each.rjust(10) for each in cells)
        print(f"{set_cell_size(name, self._width)}  {dtype:<{self._type_width}} {figures}  {last}".rstrip(), flush=True)
