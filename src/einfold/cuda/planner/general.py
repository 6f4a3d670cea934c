"""Launches of the general kernel."""

from ...config import Config
from ...problem import Mode, Problem, Role, size
from ..gpu import BANDWIDTH, Gpu
from ..launch import Kernel, Launch, Place, Places, Schedule, callers_places
from . import params
from .split import Split
from .tiling import by_stride, ceil_div

_THREADS = 256
_THREADS_TO_FILL = 1024  # on one multiprocessor
_TERMS_PER_SECOND, _DIGITS_PER_SECOND = 5e9, 5e9  # on one multiprocessor


def seconds(problem: Problem, gpu: Gpu) -> float:
    results = size(problem.kept)
    work = results * size(problem.k) / _TERMS_PER_SECOND + results * len(problem.kept) / _DIGITS_PER_SECOND
    return max(problem.bytes / BANDWIDTH, work / gpu.multiprocessors)


def useful_slices(problem: Problem, gpu: Gpu) -> int:
    """How many slices of K it takes to fill the GPU, with a few dozen terms left for each thread."""
    threads = size(problem.kept) * _team(problem, gpu)
    return max(1, min(gpu.multiprocessors * _THREADS_TO_FILL // threads, size(problem.k) // (32 * _team(problem, gpu))))


def _larger_operand(problem: Problem) -> Role:
    return "a" if problem.bytes_of("a") >= problem.bytes_of("b") else "b"


def _runs_along_k(problem: Problem) -> bool:
    innermost = by_stride(problem.kept + problem.k, _larger_operand(problem))[:1]
    return bool(innermost) and innermost[0] in problem.k


def _team(problem: Problem, gpu: Gpu) -> int:
    """The threads that share one result: enough to coalesce the loads, and more while the GPU has idle ones."""
    results, terms = size(problem.kept), size(problem.k)
    wanted = gpu.multiprocessors * _THREADS_TO_FILL // results
    wanted = max(wanted, 32) if _runs_along_k(problem) else min(wanted, _THREADS // min(results, 16))
    return 1 << max(min(wanted, terms // 4, _THREADS), 1).bit_length() - 1


def launch(
    problem: Problem,
    gpu: Gpu,
    places: Places,
    *,
    scales: bool,
    slices: int = 1,
    slice_bytes: int = 0,
) -> Launch:
    kept = by_stride(problem.kept, "d")
    summed = by_stride(problem.k, _larger_operand(problem)) or (Mode("", 1),)
    if not size(summed):
        summed = (Mode("", 0),)
    results, terms, team = size(kept), size(summed), _team(problem, gpu)
    packed = params.GeneralParams(
        operands=params.operands(problem),
        results=results,
        terms=terms,
        terms_per_slice=ceil_div(terms, slices),
        slice_stride=slice_bytes,
        slices=params.divisor(slices),
        kept_modes=len(kept),
        all_modes=len(kept + summed),
        log_team=team.bit_length() - 1,
        team_is_adjacent=_runs_along_k(problem),
    )
    for index, mode in enumerate(kept + summed):
        narrow = params.divisor(min(max(mode.extent, 1), params.MAX_INDEX))
        packed.modes[index] = params.WideMode(mode.extent, narrow, params.byte_strides(mode, problem))
    return Launch(
        Kernel("general.cuh", params.instantiation("General", problem)),
        bytes(packed),
        places,
        problem.scalar,
        scales,
        blocks=min(ceil_div(results * team, _THREADS), 32 * gpu.multiprocessors) * slices,
        threads=_THREADS,
        shared_memory=_THREADS * problem.accumulator.size,
    )


def schedule(problem: Problem, gpu: Gpu, config: Config, limit: float) -> Schedule:
    split = Split.choose(problem, config.split_k, useful_slices(problem, gpu), limit)
    summary = (f"kernel general, summing in {problem.accumulator}", f"split-K {split.slices} | copies 0")
    places = callers_places(problem)
    if split.slices == 1:
        return Schedule((launch(problem, gpu, places, scales=True),), 0, summary)
    if split.bytes > limit:
        raise ValueError(f"{config} needs {split.bytes:,} bytes of workspace, but the limit is {limit:,}.")
    partials = Place("workspace")
    first = launch(
        split.first_pass(),
        gpu,
        {**places, "d": partials},
        scales=False,
        slices=split.slices,
        slice_bytes=split.slice_bytes,
    )
    second = launch(split.second_pass(), gpu, {**places, "a": partials}, scales=True)
    return Schedule((first, second), split.bytes, summary)
