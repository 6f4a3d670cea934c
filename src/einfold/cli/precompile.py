"""`einfold precompile`."""

import time
from collections.abc import Hashable, Sequence
from typing import Annotated

import typer
from rich.console import Console

from einfold.core import disk_cache
from einfold.engines import engine_for
from einfold.engines.cpu.target import host
from einfold.engines.cuda.gpu import KNOWN, Gpu
from einfold.engines.cuda.runtime import compiler
from einfold.frontend.call import Call
from einfold.profiler import precompiler, suite, trace
from einfold.profiler.case import dtype_named
from einfold.profiler.devices import device_to_plan_for
from einfold.profiler.report import progress_bar
from einfold.profiler.sparse_case import SparseCase


def precompile(
    sources: Annotated[
        list[str] | None,
        typer.Argument(help="Names or files, as for bench. With none, --dtype is needed.", metavar="SUITE|TRACE"),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(help="The type of the stock kernels, or one in place of a suite's or trace's own. Repeatable."),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(help=f"cuda, cpu, or {' or '.join(KNOWN)} with no GPU. By default cuda if found, else cpu."),
    ] = None,
) -> None:
    """Fill the kernel cache ahead of time, on all cores. It needs no GPU."""
    if not (sources or dtype):
        raise ValueError("name a suite or a trace, or a type with --dtype.")
    start, types = time.perf_counter(), list(map(dtype_named, dtype or ()))
    device = device_to_plan_for(device, "cpu")
    calls = _calls(sources or (), dtype or (), device)
    gpu = precompiler.gpu_of(device)
    target = _target(gpu)
    try:
        disk_cache.check_writable()
    except OSError as error:
        raise precompiler.unusable_cache(error) from None

    kernels: dict[Hashable, None] = {}
    with progress_bar(Console(), auto_refresh=True) as bar:
        if sources:
            for call in bar.track(calls, description="planning"):
                if isinstance(call, SparseCase):
                    kernels |= dict.fromkeys(precompiler.sparse_kernels_of(call, device))
                else:
                    kernels |= dict.fromkeys(precompiler.kernels_of(call))
        else:
            kernels = dict.fromkeys(kernel for each in types for kernel in engine_for(device).stock_kernels(each))
        task = bar.add_task("compiling", total=len(kernels))
        compiled = precompiler.compile_all(kernels, gpu, lambda: bar.advance(task))
    seconds = time.perf_counter() - start
    print(f"Kernels for {target}: {len(kernels):,} needed, {compiled:,} compiled in {seconds:.1f} s.")
    print(f"They are in {disk_cache.folder()}")


def _calls(sources: Sequence[str], dtypes: Sequence[str], device: str) -> list[Call | SparseCase]:
    traced = list(filter(trace.is_named_by, sources))
    suites = [source for source in sources if source not in traced]
    cases = suite.select(suites, dtypes=dtypes) if suites else []
    traces = trace.select(traced, "cpu" if device == "cpu" else "cuda", map(dtype_named, dtypes))
    for omissions in dict.fromkeys(each.omissions for each in traces if each.omissions):
        typer.echo(f"einfold: {omissions}", err=True)
    of_cases = [case if isinstance(case, SparseCase) else case.call(device) for case in cases]
    return of_cases + [call.call(device) for each in traces for call in each.calls]


def _target(gpu: Gpu | None) -> str:
    """What must be the same wherever the kernels are used. Raises CudaError if NVRTC is missing."""
    return "{} with NVRTC {}.{}".format(gpu.architecture, *compiler.nvrtc_version()) if gpu else host().cpu
