"""`einfold bench`: measuring a list of cases, shrunk if need be, beside live or recorded peers; or replaying traces."""

import os
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from rich.console import Console

from einfold.distributed import Schedule
from einfold.profiler import plots, suite, trace
from einfold.profiler.devices import old_gpu, open_machine, unfair_setting
from einfold.profiler.harness import Options, Result, measure
from einfold.profiler.output_files import check_overwrite, check_writable
from einfold.profiler.report import Report
from einfold.profiler.saved_results import read_table
from einfold.profiler.sparse_case import AnyCase

from .bench_traces import bench_traces

QUICK_CPU_MB, CPU_MB = 12, 120
TENSOR_PARALLEL_SUITE = Path(suite.__file__).with_name("tensor_parallel.jsonl")
RECORDED_PEER = "cutensor"
MAX_DRIFT = 0.15
_KEY_COLUMNS, _TIME_COLUMNS = ("suite", "name", "dtype"), ("torch_us", "cutensor_us")


class DeviceType(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


class TransportName(StrEnum):
    gloo = "gloo"
    symmetric = "symmetric"
    nccl = "nccl"


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"Suites ({', '.join(suite.BUILT_IN)}), traces ({', '.join(trace.BUILT_IN)}; or '{trace.ALL}' for "
            "all of the device's), or .jsonl files of either. All suites if none is given.",
            metavar="SUITE|TRACE",
        ),
    ] = None,
    device: Annotated[
        DeviceType | None, typer.Option(case_sensitive=False, help="The GPU if there is one, else the CPU.")
    ] = None,
    dtype: Annotated[list[str] | None, typer.Option(help="Run in this type, not the case's own. Repeatable.")] = None,
    patterns: Annotated[
        list[str] | None, typer.Option("--filter", "-k", help="Only cases whose name matches this glob. Repeatable.")
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Two cases of each suite. By default, of the dense suites.")
    ] = False,
    repeats: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, help="Timed runs of each contestant. By default 5 to 15, or 1 for a trace."),
    ] = None,
    max_mb: Annotated[
        int | None, typer.Option(min=1, help=f"Scale cases down to this size. By default {CPU_MB} on a CPU.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(dir_okay=False, help="Save the rows here as they are measured.")] = None,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw a roofline and the speed-ups in this .png, .svg or .pdf.")
    ] = None,
    recorded: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Compare with cuTENSOR's H100 times in this CSV.")
    ] = None,
    precompiled: Annotated[
        bool, typer.Option("--precompiled", help="For traces: also start from the stock kernels of their types.")
    ] = False,
    with_torch: Annotated[bool, typer.Option("--torch", help="For traces on a CPU: time torch too.")] = False,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Time tensor-parallel products on the ranks that torchrun starts.")
    ] = False,
    schedules: Annotated[
        list[Schedule] | None, typer.Option("--schedule", help="With --distributed: only this one. Repeatable.")
    ] = None,
    transport: Annotated[
        TransportName | None,
        typer.Option(help="With --distributed. By default, symmetric memory within a node of GPUs."),
    ] = None,
) -> None:
    """Check einfold and time it beside its peers: warm on suites, or from a fresh start on traces."""
    if suites and any(map(trace.is_named_by, suites)):
        of_suites = {"--filter": patterns, "--quick": quick, "--max-mb": max_mb, "--plot": plot, "--recorded": recorded}
        of_ranks = {"--distributed": distributed, "--schedule": schedules, "--transport": transport}
        if given := [flag for flag, value in (of_suites | of_ranks).items() if value]:
            raise ValueError(f"{given[0]} does not go with a trace.")
        options = {"precompiled": precompiled, "with_torch": with_torch}
        raise typer.Exit(bench_traces(suites, device and device.value, dtype or (), repeats or 1, csv, **options))
    if distributed and recorded:
        raise ValueError("--recorded does not go with --distributed.")
    if recorded and max_mb:
        raise ValueError("--recorded does not go with --max-mb: its times are those of full-size cases.")
    if not distributed and (schedules or transport):
        raise ValueError("--schedule and --transport need --distributed.")
    sources = suites or (
        [str(TENSOR_PARALLEL_SUITE)] if distributed else suite.DENSE if quick else list(suite.BUILT_IN)
    )
    cases = suite.select(sources, patterns=patterns or (), dtypes=dtype or (), quick=quick)
    if precompiled or with_torch:
        raise ValueError("--precompiled and --torch are for traces.")
    recorded_peers = RecordedPeers(recorded) if recorded else None
    used = [Path(source) for source in (*(suites or ()), recorded) if source]
    for flag, output in (("--csv", csv), ("--plot", plot)):
        if output:
            check_overwrite(flag, output, used)
            used.append(output)
    if not (distributed and os.environ.get("RANK", "0") != "0"):  # the other ranks may be on other hosts
        if plot:
            plots.check(plot)
        if csv:
            check_writable(csv)

    def scaled_for(device_type: str) -> list[AnyCase]:
        limit = max_mb or (device_type == DeviceType.cpu and (QUICK_CPU_MB if quick else CPU_MB))
        return [suite.shrink(case, limit * 10**6) for case in cases] if limit else cases

    if distributed:
        if not find_spec("torch"):
            raise ValueError("--distributed needs torch, which is not installed.")
        from einfold.profiler import distributed_bench

        distributed_bench.require_matrix_products(suite.dense(cases, "--distributed"))
        with distributed_bench.join(device) as ranks:
            whole = suite.dense(scaled_for(ranks.device.type), "--distributed")
            sharded = distributed_bench.for_schedules(whole, schedules or Schedule, ranks.count)
            results = distributed_bench.measure_all(ranks, sharded, transport and transport.value, repeats, csv, plot)
    else:
        machine = open_machine(device)
        if recorded_peers and "H100" not in machine.name:
            raise ValueError(f"--recorded holds only on an H100, and this is {machine.name}.")
        if recorded_peers and RECORDED_PEER in machine.peer_names_for(cases):
            raise ValueError("--recorded stands in for cuTENSOR, which is installed here and is timed itself.")
        scaled = scaled_for(machine.device)
        # Advice comes after the last check, so that bad input gets its one line and no more.
        if device is None and (obstacle := old_gpu()):
            typer.echo(f"einfold: using the CPU: {obstacle}.", err=True)
        if advice := unfair_setting(machine.device):
            typer.echo(f"einfold: {advice}", err=True)
        not_run = (RECORDED_PEER,) if recorded_peers else ()
        report = Report(Console(), scaled, machine.peer_names_for(scaled) + not_run, not_run)
        largest = max(case.footprint for case in scaled)
        report.say(f"Cases: {len(scaled)}, of up to {largest / 1e6:,.0f} MB. Device: {machine.name}.")

        def measure_one(case: AnyCase) -> Result:
            result = measure(machine, case, Options(repeats=repeats))
            return recorded_peers.applied_to(result) if recorded_peers else result

        footnote = partial(recorded_peers.explain, report) if recorded_peers else None
        results = report.measure_each(measure_one, machine.name, csv, plot, footnote)
    if not all(result.passed for result in results):
        raise typer.Exit(1)


