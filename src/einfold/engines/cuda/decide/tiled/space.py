"""The designs of one family of mainloops, with one of the operands as A."""

from collections.abc import Iterator, Sequence
from itertools import compress, product
from typing import NamedTuple

from einfold.core.forks import cached_property
from einfold.core.problem import ROLES, Mode, Modes, Problem, Role, by_stride, size
from einfold.core.rounding import round_up
from einfold.engines.cuda.decide.choice import Choice
from einfold.engines.cuda.gpu import Gpu

from . import cost, groups
from .block_scales import innermost_term
from .constraints import Constraints
from .design import Dataflow, Design, may_gather
from .loads_and_stores import Producer, Store, best_store, has_whole_vectors, may_use_tma, producer_for
from .mainloops import Family, Tile
from .packing import ResultCopy, ideal_copy_seconds
from .stock import Penalty, stock_of
from .tiling import Tiling
from .tiling_order import Access

Packs = tuple[bool, bool]  # whether A is packed, and B
_GROUP_ROLES: tuple[tuple[Role, Role], ...] = ("a", "d"), ("b", "d"), ("a", "b")  # of M, N and K
_SHORT = 48
_LEAST_WEIGHT = 0.1  # even an operand that L2 holds must cross to the multiprocessors for each tile
# What each kind of work adds to `effort`. They are constants, so that a decision never depends on a clock.
_PER_TILING, _PER_PRODUCER, _PER_STORE, _PER_DESIGN = 50e-6, 40e-6, 40e-6, 35e-6


class Outline(NamedTuple):
    """The coarse choices, which leave the tilings of M, N and K to be found."""

    space: "SearchSpace"
    tile: Tile
    packs: Packs
    bound: float = 0  # about the least that it could score
    penalty: float = 0  # for compiling its kernel. It is part of the bound.
    is_stock: bool = False

    def tilings(self, group: int) -> Sequence[Tiling]:
        """Of M, N or K, the likeliest first."""
        return self.space.tilings(group, self.tile[group], self.packs)


