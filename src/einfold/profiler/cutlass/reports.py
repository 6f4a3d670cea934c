"""A sweep's reports: the table, and cutlass_profiler's CSV and JUnit files. Each provider has its own CSV record."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from rich.console import Console

from einfold.core import dtypes
from einfold.core.problem import size
from einfold.profiler import plots
from einfold.profiler.case import Case
from einfold.profiler.harness import Result
from einfold.profiler.machine import Machine
from einfold.profiler.output_files import CsvWriter, can_append_to, check_writable, open_csv
from einfold.profiler.report import Report

from .rows import Disposition, Row, description
from .space import Space, kind_of, names_among, tensors_at
from .values import Tensor, Type, spelled

Record = dict[str, Any]

_HEAD = ["Problem", "Provider", "OperationKind", "Operation", "Disposition", "Status"]
_FIGURES = ["Bytes", "Flops", "Flops/Byte", "Runtime", "GB/s", "GFLOPs"]
_PROBLEM = ["m", "n", "k", "A", "B", "C", "D", "alpha", "beta"]
# With the values that stand for none.
_KERNEL: Record = {
    "split_k_mode": "",
    "split_k_slices": 0,
    "batch_count": 1,
    "raster_order": "heuristic",
    "runtime_input_datatype_a": "invalid",
    "runtime_input_datatype_b": "invalid",
    "use_pdl": "false",
    "enable_sm90_mixed_dtype_shuffle_test": "false",
    "swizzle_size": 0,
    "op_class": "",
    "accum": "",
    **{name.format(x): 0 for name in ("cta_{}", "cluster_{}", "cluster_{}_fallback") for x in "mnk"},
    "stages": 0,
    **{f"{name}_{x}": 0 for name in ("warps", "inst") for x in "mnk"},
    "min_cc": 0,
    "max_cc": 0,
}
# The names that --providers takes.
_OURS = ("einfold", "cutlass")
_OTHERS = ("cublas", "cutensor", "torch", "numpy", "tblis", "pytblis", "cudnn", "host", "device")
# The names in the Provider column.
_GPU_PROVIDERS = {"torch": "cuBLAS", "cutensor": "cuTENSOR"}
_CPU_PROVIDERS = {"numpy": "NumPy", "torch": "torch", "pytblis": "TBLIS"}
_STATUSES = {
    Disposition.FAILED: "internal",
    Disposition.INVALID_PROBLEM: "invalid_problem",
    Disposition.NOT_SUPPORTED: "not_supported",
}


def header(equation: str | None) -> list[str]:
    return [*_HEAD, *argument_names(equation), *_FIGURES]


def argument_names(equation: str | None) -> list[str]:
    return [*(("equation", "extents") if equation else ("gemm_kind",)), *_PROBLEM, *_KERNEL]


def provider(peer: str, device: str) -> str:
    return (_CPU_PROVIDERS if device == "cpu" else _GPU_PROVIDERS)[peer]


def read_providers(text: str) -> list[str]:
    try:
        return [name for name in names_among((*_OURS, *_OTHERS), text) if name not in _OURS]
    except ValueError as error:
        raise ValueError(f"--providers: {error}") from None


def peers_among(wanted: Sequence[str] | None, machine: Machine) -> tuple[list[str], list[str]]:
    """The machine's peers that are wanted, and the wanted that it does not have."""
    if wanted is None:
        return list(machine.peer_names), []
    known = {name: peer for peer in machine.peer_names for name in (peer, provider(peer, machine.device).lower())}
    peers = [peer for peer in machine.peer_names if peer in map(known.get, wanted)]
    return peers, [name for name in wanted if name not in known]


def records(row: Row, device: str) -> Iterator[Record]:
    shared = {"Problem": row.number, "OperationKind": kind_of(row.point.equation), **_KERNEL, **_problem(row)}
    status = _STATUSES.get(row.disposition, "not_supported" if row.obstacle else "success")
    operation = "_".join(["einfold", *re.findall(r"[a-zA-Z0-9]+", str(row.kernel.choice or ""))])
    ours = {"Provider": "einfold", "Operation": operation, "Disposition": row.disposition.value, "Status": status}
    yield shared | ours | _kernel(row) | _figures(row, row.result.seconds if row.result else None)
    for peer, seconds in row.result.peers.items() if row.result else ():
        theirs = {"Provider": provider(peer, device), "Operation": peer, "Status": "success"}
        yield shared | theirs | {"Disposition": Disposition.NOT_VERIFIED.value} | _figures(row, seconds)


