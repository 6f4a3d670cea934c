"""The search for the design with the least estimated time. It goes on only while that could repay its own time."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from math import inf
from operator import attrgetter
from typing import NamedTuple

from . import cost
from .design import Design, swap_if
from .mainloops import Tile
from .space import Outline, SearchSpace
from .stock import NO_PENALTY, OTHER_PENALTY, RARE_PENALTY, Penalty, stock_of
from .tiling import Tiling

# In so many calls a gain should repay the search for it. With TMA, designs differ more than their bounds can tell,
# and most of all if a group has several modes to tile.
_CALLS, _CALLS_WITH_TMA, _CALLS_WITH_MANY_TILINGS = 100, 400, 1600
_MOST_SECONDS, _MOST_RUNS = 9e-3, 8  # the search stops at so long, or at so many of the problem's runs if that is more
_WORTH_A_TRY = 0.99  # of the best estimate
_LAST_RESORT = 100  # the handicap of a design without the reduction that the caller asks for
_UNLOADABLE = 2  # the handicap of tilings that need a gather where there is none. The search may pass through them.
_GAP_SHARE = 0.5  # of one outline's gap between bound and estimate, that others with the same copies will have too
_MENDABLE = 0.3  # of a gap, by other tilings
_GUESS_SECONDS = 3e-4  # of effort
_FINISHING_GAIN, _FINISHING_SECONDS = 0.05, 3e-4  # what other clusters and splits may save, and take to try
_WIDEST_GAP, _FAR_BETTER = 1, 1.5  # as multiples of a bound
_OTHER_TILES_GAP = 1.15  # they are many and slow to rank, so they must promise more
_SPARE_GUESSES = 6
_LEAST_SECONDS_FOR_OWN_KERNEL = 30e-6
_BREADTH = 3  # of a group's tilings, that one pass tries
_PER_QUEUE = 3e-6  # of effort, to find the most promising
_seconds = attrgetter("seconds")


class Scored(NamedTuple):
    seconds: float  # with handicaps and penalties
    outline: Outline
    tilings: tuple[Tiling, ...]  # of M, N and K
    design: Design | None  # None if it cannot run


def best_design(spaces: Sequence[SearchSpace], to_beat: float = inf) -> Scored | None:
    """None if it finds none that is quicker. With nothing to beat, it finds one if any is open."""
    search, config = _Search(spaces, to_beat), spaces[0].constraints.config
    if config.tile or config.tile_by_label or config.reduction == "serial" or not spaces[0].problem.may_split_k:
        search.admit(SearchSpace.likely_tiles, NO_PENALTY, is_stock=False)
    elif spaces[0].family.is_scaled:
        search.admit(lambda space: stock_of(space.family).common, NO_PENALTY)
        search.guess_all()
    else:
        search.admit(lambda space: stock_of(space.family).common, NO_PENALTY)
        search.step()  # which shows what other tiles could save
        search.admit(SearchSpace.rare_tiles, RARE_PENALTY)
        search.admit(SearchSpace.other_tiles, OTHER_PENALTY, gap=_OTHER_TILES_GAP)
    while search.step():
        pass
    search.finish()
    if (best := search.best) and best.design and _repays_its_own_kernel(best.design):
        return finished(_scored(best.outline._replace(is_stock=False), best.tilings))
    if not search.best and to_beat == inf:
        return next((scored for each in every_outline(spaces) if (scored := thoroughly(each)).design), None)
    return search.best


def _repays_its_own_kernel(design: Design) -> bool:
    """With one stage to a tile and a permuted result, a stock kernel's extra steps for each tile cost about a tenth."""
    problem, rates = design.problem, design.family.rates
    is_short_and_permuted = design.k.tiles == 1 and len(problem.m) > 1 and len(problem.n) > 1
    is_long = rates.floor_seconds(problem) > _LEAST_SECONDS_FOR_OWN_KERNEL
    return design.is_stock and design.family.has_tma and is_short_and_permuted and is_long


def every_outline(spaces: Iterable[SearchSpace]) -> list[Outline]:
    """By rising bound, and with every tiling. Each has a kernel of its own."""
    found: list[Outline] = []
    for space in spaces:
        space.tries_every_tiling, family, constraints = True, space.family, space.constraints
        tiles = [(*shape, depth) for shape in constraints.shapes(family) for depth in constraints.depths(family)]
        found += chain(*space.outlines(tiles, NO_PENALTY, is_stock=False))
    return sorted(found, key=attrgetter("bound"))


