"""The choices that are worth timing: a survey of unlike ones, and then the neighbours of those that do well.

The cost model only prunes. Its margins here are wide, since a tuner is for the cases that it gets wrong.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from math import inf
from typing import NamedTuple

from ...config import Config
from ...problem import Problem, size
from ..choice import TILED, Choice, Estimate
from ..gpu import Gpu
from ..launch import Route
from . import cost, routes, untiled
from .design import Design
from .following import design_for
from .result_copy import ResultCopy
from .search import Side, outlines
from .streaming import box

# Margins, as multiples of the best estimate.
_ANOTHER_KERNEL, _ANOTHER_ROUTE, _ANOTHER_TILE, _A_NEIGHBOUR = 3, 1.6, 1.35, 1.3
_MOST_TILES = 24
_ENOUGH_OUTLINES, _ENOUGH_DESIGNS = 20, 1400  # for each choice of what to pack


class Target(NamedTuple):
    """What the tiled kernel is given: the problem itself, or the one that writes a copy of the result."""

    problem: Problem
    limit: float
    copy: ResultCopy | None = None

    def estimate(self, design: Design, gpu: Gpu) -> Estimate:
        seconds, choice = cost.seconds(design, gpu) + routes.guard_seconds(design.family), design.choice(gpu)
        return (
            Estimate(seconds + self.copy.seconds, self.copy.added_to(choice))
            if self.copy
            else Estimate(seconds, choice)
        )


def survey(problem: Problem, gpu: Gpu, limit: float) -> list[Estimate]:
    """The best of each kernel and of each set of copies, and the best tile shapes. Quickest first."""
    found = [
        Estimate(seconds, schedule.choice) for seconds, schedule in _untiled(problem, gpu, limit) if schedule.choice
    ]
    if size(problem.k):
        for target in _targets(problem, limit):
            found += _tiled(target, gpu, min((seconds for seconds, _ in found), default=inf))
    tiled = [each for each in found if each.choice.kernel in TILED]
    least = min(seconds for seconds, _ in found)
    chosen = [
        *_best_of_each(found, lambda choice: choice.kernel, least * _ANOTHER_KERNEL),
        *_best_of_each(tiled, lambda choice: (choice.kernel, choice.packs, choice.swapped), least * _ANOTHER_ROUTE),
        *_best_of_each(tiled, lambda choice: choice, least * _ANOTHER_TILE)[:_MOST_TILES],
    ]
    return _best_of_each(chosen, lambda choice: choice)


def neighbours(problem: Problem, gpu: Gpu, choice: Choice, limit: float) -> list[Choice]:
    """Choices that differ from this one in one respect. Some may turn out not to fit."""
    if choice.kernel == "box":
        return list(box.neighbours(problem, choice))
    if choice.kernel not in TILED:
        return list(untiled.neighbours(choice))
    target = target_of(problem, choice, limit)
    design = design_for(target.problem, gpu, choice, target.limit)
    assert design is not None
    (sides,) = routes.sides_by_family(target.problem, gpu, Config(family=choice.kernel), target.limit)
    side, most = sides[choice.swapped], target.estimate(design, gpu).seconds * _A_NEIGHBOUR

    def best(designs: Iterable[Design], kind: Callable[[Choice], Hashable], count: int) -> list[Estimate]:
        return _best_of_each([target.estimate(each, gpu) for each in designs], kind, most, count)

    m, n, k, rows = design.m, design.n, design.k, design.grid[0]
    alike = list(side.fitting_designs(m, n, k, design.packs))
    found = best(alike, lambda each: (each.cluster, each.reduction), 1)
    found += best(alike, lambda each: each.reduction, 2)
    found += best(_retiled(side, design, 0), lambda each: None, 3) + best(
        _retiled(side, design, 1), lambda each: None, 3
    )
    found += best(_retiled(side, design, 2), lambda each: each.tile, 2)[:6]
    stages = {choice.stages // 2, choice.stages - 1, choice.stages + 1, choice.stages + 2}
    bands = {1, choice.band // 2, 2 * choice.band, rows} if design.grid[1] > 1 else set()
    return [
        *(each.choice for each in found),
        *(replace(choice, stages=count) for count in sorted(stages)),
        *(replace(choice, band=min(band, rows)) for band in sorted(bands - {0})),
    ]


def target_of(problem: Problem, choice: Choice, limit: float) -> Target:
    return _targets(problem, limit)[-1 if "D" in choice.packs else 0]


def _untiled(problem: Problem, gpu: Gpu, limit: float) -> list[Route]:
    found = [untiled.general(problem, gpu, Config(), limit)]
    if size(problem.kept + problem.k):
        found += untiled.folded(problem, gpu, Config(), limit), box.plan(problem, gpu)
    return [route for route in found if route]


def _targets(problem: Problem, limit: float) -> list[Target]:
    copy = ResultCopy.of(problem, Config(), limit)
    return [Target(problem, limit), *([Target(copy.staged, copy.room, copy)] if copy else [])]


def _tiled(target: Target, gpu: Gpu, least: float) -> Iterator[Estimate]:
    """The best design of each hopeful outline."""
    for sides in routes.sides_by_family(target.problem, gpu, Config(), target.limit):
        effort = defaultdict[tuple[bool, ...], float](float)
        for hope, outline in outlines(sides):
            side, packs = outline.side, outline.callers_packs
            if effort[packs] >= 1 or hope > least * (_ANOTHER_TILE if effort[packs] else _ANOTHER_KERNEL):
                continue
            weighed_before = side.weighed
            if design := side.refine(outline).design:
                effort[packs] += max(1 / _ENOUGH_OUTLINES, (side.weighed - weighed_before) / _ENOUGH_DESIGNS)
                estimate = target.estimate(design, gpu)
                least = min(least, estimate.seconds)
                yield estimate


def _retiled(side: Side, design: Design, group: int) -> Iterator[Design]:
    """The best design with each other tiling of M, N or K."""
    tilings = [design.m, design.n, design.k]
    for tiling in (side.m_tilings(design.m.size), side.n_tilings(design.n.size), side.k_tilings)[group]:
        if (tiling.axes, tiling.size) != (tilings[group].axes, tilings[group].size):
            m, n, k = (tiling if index == group else each for index, each in enumerate(tilings))
            if other := side.best_schedule(m, n, k, design.packs, quickly=False).design:
                yield other


def _best_of_each(
    estimates: Iterable[Estimate], kind: Callable[[Choice], Hashable], most: float = inf, count: int = 1
) -> list[Estimate]:
    """The `count` quickest of each kind, unless they take longer than `most`. Quickest first."""
    taken, best = defaultdict[Hashable, int](int), []
    for estimate in sorted(estimates, key=lambda estimate: estimate.seconds):
        taken[kind(estimate.choice)] += 1
        if estimate.seconds <= most and taken[kind(estimate.choice)] <= count:
            best.append(estimate)
    return best