class SearchSpace:
    """It remembers what it has worked out about each tiling. `effort` is about the seconds that this has taken."""

    def __init__(
        self,
        problem: Problem,
        swapped: bool,
        family: Family,
        gpu: Gpu,
        constraints: Constraints,
        copy: ResultCopy | None,
    ) -> None:
        self.problem, self.swapped, self.family, self.gpu, self.constraints = problem, swapped, family, gpu, constraints
        self.copy, self.extra_seconds = copy, extra_seconds(family, copy)
        self.has_stock = not (problem.grouping or problem.dot_block or problem.term_scales or family.widens)
        self.batch = Tiling.of_batch(problem)
        self.effort, self.tries_every_tiling = 0.0, False
        self._by_tma = {role: may_use_tma(problem, family, role) for role in ROLES[:2]}
        self._tilings: dict[tuple[int, int, Packs, bool], list[Tiling]] = {}
        self._producers: dict[tuple[Role, Tiling, Tiling, bool], Producer] = {}
        self._stores: dict[tuple[Tiling, Tiling], Store] = {}

    def has(self, choice: Choice) -> bool:
        return (self.family.name, self.family.widens, self.swapped) == (choice.kernel, choice.widens, choice.swapped)

    @cached_property
    def packings(self) -> dict[Packs, float]:
        """Each way that is open, and about how long its copies take."""
        problem, family, limit = self.problem, self.family, self.constraints.workspace_limit
        may_pack = (False, True) if limit > 0 and not problem.grouping else (False,)
        sources = [problem.bytes_of(role) for role in ROLES[:2]]
        copies = [problem.bytes_of(role) // problem.dtype(role).size * family.form(role).size for role in ROLES[:2]]
        seconds = [ideal_copy_seconds(family.rates, sources[index] + copies[index]) for index in (0, 1)]
        return {
            (a, b): a * seconds[0] + b * seconds[1]
            for a, b in product(may_pack, may_pack)
            if ((a and b) or not family.splits_operands) and a * copies[0] + b * copies[1] <= limit
        }

    def likely_tiles(self) -> list[Tile]:
        """Each shape that is open, with the usual depth and with the one that pads K least."""
        if self.problem.grouping and not any(self.constraints.tile):
            return groups.likely_tiles(self.problem, self.family, gathers=not all(self._by_tma.values()))
        terms, depths = size(self.problem.k), self.constraints.depths(self.family)
        least_padding = min(depths, key=lambda depth: round_up(terms, depth) / terms + 0.03 * depths.index(depth))
        depths = [*dict.fromkeys((depths[0], least_padding))]
        return [(rows, columns, depth) for rows, columns in self.constraints.shapes(self.family) for depth in depths]

    def rare_tiles(self) -> tuple[Tile, ...]:
        _, thin, rare = stock_of(self.family)
        m, n, k = map(size, (self.problem.m, self.problem.n, self.problem.k))
        return *(tile for tile in thin if min(m, n, k) <= _SHORT or tile[1] / 2 < n <= tile[1] < 128), *rare

    def other_tiles(self) -> list[Tile]:
        admitted = stock_of(self.family).common + self.rare_tiles()
        return [tile for tile in self.likely_tiles() if tile not in admitted]

    def outlines(self, tiles: Sequence[Tile], penalty: Penalty, is_stock: bool) -> list[Iterator[Outline]]:
        """For each way of packing, by rising bound."""
        problem, family, (least, share) = self.problem, self.family, penalty
        if problem.grouping:
            problem, tiles = groups.with_even_runs(problem), [tile for tile in tiles if groups.can_take(problem, tile)]
        ranked = sorted(zip(cost.lower_bounds(problem, family, tiles, self.gpu), tiles, strict=True))

        def with_packs(packs: Packs, seconds: float) -> Iterator[Outline]:
            all_by_tma = family.has_tma and (packs[0] or self._by_tma["a"]) and (packs[1] or self._by_tma["b"])
            for bound, tile in ranked:
                if all_by_tma or may_gather(family, tile):
                    charge = least + share * bound
                    yield Outline(self, tile, packs, bound + seconds + charge, charge, is_stock)

        packings = self.packings if self.tries_every_tiling else self._useful_packings
        return [with_packs(packs, seconds + self.extra_seconds) for packs, seconds in packings.items()]

    @cached_property
    def _useful_packings(self) -> dict[Packs, float]:
        """A copy of an operand that is a matrix, and loads in whole vectors, would load no better."""
        problem = self.problem

        def is_plain(role: Role, rows: Modes) -> bool:
            is_matrix = len(rows) < 2 and len(problem.k) < 2
            return is_matrix and (self._by_tma[role] if self.family.has_tma else has_whole_vectors(problem, role))

        plain = is_plain("a", problem.m), is_plain("b", problem.n)
        return {packs: seconds for packs, seconds in self.packings.items() if not any(compress(plain, packs))}

    def tilings(self, group: int, positions: int, packs: Packs) -> list[Tiling]:
        """Of M, N or K, the likeliest first."""
        modes, every = (self.problem.m, self.problem.n, self.problem.k)[group], self.tries_every_tiling
        has_several = len(modes) > 1 or bool(self.constraints.by_label)
        # Where the packs have no say, all share one list, and so what has been worked out about its tilings.
        packs = has_several and packs[0] and group != 1, has_several and packs[1] and group != 0
        if (key := (group, positions, packs, every)) in self._tilings:
            return self._tilings[key]
        if mode := self._only_cut(group, modes):
            self._tilings[key] = [Tiling.along(mode, positions, modes, self.problem)]
        else:
            accesses = [self._access(role, group, packs) for role in _GROUP_ROLES[group] if has_several]
            self._tilings[key] = self.constraints.tilings(modes, positions, accesses, every=every)
            self.effort += _PER_TILING * len(self._tilings[key]) * has_several
        return self._tilings[key]

    def allows(self, *tilings: Tiling) -> bool:
        """Whether these tilings of M, N and K keep to the problem's runs and blocks."""
        problem, (m, n, k) = self.problem, tilings
        return (not problem.grouping or groups.can_take(problem, (m.size, n.size, k.size))) and all(
            not self._only_cut(group, modes) or tiling.axes == self.tilings(group, tiling.size, (False, False))[0].axes
            for group, (modes, tiling) in enumerate(zip((problem.m, problem.n, problem.k), tilings, strict=True))
        )

    def _only_cut(self, group: int, modes: Modes) -> Mode | None:
        """The one mode that a tile may span, where runs or blocks allow no more."""
        problem = self.problem
        if block := problem.dot_block:
            return problem.mode(block.label) if group == 1 else None
        if not (modes and (problem.grouping or self.family.is_scaled)):
            return None
        if problem.grouping and (ragged := problem.ragged_mode) in modes:
            return ragged
        if group == 2:
            return innermost_term(problem)
        has_blocks = any(mode.label in problem.blocked_labels for mode in modes)
        return by_stride(modes, _GROUP_ROLES[group][0])[0] if has_blocks else None

    def _access(self, role: Role, group: int, packs: Packs) -> Access:
        problem, rates, element_size = self.problem, self.gpu.rates, self.problem.dtype(role).size
        weight = problem.bytes_of(role) / rates.bandwidth / rates.floor_seconds(problem)
        if role == "d":
            return Access(role, element_size, weight, may_reorder=group == 0)
        weight = max(weight, _LEAST_WEIGHT)
        is_packed = packs[role == "b"]  # and then any tiling suits it
        return Access(role, element_size, 0 if is_packed else weight, self._by_tma[role] and not is_packed)

    def dataflow(self, m: Tiling, n: Tiling, k: Tiling, packs: Packs, is_stock: bool) -> Dataflow:
        if (m, n) not in self._stores:
            self._stores[m, n] = best_store(self.gpu.rates, self.problem, m, n)
            self.effort += _PER_STORE
        a, b = self._producer("a", m, k, packs[0]), self._producer("b", n, k, packs[1])
        problem = self.problem, self.swapped, is_stock and self.has_stock
        return Dataflow(self.family, self.gpu, *problem, m, n, k, self.batch, a, b, self._stores[m, n])

    def _producer(self, role: Role, rows: Tiling, k: Tiling, packed: bool) -> Producer:
        if (key := (role, rows, k, packed)) not in self._producers:
            self._producers[key] = producer_for(self.problem, self.family, role, (rows, k, self.batch), packed)
            self.effort += _PER_PRODUCER * (1 + 2 * packed)
        return self._producers[key]

    def designs(self, flow: Dataflow, clusters: Sequence[tuple[int, int]], coarse: bool) -> Iterator[Design]:
        """With each split of K that keeps to the limits, or only the likeliest."""
        config, limit = self.constraints.config, self.constraints.workspace_limit
        for cluster in filter(flow.may_form, clusters):
            whole = flow.unsplit(cluster)
            for split in self.constraints.splits(whole, coarse) if self.problem.may_split_k else [whole]:
                if not (flow.is_stock and split.reduction == "serial"):
                    self.effort += _PER_DESIGN
                    design = flow.design(cluster, split, config.stages, may_fill=config.shapes_tiles)
                    if design and design.workspace_size <= limit and design.fits_indices:
                        yield design


def extra_seconds(family: Family, copy: ResultCopy | None) -> float:
    """For the launches besides a design's own: the result's copy, and the fallback that returns at once."""
    fallback = 2 * family.rates.extra_launch_seconds * family.splits_operands
    return fallback + copy.seconds(family.rates) if copy else fallback
