"""Running a list of cases, with progress, a report and a CSV."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from .case import Case
from .csv_log import CsvLog
from .machine import Machine
from .race import RaceOptions, Result, race
from .recorded import MAX_DRIFT, PEER, Recording
from .report import Report


def run_bench(
    cases: Sequence[Case],
    machine: Machine,
    *,
    repeats: int | None = None,
    recording: Recording | None = None,
    csv_path: Path | None = None,
) -> list[Result]:
    """Measure and report each case. After Ctrl-C, the cases measured so far are still summarised and saved."""
    recorded = (PEER,) if recording else ()
    peers = machine.peer_names + recorded
    console = Console()
    report = Report(console, cases, peers, recorded)
    results: list[Result] = []

    def conclude() -> None:
        if results:
            report.summarise(results)
        if results and recording:
            _explain_recording(report, recording, results)

    with ExitStack() as stack:
        log = None
        if csv_path:
            file = stack.enter_context(csv_path.open("w", encoding="utf-8", newline=""))
            log = CsvLog(file, machine.name, peers, recorded)
        largest = max(case.footprint for case in cases)
        report.say(f"Cases: {len(cases)}, of up to {largest / 1e6:,.0f} MB. Device: {machine.name}.")
        stack.callback(conclude)
        for case in stack.enter_context(closing(_with_progress(console, cases))):
            result = race(machine, case, RaceOptions(repeats=repeats))
            if recording:
                result = recording.applied_to(result)
            results.append(result)
            if log:
                log.add(result)
            report.add(result)
    return results


def _with_progress(console: Console, cases: Sequence[Case]) -> Generator[Case, None, None]:
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # It is redrawn only between cases, because a drawing thread would disturb the timings.
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            bar.update(task, completed=done, description=case.name, refresh=True)
            yield case


def _explain_recording(report: Report, recording: Recording, results: Sequence[Result]) -> None:
    report.say("* cuTENSOR was not run. Its time is a recorded one, scaled by torch's time now over torch's time then.")
    if doubtful := sum(result.passed and recording.has_drifted(result) for result in results):
        report.say(
            f"! In {doubtful} of the cases torch is not within {MAX_DRIFT:.0%} of a recorded time. "
            "Find out why before quoting a mean that includes them.",
            "yellow",
        )