def thoroughly(outline: Outline) -> Scored:
    """The best design with this outline, however long it takes."""
    scored = guess(outline)
    for group in 2, 0, 1, 2, 0:
        scored = min(scored, *(retiled(scored, group, tiling) for tiling in outline.tilings(group)), key=_seconds)
    return finished(scored)


def guess(outline: Outline) -> Scored:
    return _scored(outline, tuple([outline.tilings(group)[0] for group in range(3)]))


def retiled(scored: Scored, group: int, tiling: Tiling) -> Scored:
    return _scored(scored.outline, (*scored.tilings[:group], tiling, *scored.tilings[group + 1 :]))


def finished(scored: Scored) -> Scored:
    """With the best of all clusters, and then of all splits."""
    if design := scored.design:
        space = scored.outline.space
        scored = _best_of(scored, space.designs(design, space.constraints.clusters(design)[2:], coarse=True))
    if design := scored.design:
        scored = _best_of(scored, space.designs(design, [design.cluster], coarse=False))
    return scored


def _scored(outline: Outline, tilings: tuple[Tiling, ...]) -> Scored:
    space, (m, n, k) = outline.space, tilings
    flow = space.dataflow(m, n, k, outline.packs, outline.is_stock)
    # Widening has few tiles, so it often takes several waves of slices to fill the GPU.
    designs = space.designs(flow, space.constraints.clusters(flow)[:2], coarse=not space.family.widens)
    best = _best_of(Scored(inf, outline, tilings, None), designs)
    return best if flow.can_load else Scored(best.seconds * _UNLOADABLE, outline, tilings, None)


def _best_of(best: Scored, designs: Iterable[Design]) -> Scored:
    space = best.outline.space
    for design in designs:
        seconds = cost.seconds(design) + space.extra_seconds + best.outline.penalty
        seconds *= 1 if design.split.obeys(space.constraints.config) else _LAST_RESORT
        if seconds < best.seconds:
            best = Scored(seconds, best.outline, best.tilings, design)
    return best