def _problem(row: Row) -> Record:
    point, case = row.point, row.case
    record: Record = {name: str(tensor) for name, tensor in _tensors(row).items()}
    for name, default in (("alpha", 1), ("beta", 0)):
        value = point.flags.get(name, default)
        record[name] = spelled(value) if value.imag else value
    if case:
        record["accum"] = str(Type(case.problem.accumulator))
    if not point.equation:
        return {**record, **point.extents, "gemm_kind": "universal", "batch_count": point.flags.get("batch_count", 1)}
    extents = " ".join(f"{label}={extent}" for label, extent in point.extent_of_each_label().items())
    as_gemm = dict(zip(("m", "n", "k", "batch_count"), _gemm_extents(case) if case else [0] * 4, strict=True))
    return {**record, **as_gemm, "equation": point.equation, "extents": extents}


def _tensors(row: Row) -> dict[str, Tensor]:
    tensors = tensors_at(row.point)
    if row.case:
        result = Type(row.case.result_dtype)
        tensors |= {name: tensors[name]._replace(type=tensors[name].type or result) for name in "CD"}
        if len(row.case.terms) < 3:
            tensors["B"] = Tensor(is_void=True)
    return tensors


def _kernel(row: Row) -> Record:
    flags, choice = row.point.flags, row.kernel.choice
    if not choice:  # what was asked for tells a sweep's refused rows apart
        asked = flags.keys() & _KERNEL.keys() if row.obstacle else ()
        return {name: flags[name] if isinstance(flags[name], int) else str(flags[name]) for name in asked}
    return description(choice) | {"split_k_mode": choice.reduction or flags.get("split_k_mode", "serial")}


