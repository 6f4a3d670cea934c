"""The report of a benchmark: a row for each case, on the terminal and in a CSV, and then the geometric means."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from statistics import geometric_mean
from typing import Generic, TypeVar

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from . import plots
from .harness import Result
from .output_files import open_csv
from .sparse_case import AnyCase

_Case = TypeVar("_Case", bound=AnyCase)


class Report(Generic[_Case]):
    """Rows are padded to widths known in advance. They print as they come, and nothing is ever cut to fit."""

    def __init__(self, console: Console, cases: Sequence[_Case], peers: Sequence[str], recorded: Sequence[str] = ()):
        self._console, self._cases, self._peers, self._recorded = console, cases, peers, recorded
        self._peer_titles = [f"{peer}*" if peer in recorded else peer for peer in peers]
        self._name_width = max(cell_len(name) for case in cases for name in (case.name, _group_title(case)))
        self._dtype_width = max(len("dtype"), *(len(case.dtype.name) for case in cases))
        self._suite: str | None = None

    def measure_each(
        self,
        measure: Callable[[_Case], Result],
        device: str,
        csv: Path | None,
        plot: Path | None,
        footnote: Callable[[Sequence[Result]], None] | None = None,
    ) -> list[Result]:
        """After Ctrl-C, the cases measured so far are still saved, summarised and drawn."""
        results: list[Result] = []
        with open_csv(csv) if csv else nullcontext() as writer:
            bandwidth = plots.bandwidth_of(device) if writer else 0
            try:
                with progress_bar(self._console) as bar:
                    task = bar.add_task("", total=len(self._cases))
                    for case in self._cases:
                        bar.update(task, completed=len(results), description=case.name, refresh=True)
                        results.append(measure(case))
                        if writer:
                            writer.write([self.csv_row(results[-1], device, bandwidth)])
                        self.add(results[-1])
            finally:
                if results:
                    self.summarise(results)
                    if footnote:
                        footnote(results)
                    if plot:
                        plots.draw(results, plot, device, self._recorded)
        return results

    def add(self, result: Result, remark: str = "") -> None:
        case = result.case
        times = [f"{title} us".rjust(10) for title in ("einfold", *self._peer_titles)]
        titles = [*times, "floor us", "TFLOP/s", "GB/s", "of floor", "speed-up"]
        if case.suite != self._suite:
            self._suite = case.suite
            self.say("")
            self._row(case.suite, "dtype", titles, titles, style="bold")
        seconds = [result.seconds, *map(result.peers.get, self._peers), result.floor]
        cells = [
            *(number(value and value * 1e6, ".1f") for value in seconds),
            number(result.tflops, ".1f" if (result.tflops or 0) >= 10 else ".3f"),
            number(result.gigabytes_per_second, ".1f"),
            number(result.share_of_floor, ".0%"),
            number(result.speedup, ".2f"),
        ]
        self._row(case.name, case.dtype.name, cells, titles, style="" if result.passed else "red", remark=remark)
        if result.seconds and (plain := result.plain_seconds):
            self.say(f"  {result.seconds / plain - 1:+.1%} on the {plain * 1e6:.1f} us without bias or activation")
        for note in result.notes:
            if result.passed:
                self.say(f"  ! {note}", "yellow")
            else:
                self.say(f"  {result.status.upper()}: {note}", "red")

    def summarise(self, results: Sequence[Result]) -> None:
        against_peers = [f"vs {title}" for title in self._peer_titles]
        titles = ["passed", "of floor", "worst", *against_peers, "vs best peer", "worst"]
        self.say("")
        self.say("Geometric means. A speed-up is the peer's time over einfold's.")
        self._row("suite", "dtype", titles, titles, style="bold")
        for (title, dtype), group in _groups(results):
            passed = sum(result.passed for result in group)
            cells = [
                f"{passed}/{len(group)}",
                number(mean(result.share_of_floor for result in group), ".0%"),
                number(least(result.share_of_floor for result in group), ".0%"),
                *(number(mean(r.over_time(r.peers.get(peer)) for r in group), ".2f") for peer in self._peers),
                number(mean(result.speedup for result in group), ".2f"),
                number(least(result.speedup for result in group), ".2f"),
            ]
            self._row(title, dtype, cells, titles, style="" if passed == len(group) else "red")
        if failures := [result.case for result in results if not result.passed]:
            names = ", ".join(f"{case.name} ({case.dtype})" for case in failures)
            self.say(f"{len(failures)} of {len(results)} cases did not pass, and are not in the means: {names}", "red")

    def csv_row(self, result: Result, device: str, bandwidth: float) -> dict[str, object]:
        """A peer's column is `<peer>_us`, or `<peer>_recorded_us` if it was not run."""
        case = result.case
        peer_columns = {peer: f"{peer}_recorded_us" if peer in self._recorded else f"{peer}_us" for peer in self._peers}
        return {
            "suite": case.suite,
            "group": case.group,
            "name": case.name,
            "dtype": case.dtype.name,
            "status": result.status,
            "einfold_us": _microseconds(result.seconds),
            "plain_us": _microseconds(result.plain_seconds),
            "floor_us": _microseconds(result.floor),
            **{column: _microseconds(result.peers.get(peer)) for peer, column in peer_columns.items()},
            "speedup": result.speedup,
            "share_of_floor": result.share_of_floor,
            "tflops": result.tflops,
            "gb_per_s": result.gigabytes_per_second,
            "error": result.error,
            "eq": case.equation,
            "extents": " ".join(f"{label}={extent}" for label, extent in case.extents.items()),
            "device": device,
            "notes": "; ".join(result.notes),
            "peak_gb_per_s": bandwidth / 1e9,
        }

    def say(self, line: str, style: str = "") -> None:
        self._console.print(Text(line, style), soft_wrap=True)

    def _row(
        self, name: str, dtype: str, cells: Sequence[str], titles: Sequence[str], style: str, remark: str = ""
    ) -> None:
        numbers = "  ".join(cell.rjust(max(len(title), 7)) for cell, title in zip(cells, titles, strict=True))
        padding = " " * (max(self._name_width, len("suite")) - cell_len(name))
        self.say(f"{name}{padding}  {dtype:<{self._dtype_width}}  {numbers}  {remark}".rstrip(), style)


def progress_bar(console: Console, *, auto_refresh: bool = False) -> Progress:
    """By default it is redrawn only on request, because a drawing thread would disturb the timings."""
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    is_shown = console.is_terminal
    return Progress(*columns, console=console, auto_refresh=auto_refresh, transient=True, disable=not is_shown)


def _groups(results: Sequence[Result]) -> Iterator[tuple[tuple[str, str], list[Result]]]:
    """The results by group title and type.

    A suite of several groups also gets an entry for all of them, and none for a group of one case.
    """
    for suite in dict.fromkeys(result.case.suite for result in results):
        whole, groups = [result for result in results if result.case.suite == suite], defaultdict(list)
        for result in whole:
            groups[_group_title(result.case), result.case.dtype.name].append(result)
        yield from ((key, group) for key, group in groups.items() if len(group) > 1 or len(groups) == 1)
        if len(groups) > 1:
            yield (suite, "all"), whole


def _group_title(case: AnyCase) -> str:
    return f"{case.suite}, {case.group}" if case.group else case.suite


def mean(values: Iterable[float | None]) -> float | None:
    known = list(filter(None, values))
    return geometric_mean(known) if known else None


def least(values: Iterable[float | None]) -> float | None:
    return min(filter(None, values), default=None)


def number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _microseconds(seconds: float | None) -> float | None:
    return None if seconds is None else seconds * 1e6
