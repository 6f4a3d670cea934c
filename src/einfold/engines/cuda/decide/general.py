"""The general kernel, general.cuh: how it lays its threads over a sum, and how long it takes."""

from math import inf

from einfold.core.problem import Problem, Role, by_stride, size
from einfold.core.rounding import ceil_div, floor_power_of_two
from einfold.engines.cuda import limits
from einfold.engines.cuda.gpu import Gpu

from .split_k import Split

THREADS = 256  # in a block

_THREADS_TO_FILL = 1024  # on one multiprocessor
_BATCH = 4  # a thread waits for the loads of so many terms at a time
_HANDICAP = 3  # the kernel's rates are rough, so it has to win by a wide margin


class General:
    """A team of threads shares each result, and a tile is the results of one block's teams."""

    stock = False  # it has no variants to choose among

    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        self.problem, self.gpu = problem, gpu
        self.results, self.terms = results, terms = size(problem.kept), size(problem.k)
        self.larger_operand: Role = "a" if problem.bytes_of("a") >= problem.bytes_of("b") else "b"
        strides = [abs(getattr(mode, self.larger_operand)) or inf for mode in problem.kept + problem.k]
        self.runs_along_k = bool(strides) and strides.index(min(strides)) >= len(strides) - len(problem.k)

        # A team is enough to coalesce the loads, and more while the GPU has idle threads.
        to_fill = gpu.multiprocessors * _THREADS_TO_FILL
        wanted = to_fill // results
        wanted = max(wanted, 32) if self.runs_along_k else min(wanted, THREADS // min(results, 16))
        self.team = team = floor_power_of_two(min(wanted, terms // 4, THREADS))
        self.blocks_at_once = to_fill // THREADS
        # So many slices of K fill the GPU, with a few dozen terms left for each thread.
        self.useful_slices = min(to_fill // (results * team), terms // (32 * team)) or 1

    @property
    def whole(self) -> Split:
        problem, teams = self.problem, THREADS // self.team
        return Split(problem, self.gpu, problem.accumulator, ceil_div(self.results, teams), self.terms, teams)

    def can_run(self, split: Split) -> bool:
        return not split.in_one_launch or split.units <= limits.MAX_INDEX // 2

    def seconds(self, slices: int) -> float:
        problem, rates = self.problem, self.gpu.rates
        work = self.results * (self.terms + len(problem.kept)) / rates.general_steps_per_second
        busy = max(rates.floor_seconds(problem), work / self.gpu.multiprocessors)
        run = by_stride(problem.k, self.larger_operand)[0].extent if problem.k else 1  # a batch ends with its run
        batches = self.terms / (slices * self.team * min(_BATCH, ceil_div(run, self.team) or 1))
        waiting = rates.general_start_seconds + batches * rates.general_batch_seconds
        return rates.launch_seconds + waiting + _HANDICAP * busy * max(self.useful_slices / slices, 1)