def _figures(row: Row, seconds: float | None) -> Record:
    if not (case := row.case):
        return dict.fromkeys(_FIGURES[:4], 0) | dict.fromkeys(_FIGURES[4:])
    (m, n, k, l), c = _gemm_extents(case), _tensors(row)["C"]
    result_bytes = 0 if c.is_void or not c.type else c.type.dtype.size * m * n * l
    traffic = sum(case.operand(role).spec.nbytes for role in case.labels if role in ("a", "b"))
    traffic += result_bytes * (2 if "c" in case.labels else 1)
    is_complex = any(dtype.kind == "complex" for dtype in case.operand_dtypes)
    flops = 2 * (m * n * k + m * n) * l * (4 if is_complex else 1) if len(case.terms) == 3 else case.problem.flops
    rates = (traffic / 2**30 / seconds, flops / 1e9 / seconds) if seconds else (None, None)
    return dict(zip(_FIGURES, (traffic, flops, flops // traffic, (seconds or 0) * 1e3, *rates), strict=True))


def _gemm_extents(case: Case) -> tuple[int, int, int, int]:
    problem = case.problem
    return size(problem.m), size(problem.n), size(problem.k), size(problem.l)


def read_tags(text: str, taken: Sequence[str]) -> dict[str, str]:
    """From `column:value,...`. Raises ValueError for a bad one."""
    tags: dict[str, str] = {}
    for item in filter(str.strip, text.split(",")):
        column, _, value = (part.strip() for part in item.partition(":"))
        if not column or not item.isprintable():
            raise ValueError(f"--tags: {item!r:.40} must be printable text, like column:value.")
        if column in tags or column in taken:
            raise ValueError(f"--tags: there is a column {column!r:.40} already.")
        tags[column] = value
    return tags


def report_path(name: str, kind: str, *endings: str) -> Path:
    """`out` and `out.csv` both give `out.gemm.csv`."""
    for ending in reversed(endings):
        name = name.removesuffix(ending)
    return Path(f"{name}.{kind}{''.join(endings)}")


def _junit_case(row: Row, records: Sequence[Record], tags: Mapping[str, str]) -> ElementTree.Element:
    """The peers' times are in its output."""
    ours, names = records[0], argument_names(row.point.equation)
    parts = [*tags.values(), *(ours[name] for name in ("OperationKind", "Operation", *names))]
    is_skipped = row.disposition in (Disposition.NOT_RUN, Disposition.NOT_SUPPORTED)
    test = ElementTree.Element("testcase", name="_".join(map(str, parts)), status="notrun" if is_skipped else "run")
    if outcome := "skipped" if is_skipped else "failure" if row.is_fault else row.obstacle and "error":
        ElementTree.SubElement(test, outcome, message=row.disposition.value)
    times = [f"{record['Provider']}: {record['Runtime']:.7g} ms" for record in records if record["Runtime"]]
    ElementTree.SubElement(test, "system-out").text = "\n".join([row.name, *times, *row.notes])
    return test


def _save_junit(suite: ElementTree.Element, path: Path) -> None:
    ElementTree.indent(suite)
    ElementTree.ElementTree(suite).write(path, encoding="UTF-8", xml_declaration=True)


@dataclass(frozen=True)
class Outputs:
    csv: Path | None = None
    append: bool = False
    junit: Path | None = None
    plot: Path | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    verbose: bool = True
    sort_by: str | None = None  # a column of the CSV that is printed

    def check(self, columns: Sequence[str]) -> None:
        """Raise ValueError or OSError now, and not after the run, if a file cannot be written."""
        for path in filter(None, (self.csv, self.junit)):
            check_writable(path)
        if self.csv and self.append:
            can_append_to(self.csv, [*self.tags, *columns])
        if self.plot:
            plots.check(self.plot)


def report_rows(
    rows: Iterable[Row], space: Space, device: str, machine: Machine | None, peers: Sequence[str], outputs: Outputs
) -> bool:
    """Whether some row could run and none failed. After Ctrl-C, the rows so far are still saved and drawn."""
    console = Console(quiet=not outputs.verbose)
    table = _Table(console, space, peers)
    columns, junit = [*outputs.tags, *header(space.equation)], ElementTree.Element("testsuite", name="einfold_profile")
    # As cutlass_profiler does, for the scripts that read it there. On a terminal it would bury the table.
    prints_csv = outputs.verbose and not outputs.csv and (outputs.sort_by or not console.is_terminal)
    unsaved: list[Record] = []
    with ExitStack() as stack:
        writer = outputs.csv and stack.enter_context(open_csv(outputs.csv, columns, append=outputs.append))
        table.say(f"Rows: {len(space):,}. " + (f"Device: {machine.name}." if machine else f"A dry run for {device}."))
        if prints_csv:
            stack.callback(_print_csv, columns, unsaved, outputs.sort_by)
        if outputs.plot and machine:
            stack.callback(table.draw, outputs.plot, machine.name)
        stack.callback(table.summarise, [path for path in (outputs.csv, outputs.junit) if path])
        if outputs.junit:
            stack.callback(_save_junit, junit, outputs.junit)
        for row in rows:
            saved = [{**outputs.tags, **record} for record in records(row, device)]
            if writer:
                writer.write(saved)
            if prints_csv:
                unsaved += saved
            if outputs.junit:
                junit.append(_junit_case(row, saved, outputs.tags))
            table.add(row)
    return table.any_could_run and not table.any_failed


class _Table:
    """The benchmarks' report, and a line for each row that has no time."""

    def __init__(self, console: Console, space: Space, peers: Sequence[str]) -> None:
        # The report takes its widths from the cases, and a long sweep's are not made in advance.
        widest = Case(space.widest_name, "->", {}, dtypes.float8_e4m3fn, kind_of(space.equation), "TF32")
        self._report, self._is_quiet = Report(console, [widest], peers), console.quiet
        self.say = self._report.say
        self._results: list[Result] = []
        self._counts = Counter[str]()
        self._has_times = self.any_could_run = self.any_failed = False

    def add(self, row: Row) -> None:
        self._counts[row.disposition] += 1
        self.any_could_run |= not row.obstacle
        self.any_failed |= row.is_fault
        if self._is_quiet and row.notes:
            print(f"einfold: {row.name} {row.disposition}: {' '.join(row.notes)}", file=sys.stderr)
        if row.result:
            self._results.append(row.result)
        if row.result and row.result.seconds:
            self._has_times = True
            self._report.add(row.result, str(row.kernel.choice or ""))
            return
        _, choice, size = row.kernel
        plan = "" if row.obstacle else f"{choice or 'on the CPU'}; {size:,} bytes of workspace."
        line = f"{row.name}  {row.disposition}: {' '.join(filter(None, (plan, *row.notes)))}"
        self.say(line, "red" if row.is_fault else "yellow" if row.obstacle else "")

    def summarise(self, saved: Sequence[Path]) -> None:
        if self._has_times:
            self._report.summarise(self._results)
        self.say(f"\nRows: {', '.join(f'{count:,} {name}' for name, count in self._counts.items()) or 'none'}.")
        for path in saved:
            self.say(f"Wrote results to '{path}'")

    def draw(self, path: Path, device_name: str) -> None:
        if self._has_times:
            plots.draw(self._results, path, device_name)


def _print_csv(columns: Sequence[str], unsaved: list[Record], sort_by: str | None) -> None:
    print("\nCSV Results:\n")
    if sort_by:
        unsaved.sort(key=lambda record: record[sort_by] or 0, reverse=sort_by == "GFLOPs")
    CsvWriter(sys.stdout, columns).write(unsaved)
