"""Routes through the tiled kernel: finding the best, fitting it to other extents, and working out a `Choice`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import inf, prod
from operator import attrgetter, itemgetter

from einfold.core.config import Config
from einfold.core.forks import cached_property
from einfold.core.problem import Modes, Problem, by_stride
from einfold.core.rounding import round_up
from einfold.engines.cuda import limits
from einfold.engines.cuda.decide.choice import Axes, Choice
from einfold.engines.cuda.decide.split_k import Split
from einfold.engines.cuda.gpu import Gpu

from . import cost, groups
from .constraints import Constraints, likely_splits, stream_k_splits
from .design import Dataflow, Design, swap_if
from .mainloops import Family, Tile, families
from .packing import WORKSPACE_ALIGNMENT, ResultCopy
from .search import best_design, guess
from .space import Outline, SearchSpace, extra_seconds
from .stock import stock_of
from .tiling import Tiling
from .waves import fuller_tile

# The flag comes first, then the fallback's counters.
FLAG_BYTES, _FALLBACK_BYTES, _MOST_FALLBACK_SLICES = 16, 2 * WORKSPACE_ALIGNMENT, 16
_LONG_TILE_CYCLES = 10_000  # the idle part of a wave of shorter tiles is not worth a second look
_COPIES_LOST = 3.5  # a design must be so many of the result's copies above the floor, for one to be weighed
_FEW_BLOCKS = 0.9  # of the class's own


@dataclass(eq=False)
class TiledRoute:
    """A design, and perhaps a copy of its result.

    Splitting float32 into bfloat16 pieces fails for Inf, NaN and extreme exponents. Packing then sets a flag, and the
    `fallback` does the work, on f64 tensor cores if they are fast. The host never looks: both are launched, and one
    returns at once.
    """

    design: Design
    copy: ResultCopy | None
    may_split: bool = True  # when it is fitted to other extents
    like: "TiledRoute | None" = None  # the one that it was fitted from
    _retiled: "dict[tuple[Tile, bool], TiledRoute | None]" = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def seconds(self) -> float:
        return cost.seconds(self.design) + extra_seconds(self.design.family, self.copy)

    @cached_property
    def axes(self) -> tuple[Axes, Axes, Axes]:
        return self.design.axes

    @property
    def choice(self) -> Choice:
        return self.design.choice((self.like or self).axes, bool(self.copy))

    @property
    def flag_offset(self) -> int:
        return round_up(self.design.workspace_size, WORKSPACE_ALIGNMENT)

    @property
    def copy_offset(self) -> int:
        return self.flag_offset + _FALLBACK_BYTES * self.design.family.splits_operands

    @property
    def workspace_size(self) -> int:
        if self.copy or self.design.family.splits_operands:
            return self.copy_offset + (self.copy.bytes if self.copy else 0)
        return self.design.workspace_size

    @property
    def fallback(self) -> Design | None:
        """One stock kernel, with no search. Its partial sums take the place of the pieces, which it has no use for."""
        design = self.design
        if not design.family.splits_operands:
            return None
        problem = design.callers_problem
        like = self.like and self.like._fallback_flow
        flow = (like and like[0].fitted_to(problem, like[1])) or self._fallback_flow[0]
        whole = flow.unsplit((1, 1))
        fitting = design.workspace_offsets[2] // (whole.tiles * whole.slot_bytes)
        slices = min(whole.clusters_at_once // whole.tiles, whole.k_tiles // 8, fitting, _MOST_FALLBACK_SLICES)
        fallback = flow.design((1, 1), whole.in_slices(slices, "stream"))
        assert fallback and FLAG_BYTES + fallback.split.counter_bytes <= _FALLBACK_BYTES
        return fallback

    @cached_property
    def _fallback_flow(self) -> tuple[Dataflow, tuple[Axes, Axes, Axes]]:
        design = self.design
        problem = design.callers_problem
        family = next(each for each in families(problem, design.gpu) if not each.splits_operands)
        space, _ = search_spaces(problem, design.gpu, Config(family=family.name), inf)
        rows, columns, depth = stock_of(space.family).common[0]
        m = Tiling.of(rows, (by_stride(problem.m, "a"), rows))
        n = Tiling.of(columns, (by_stride(problem.n, "b"), columns))
        k = Tiling.of(depth, (by_stride(problem.k, "a"), depth))
        flow = space.dataflow(m, n, k, (False, False), is_stock=True)
        return flow, flow.axes

    def fitted_to(self, problem: Problem) -> "TiledRoute | None":
        """The same decisions for a problem of the same class, or None if they do not suit it."""
        design, copy = self.design, None
        if self.copy:
            if not (copy := ResultCopy.of(problem)):
                return None
            problem = copy.staged.fused()
        if problem.grouping:
            problem = groups.with_ragged_mode_apart(problem)
        modes = *swap_if((problem.m, problem.n), design.swapped), problem.k, problem.l
        own = design.problem
        if [*map(len, modes)] != [len(own.m), len(own.n), len(own.k), len(own.l)]:
            return None
        if design.family.name not in [family.name for family in families(problem, design.gpu)]:
            return None
        flow = design.fitted_to(problem, self.axes)
        fitted = self._with_fitted_split(flow) if flow and flow.may_form(design.cluster) else None
        if not (fitted and fitted.fits_indices):
            return None
        route = TiledRoute(fitted, copy, self.may_split, self)
        if (placed := fuller_tile(fitted)) and (other := self._with_tile(*placed)):
            return min([route, *other._unsplit_for(problem, copy)], key=attrgetter("seconds"))
        return route

    def _with_tile(self, tile: Tile, swapped: bool) -> "TiledRoute | None":
        """For the same problem, with the same family and copies. It is kept for the rest of the class."""
        if (tile, swapped) not in self._retiled:
            design, config = self.design, Config(family=self.design.family.name)
            spaces = search_spaces(design.callers_problem, design.gpu, config, inf, self.copy)
            packs = swap_if(design.packs, swapped != design.swapped)
            space = next(space for space in spaces if space.swapped == swapped and not space.family.widens)
            found = guess(Outline(space, tile, packs, is_stock=True)).design
            self._retiled[tile, swapped] = TiledRoute(found, self.copy) if found else None
        return self._retiled[tile, swapped]

    def _unsplit_for(self, problem: Problem, copy: ResultCopy | None) -> Iterator["TiledRoute"]:
        """With no cluster and with its own, which may add a wave."""
        if flow := self.design.fitted_to(problem, self.axes):
            for cluster in dict.fromkeys(((1, 1), self.design.cluster)):
                if (design := flow.design(cluster, flow.unsplit(cluster))) and design.fits_indices:
                    yield TiledRoute(design, copy, like=self)

    def _with_fitted_split(self, flow: Dataflow) -> Design | None:
        """Slices keep to as many blocks, or to one full wave. A last wave, which comes and goes, is weighed anew."""
        like, cluster = self.design.split, self.design.cluster
        whole = flow.unsplit(cluster)
        if like.reduction and (like.tiles, like.k_tiles) == (whole.tiles, whole.k_tiles):
            return flow.design(cluster, whole.in_shares(like.shared, like.shares, like.reduction))
        splits = [whole]
        if like.reduction and not like.is_stream_k:
            is_full = like.units <= like.clusters_at_once < like.units + like.tiles  # a wave has room for no more
            units = like.clusters_at_once if is_full else like.units
            splits = [whole.in_slices(min(units // whole.tiles, whole.k_tiles // 2), like.reduction)]
            if splits[0].units < _FEW_BLOCKS * like.units and _is_long(flow, whole.k_tiles // splits[0].slices):
                splits += stream_k_splits(whole)[:1]
            elif like.units > like.clusters_at_once:  # these tiles may fill one wave, where the class's did not
                splits += likely_splits(whole)[1:]
        elif self.may_split and flow.problem.may_split_k and (like.reduction or whole.tiles != like.tiles):
            splits = likely_splits(whole) if like.reduction or _is_long(flow, whole.k_tiles) else splits
        if len(splits) == 1:
            return flow.design(cluster, splits[0])
        designs = [design for split in splits if (design := flow.design(cluster, split))]
        return min(designs, key=cost.seconds, default=None)


def _is_long(flow: Dataflow, k_tiles: int) -> bool:
    products = cost.product_cycles(flow.family, flow.m.size, flow.n.size, flow.k.size)
    return k_tiles * max(products, flow.a.load.issue_cycles) > _LONG_TILE_CYCLES


def best_route(problem: Problem, gpu: Gpu, config: Config, limit: float, to_beat: float) -> TiledRoute | None:
    """None if there is none that takes less than `to_beat` seconds."""
    spaces, copy = search_spaces(problem, gpu, config, limit), ResultCopy.of(problem)
    if copy and copy.moves_batch:
        spaces += _copy_spaces(copy, gpu, config, limit)
    best = best_design(spaces, to_beat) if spaces else None
    if best and copy and not copy.moves_batch:
        # A tiling can serve both D and an operand at some loss. The copy is weighed only where that may be large.
        loss = best.seconds - cost.floor(problem, gpu)
        if loss > _COPIES_LOST * copy.seconds(gpu.rates) and (spaces := _copy_spaces(copy, gpu, config, limit)):
            best = best_design(spaces, best.seconds) or best
    return TiledRoute(best.design, best.outline.space.copy, limit > 0) if best and best.design else None


def all_spaces(problem: Problem, gpu: Gpu, config: Config, limit: float) -> list[SearchSpace]:
    """For the problem itself, and for the one that writes a copy of the result."""
    spaces, copy = search_spaces(problem, gpu, config, limit), ResultCopy.of(problem)
    return spaces + _copy_spaces(copy, gpu, config, limit) if copy else spaces


def _copy_spaces(copy: ResultCopy, gpu: Gpu, config: Config, limit: float) -> list[SearchSpace]:
    if (left := copy.workspace_left(limit)) < 0:
        return []
    return search_spaces(copy.staged if config.tile_by_label else copy.staged.fused(), gpu, config, left, copy)


def search_spaces(
    problem: Problem, gpu: Gpu, config: Config, limit: float, copy: ResultCopy | None = None
) -> list[SearchSpace]:
    """As given and swapped, for each family. Raises ValueError if none that suits the types can follow the Config."""
    found, refusals = [], []
    if problem.grouping:
        problem = groups.with_ragged_mode_apart(problem)
    for swapped in (False, True) if problem.b else ():
        own = problem.swapped() if swapped else problem
        uneven = own.grouping or own.dot_block
        if uneven and own.mode(uneven.label) in own.m:  # only a tile's columns can be ragged, or added up
            continue
        for rank, family in enumerate(_useful([f for f in families(own, gpu) if config.family in (None, f.name)])):
            left = limit - _FALLBACK_BYTES - WORKSPACE_ALIGNMENT if family.splits_operands else limit
            try:
                constraints = Constraints.of(problem, family, config, max(left, 0)).with_operands_swapped(swapped)
            except ValueError as refusal:
                refusals.append(refusal)
                continue
            found.append((rank, SearchSpace(own, swapped, family, gpu, constraints, copy)))
    if refusals and not found:
        raise refusals[-1]
    return [space for _, space in sorted(found, key=itemgetter(0))]


def _useful(suitable: list[Family]) -> list[Family]:
    """The quickest come first, and one that can take any strides leaves no use for the rest, unless it widens."""
    ends = (index + 1 for index, family in enumerate(suitable) if family.gathers and not family.widens)
    return suitable[: next(ends, None)]


def route_for(problem: Problem, gpu: Gpu, choice: Choice) -> TiledRoute | None:
    copy = ResultCopy.of(problem) if "D" in choice.packs else None
    # A tile that was given by label left the staged modes as they were.
    for given in dict.fromkeys((copy.staged.fused(), copy.staged)) if copy else (problem,):
        for design in _designs_like(given, gpu, choice):
            design.wanted_raster_height = choice.raster_height
            if design.fits_indices and (route := TiledRoute(design, copy)).choice == replace(choice, note=""):
                return route
    return None


def _designs_like(problem: Problem, gpu: Gpu, choice: Choice) -> Iterator[Design]:
    """Those with the choice's tilings, copies and split. A choice may come from a file, so all of it is checked."""
    try:
        config = Config(family=choice.kernel, tile=choice.tile, cluster=choice.cluster, stages=choice.stages)
        (space,) = (each for each in search_spaces(problem, gpu, config, inf) if each.has(choice))
        m_axes, n_axes, k_axes = choice.axes
    except ValueError:
        return
    sizes, packs = (*swap_if(choice.tile, choice.swapped), choice.tile[2]), ("A" in choice.packs, "B" in choice.packs)
    packs, axes = swap_if(packs, choice.swapped), (*swap_if((m_axes, n_axes), choice.swapped), k_axes)
    modes = space.problem.m, space.problem.n, space.problem.k
    is_open = sizes[:2] in space.family.shapes and packs in space.packings and sum(map(len, axes)) < limits.MAX_AXES
    if not (is_open and all(map(_is_tiling, modes, axes, sizes))):
        return
    m, n, k = map(Tiling.among, modes, axes, sizes)
    if not space.allows(m, n, k):
        return
    flow, cluster = space.dataflow(m, n, k, packs, choice.stock), swap_if(choice.cluster, choice.swapped)
    split = _split_like(flow.unsplit(cluster), choice)
    if split and flow.can_load and flow.may_form(cluster) and (problem.may_split_k or not split.reduction):
        # Shared memory is divided as usual if that gives the choice's stages, and around them if not.
        yield from filter(
            None, (flow.design(cluster, split, stages, may_fill=True) for stages in (None, choice.stages))
        )


def _is_tiling(group: Modes, axes: Axes, positions: int) -> bool:
    """Whether the axes have each mode once, and their tile fits the positions."""
    is_partition = sorted(place for axis in axes for place in axis[1:]) == [*range(len(group))]
    return is_partition and all(axis[1:] for axis in axes) and 0 < prod(axis[0] for axis in axes) <= positions


def _split_like(whole: Split, choice: Choice) -> Split | None:
    if choice.stream_k:
        shared, shares = choice.stream_k
        return (
            whole.in_shares(shared, shares)
            if 0 < shared <= whole.tiles and shared <= shares <= shared * whole.k_tiles
            else None
        )
    if choice.stock and choice.reduction == "serial":
        return None
    return whole.in_slices(choice.split_k, choice.reduction) if choice.reduction else whole
