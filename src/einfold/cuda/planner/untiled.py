"""The routes that need no tiles: the streaming kernels and the general one."""

from collections.abc import Iterator
from dataclasses import replace

from ...config import REDUCTIONS, Config
from ...problem import Problem, size
from ..choice import Choice
from ..gpu import Gpu
from ..launch import Places, Route, callers_places
from . import reduction
from .general import General
from .split import Split
from .streaming import box
from .streaming.fold import Fold


def streaming(problem: Problem, gpu: Gpu, config: Config, limit: float) -> Route | None:
    """By the faster kernel, or None if neither can take the fused problem."""
    if not size(problem.kept + problem.k):
        return None
    plans = [folded(problem, gpu, config, limit)]
    if config.split_k in (None, 1):
        plans.append(box.plan(problem, gpu))
    return min(filter(None, plans), key=lambda plan: plan.seconds, default=None)


def folded(problem: Problem, gpu: Gpu, config: Config, limit: float) -> Route | None:
    swap = problem.bytes_of("b") > problem.bytes_of("a")
    fold = Fold.of(problem.swapped() if swap else problem, gpu)
    return _sliced(fold, callers_places(problem, swap), config, limit) if fold else None


def general(problem: Problem, gpu: Gpu, config: Config, limit: float) -> Route | None:
    """None only if the split that the Config asks for does not fit."""
    return _sliced(General(problem, gpu), callers_places(problem), config, limit)


def follow(problem: Problem, gpu: Gpu, choice: Choice, limit: float) -> Route | None:
    """For the fold and the general kernel, whose one choice is the split."""
    if not (choice.split_k and size(problem.k)):
        return None
    config = Config(split_k=choice.split_k, reduction=choice.reduction)
    return (folded if choice.kernel == "fold" else general)(problem, gpu, config, limit)


def neighbours(choice: Choice) -> Iterator[Choice]:
    slices = choice.split_k
    yield replace(choice, split_k=1, reduction=None)
    for count in sorted({slices // 4, slices // 2, slices, 2 * slices, 3 * slices, 4 * slices} - {0, 1}):
        yield from (replace(choice, split_k=count, reduction=each) for each in REDUCTIONS)


def _sliced(kernel: Fold | General, places: Places, config: Config, limit: float) -> Route | None:
    def seconds(split: Split) -> float:
        return kernel.seconds(split.slices) + split.seconds(kernel.blocks_at_once)

    fitting = [each for each in _splits(kernel, config, limit) if each.bytes <= limit and kernel.can_run(each)]
    if not fitting:
        return None
    split = min(fitting, key=lambda split: (not split.obeys(config), seconds(split)))
    first = kernel.for_problem(split.first_pass())
    schedule = reduction.schedule(split, lambda places: first.launch(split, places), places, kernel.gpu)
    summary, name = (*kernel.describe(split), *split.remarks(config)), "fold" if isinstance(kernel, Fold) else "general"
    return Route(seconds(split), replace(schedule, summary=summary, choice=split.added_to(Choice(name))))


def _splits(kernel: Fold | General, config: Config, limit: float) -> Iterator[Split]:
    """As many slices as are asked for. Or else as many as are useful, or fewer where the reduction would be slow."""
    whole, most = kernel.whole, max(kernel.useful_slices, 2 if config.reduction else 1)
    for each in config.reductions:
        if config.split_k:
            yield whole.in_slices(config.split_k, each)
        elif each == "parallel":
            split = whole.in_slices(most, each)
            yield split if split.bytes <= limit else whole.in_slices(int(limit // split.slice_bytes), each)
        else:
            yield from (whole.in_slices(most >> halvings, each) for halvings in range(most.bit_length()))