class Times(NamedTuple):
    torch: float
    cutensor: float


class RecordedPeers:
    """cuTENSOR's times on an H100, for where it is not installed. torch, timed then and now, is the control."""

    def __init__(self, path: Path) -> None:
        rows, peers = read_table(path, _KEY_COLUMNS + _TIME_COLUMNS)
        if others := [column for column in peers.values() if column not in _TIME_COLUMNS]:
            raise ValueError(f"{path}: --recorded compares only with cuTENSOR, and would leave out {others[0]}.")
        self.times: dict[tuple[str, str], dict[str, Times]] = {}  # by suite, in lower case, and dtype; then by name
        for row in rows:
            suite, name, dtype = row.text("suite"), row.text("name"), row.dtype()
            then = Times(*(row.positive(column) / 1e6 for column in _TIME_COLUMNS))
            if self.times.setdefault((suite.casefold(), dtype), {}).setdefault(name, then) != then:
                raise row.error(f"an earlier row has other times for {name} of {suite} in {dtype}.")

    def drift(self, result: Result) -> float | None:
        """How much slower torch is now than it was then, as a fraction. None if either time is missing."""
        then = self._times_of(result)
        return result.peers["torch"] / then.torch - 1 if then and "torch" in result.peers else None

    def has_drifted(self, result: Result) -> bool:
        return abs(self.drift(result) or 0) > MAX_DRIFT

    def applied_to(self, result: Result) -> Result:
        """Add cuTENSOR as a peer: its recorded time, scaled as torch's has changed."""
        if not result.passed:
            return result
        then, drift = self._times_of(result), self.drift(result)
        if then is None or drift is None:
            return replace(result, notes=(*result.notes, "no recorded time applies"))
        flags = (f"torch is {drift:+.0%} off its recorded time",) if self.has_drifted(result) else ()
        peers = {**result.peers, RECORDED_PEER: then.cutensor * (1 + drift)}
        return replace(result, peers=peers, notes=result.notes + flags)

    def explain(self, report: Report[AnyCase], results: Sequence[Result]) -> None:
        report.say(
            "* cuTENSOR was not run. Its time is a recorded one, scaled by torch's time now over torch's time then."
        )
        if doubtful := sum(result.passed and self.has_drifted(result) for result in results):
            warning = f"! In {doubtful} of the cases torch is not within {MAX_DRIFT:.0%} of a recorded time."
            report.say(f"{warning} Find out why before quoting a mean that includes them.", "yellow")

    def _times_of(self, result: Result) -> Times | None:
        """A name that differs only in letter case matches too, if just one does."""
        case = result.case
        by_name = self.times.get((case.suite.casefold(), case.dtype.name), {})
        alike = [times for name, times in by_name.items() if name.casefold() == case.name.casefold()]
        return alike[0] if len(alike) == 1 else by_name.get(case.name)