class _Search:
    """Best first. It guesses the tilings of the outlines that promise most, and improves on the best guesses.

    Outlines of one *kind* have the same family, copies and order of operands. What the strides cost one of them,
    which is the gap between its bound and its score, they will mostly cost the others too.
    """

    def __init__(self, spaces: Sequence[SearchSpace], to_beat: float) -> None:
        self._spaces, self._to_beat, self._floor = spaces, to_beat, cost.floor(spaces[0].problem, spaces[0].gpu)
        problem, family = spaces[0].problem, spaces[0].family
        has_many_tilings = family.has_tma and family.gathers and max(map(len, (problem.m, problem.n, problem.k))) > 1
        self._calls = _CALLS_WITH_MANY_TILINGS if has_many_tilings else _CALLS_WITH_TMA if family.has_tma else _CALLS
        self._next: dict[Iterator[Outline], Outline] = {}  # each queue's first
        self._guesses: list[Scored] = []  # that have yet to be improved
        self._gaps: dict[Hashable, float] = {}  # the least of each kind
        self._hoped_gaps: dict[Hashable, float] = {}  # and what a guess may still reach
        self.best: Scored | None = None

    def admit(
        self, tiles_of: Callable[[SearchSpace], Sequence[Tile]], penalty: Penalty, is_stock: bool = True, gap: float = 1
    ) -> None:
        """Only if a tile that took `gap` times the floor would be worth its penalty."""
        if self._is_worth(self._floor * gap * (1 + penalty.share) + penalty.seconds):
            for space in self._spaces:
                for queue in space.outlines(tiles_of(space), penalty, is_stock):
                    self._advance(queue)

    def step(self) -> bool:
        """Guess one more outline, or improve one guess. False if neither is worth it."""
        promises = {queue: self._promise(outline) for queue, outline in self._next.items()}
        queue = min(promises, key=promises.__getitem__, default=None)
        scored = min(self._guesses, key=_if_mended, default=None)
        guessing, improving = promises[queue] if queue else inf, _if_mended(scored) if scored else inf
        if not self._is_worth(min(guessing, improving)):
            return False
        if scored and improving < guessing:
            self._guesses.remove(scored)
            self._improve(scored)
        elif queue:
            self._guess(queue)
        return True

    def guess_all(self) -> None:
        """Every outline whose bound leaves it a chance. It suits a short list, whose gaps tell little of each other."""
        while hopeful := [queue for queue, outline in self._next.items() if outline.bound < self._to_beat]:
            self._guess(min(hopeful, key=lambda queue: self._next[queue].bound))

    def finish(self) -> None:
        """However long it has taken, it tries a few more kinds if they could be far better. Copies are the safest."""
        spare = _SPARE_GUESSES
        for queue, outline in sorted(self._next.items(), key=lambda item: (-sum(item[1].packs), item[1].bound)):
            if _kind(outline) not in self._hoped_gaps and _FAR_BETTER * outline.bound < self._to_beat and spare:
                spare -= 1
                self._guess(queue)
        if self.best:
            self._try_better_tiles(self.best.outline)
        if self.best in self._guesses:
            self._improve(self.best, may_overrun=True)
        if self.best and min(self._calls, _CALLS_WITH_TMA) * _FINISHING_GAIN * self._to_beat > _FINISHING_SECONDS:
            self._try_fewer_copies(self.best)
            self._keep_if_best(finished(self.best))

    def _try_better_tiles(self, best: Outline) -> None:
        """A tile of the best one's kind, with a lower bound, will probably be quicker by as much."""
        kinds = _kind(best), _kind(best, mirrored=True)
        alike = [queue for queue, outline in self._next.items() if _kind(outline) in kinds]
        queue = min(alike, key=lambda queue: self._next[queue].bound, default=None)
        if queue and _CALLS * (best.bound - self._next[queue].bound) > _GUESS_SECONDS:
            self._guess(queue)

    def _try_fewer_copies(self, scored: Scored) -> None:
        """Copies of both operands are the safe guess, and their tilings often suit one operand as it is."""
        outline = scored.outline
        for packs in (True, False), (False, True):
            if all(outline.packs) and packs in outline.space.packings:
                self._keep_if_best(_scored(outline._replace(packs=packs), scored.tilings))

    def _advance(self, queue: Iterator[Outline]) -> None:
        if (outline := next(queue, None)) and outline.bound < self._to_beat:
            self._next[queue] = outline
        else:
            self._next.pop(queue, None)

    def _promise(self, outline: Outline) -> float:
        """Those with A and B swapped tell less."""
        for kind, share in (_kind(outline), _GAP_SHARE), (_kind(outline, mirrored=True), _GAP_SHARE**2):
            if kind in self._hoped_gaps:
                return outline.bound + share * self._gaps.get(kind, self._hoped_gaps[kind])
        return outline.bound

    def _is_worth(self, hoped_seconds: float, may_overrun: bool = False) -> bool:
        if (best := self._to_beat) == inf:
            return hoped_seconds < inf
        allowed = self._calls * (best - hoped_seconds)
        if not may_overrun:
            allowed = min(allowed, max(_MOST_SECONDS, _MOST_RUNS * best))
        return hoped_seconds < _WORTH_A_TRY * best and sum([each.effort for each in self._spaces]) < allowed

    def _guess(self, queue: Iterator[Outline]) -> None:
        outline = self._next[queue]
        outline.space.effort += _PER_QUEUE * len(self._next)
        scored = guess(outline)
        self._keep_if_best(scored)
        self._advance(queue)
        _lower(self._hoped_gaps, outline, _if_mended(scored))
        if any(outline.tilings(group)[1:] for group in range(3)):
            self._guesses.append(scored)
        elif scored.design:
            _lower(self._gaps, outline, scored.seconds)

    def _improve(self, scored: Scored, may_overrun: bool = False) -> None:
        """With the next best tilings of one group after another. The winner's may overrun the search's time."""
        hoped = _if_mended(scored)
        for group in 2, 0, 1:
            for tiling in scored.outline.tilings(group)[1:_BREADTH]:
                if self._is_worth(hoped, may_overrun):
                    scored = min(scored, retiled(scored, group, tiling), key=_seconds)
                    self._keep_if_best(scored)
        if scored.design:
            _lower(self._gaps, scored.outline, scored.seconds)

    def _keep_if_best(self, scored: Scored) -> None:
        if scored.design and scored.seconds < self._to_beat:
            self.best, self._to_beat = scored, scored.seconds


def _kind(outline: Outline, mirrored: bool = False) -> Hashable:
    space = outline.space
    return (
        space.family.name,
        space.family.widens,
        bool(space.copy),
        space.swapped != mirrored,
        swap_if(outline.packs, mirrored),
    )


def _lower(gaps: dict[Hashable, float], outline: Outline, seconds: float) -> None:
    """One tile may suit the strides badly, so it counts against the others only so far."""
    kind = _kind(outline)
    gaps[kind] = min(gaps.get(kind, inf), max(seconds - outline.bound, 0), _WIDEST_GAP * outline.bound)


def _if_mended(scored: Scored) -> float:
    bound = scored.outline.bound
    return bound + (1 - _MENDABLE) * min(scored.seconds - bound, _WIDEST_GAP * bound)
