"""Routes through the general kernel and the reduce kernel, which differ only in how far they split K."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import NamedTuple

from einfold.core.config import REDUCTIONS, Config
from einfold.core.problem import Problem
from einfold.engines.cuda.gpu import Gpu

from .choice import Choice
from .general import General
from .reduce import Reduce, is_long, lower_bound, widest_vector
from .split_k import Split

_LEAST_GAIN, _LEAST_SHARE = 3e-6, 0.05  # of the time, which a reduce kernel must save if it is not a stock one


class UntiledRoute(NamedTuple):
    kernel: Reduce | General
    split: Split
    swapped: bool  # whether the kernel takes B as its A

    @property
    def problem(self) -> Problem:
        return self.split.problem

    @property
    def choice(self) -> Choice:
        name, split = "reduce" if isinstance(self.kernel, Reduce) else "general", self.split
        return Choice(name, split_k=split.slices, reduction=split.reduction, stock=self.kernel.stock)

    @property
    def seconds(self) -> float:
        split = self.split
        return self.kernel.seconds(split.slices) + split.seconds(split.gpu.rates, self.kernel.blocks_at_once)

    @property
    def workspace_size(self) -> int:
        return self.split.bytes

    def fitted_to(self, problem: Problem) -> "UntiledRoute | None":
        """The same kernel and reduction for another problem of the class, in about as many blocks."""
        kernel, swapped = _kernel(isinstance(self.kernel, Reduce), problem, self.kernel.gpu, self.kernel.stock)
        if not kernel or (swapped != self.swapped and problem.m and problem.n):  # which may change its time a lot
            return None
        split = kernel.whole
        if reduction := self.split.reduction:
            split = split.in_slices(min(self.split.units // split.tiles, kernel.useful_slices), reduction)
        return UntiledRoute(kernel, split, swapped) if kernel.can_run(split) else None


def best_general(problem: Problem, gpu: Gpu, config: Config, limit: float) -> UntiledRoute | None:
    """None only if the split that the Config asks for does not fit."""
    return _best_split(General(problem, gpu), False, config, limit)


def best_reduce(problem: Problem, gpu: Gpu, config: Config, limit: float) -> UntiledRoute | None:
    problem, swapped = _oriented(problem)
    if is_long(problem, gpu):
        kernel = Reduce.of(problem, gpu)
        if not kernel or kernel.width >= widest_vector(problem, in_batch=bool(problem.l)):
            return _best_split(kernel, swapped, config, limit)
    stock = _best_split(Reduce.of(problem, gpu, stock=True), swapped, config, limit)
    to_beat = (stock.seconds - _LEAST_GAIN) / (1 + _LEAST_SHARE) if stock else inf
    if to_beat < lower_bound(problem, gpu):
        return stock
    own = _best_split(Reduce.of(problem, gpu), swapped, config, limit)
    return own if own and own.seconds < to_beat else stock


def route_for(problem: Problem, gpu: Gpu, choice: Choice) -> UntiledRoute | None:
    if not choice.split_k or (choice.kernel == "reduce" and not all(mode.extent for mode in problem.k)):
        return None
    kernel, swapped = _kernel(choice.kernel == "reduce", problem, gpu, choice.stock)
    if not kernel:
        return None
    split = kernel.whole.in_slices(choice.split_k, choice.reduction or "parallel")
    return UntiledRoute(kernel, split, swapped) if kernel.can_run(split) else None


def neighbours(problem: Problem, gpu: Gpu, choice: Choice) -> Iterator[Choice]:
    """With other splits. Tuning is worth a compile, so none keeps to the stock kernels."""
    choice, slices = replace(choice, stock=False), choice.split_k
    yield replace(choice, split_k=1, reduction=None)
    for count in sorted({slices // 4, slices // 2, slices, 2 * slices, 3 * slices, 4 * slices} - {0, 1}):
        yield from (replace(choice, split_k=count, reduction=each) for each in REDUCTIONS)


def _kernel(streams: bool, problem: Problem, gpu: Gpu, stock: bool) -> tuple[Reduce | General | None, bool]:
    """And whether it takes B as its A."""
    if not streams:
        return General(problem, gpu), False
    problem, swapped = _oriented(problem)
    return Reduce.of(problem, gpu, stock), swapped


def _oriented(problem: Problem) -> tuple[Problem, bool]:
    """With the larger operand as A."""
    swap = problem.b is not None and problem.bytes_of("b") > problem.bytes_of("a")
    return problem.swapped() if swap else problem, swap


def _best_split(kernel: Reduce | General | None, swapped: bool, config: Config, limit: float) -> UntiledRoute | None:
    if not kernel:
        return None
    splits = [each for each in _splits(kernel, config, limit) if each.bytes <= limit and kernel.can_run(each)]
    routes = [UntiledRoute(kernel, split, swapped) for split in splits]
    if len(routes) < 2:
        return routes[0] if routes else None
    return min(routes, key=lambda route: (not route.split.obeys(config), route.seconds))


def _splits(kernel: Reduce | General, config: Config, limit: float) -> list[Split]:
    """As many slices as are asked for. Or else as many as are useful, or fewer where the reduction would be slow.

    The reductions within one launch are kernels of their own and gain little here. So they are tried only if they
    are asked for, or if the parallel one does not fit.
    """
    whole, most = kernel.whole, config.split_k or max(kernel.useful_slices, 2 if config.reduction else 1)
    parallel = whole.in_slices(most, "parallel")
    if parallel is whole:
        return [whole]
    if config.reduction in (None, "parallel") and parallel.bytes <= limit and kernel.can_run(parallel):
        fewer = () if config.split_k or config.reduction else {most // 2, 1}
        return [parallel, *(whole.in_slices(slices, "parallel") for slices in fewer)]
    splits = []
    for each in config.reductions:
        if config.split_k:
            splits.append(whole.in_slices(most, each))
        elif each == "parallel":
            splits.append(whole.in_slices(int(min(limit // parallel.slice_bytes, most)), each))
        else:
            splits += (whole.in_slices(most >> halvings, each) for halvings in range(most.bit_length()))
    return splits
