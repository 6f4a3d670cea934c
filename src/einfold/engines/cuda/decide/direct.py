"""Routes through the direct kernel, direct.cuh, which takes small products and thin ones."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import inf

from einfold.core.config import Config
from einfold.core.dtypes import DType, accumulator_for
from einfold.core.forks import cached_property
from einfold.core.problem import Problem, size
from einfold.core.rounding import ceil_div, floor_power_of_two
from einfold.engines.cuda import limits
from einfold.engines.cuda.gpu import LINE_BYTES, SECTOR_BYTES, WARP, Gpu, Rates

from .choice import Choice
from .direct_tiling import Orders, Tile, Tiling, orders_of, tiles_for
from .footprint import busy_seconds, has_short_offsets
from .split_k import Split

_WARPS = (1, 2, 4, 8, 16)  # in a block
_USUAL_WARPS, _MANY_WARPS, _MOST_WARPS = 4, 8, _WARPS[-1]
_INSTRUCTIONS_PER_LOAD = 4


class DirectRoute:
    """A `team` of warps shares each tile, and a block of `warps` has whole teams."""

    def __init__(self, tiling: Tiling, warps: int, team: int, slices: int = 1) -> None:
        self.tiling, self.warps, self.team, self.problem = tiling, warps, team, tiling.problem
        tile = tiling.tile
        self.blocks = ceil_div(tiling.tiles * team, warps)  # in each slice
        whole = Split(tiling.problem, tiling.gpu, tiling.accumulator, tiling.tiles, tiling.k_tiles, 0)
        self.split = whole.in_slices(slices, "parallel")
        self.shared_bytes = warps * tile.rows * (tile.columns + 1) * tiling.accumulator.size

    @property
    def can_run(self) -> bool:
        gpu, slices = self.tiling.gpu, self.split.slices
        fits_indices = max(self.blocks * self.warps * slices, self.split.slice_bytes) <= limits.MAX_INDEX
        return self.team <= self.warps and fits_indices and self.shared_bytes <= gpu.shared_memory

    @property
    def choice(self) -> Choice:
        tiling, split = self.tiling, self.split
        groups = _callers_groups(tiling.swapped)
        return Choice(
            "direct",
            tuple([tiling.tile[group] for group in groups]),
            split_k=split.slices,
            reduction=split.reduction,
            swapped=tiling.swapped,
            axes=tuple([((tiling.tile[group], *tiling.orders[group]),) for group in groups]),
            threads=self.warps * WARP,
            team=self.team,
        )

    @property
    def workspace_size(self) -> int:
        return self.split.bytes

    def fitted_to(self, problem: Problem) -> "DirectRoute | None":
        """The same tiling for another problem of the class, with as many warps as fill the GPU once."""
        if not _fits_indices(problem):
            return None
        old = self.tiling
        tiling = Tiling(problem.swapped() if old.swapped else problem, old.swapped, old.gpu, old.tile, old.orders)
        if self.split.reduction:
            route = _in_slices(tiling, self.blocks * self.split.slices)
        else:
            filling = _warps_at_once(tiling) // tiling.tiles
            route = _in_teams(tiling, min(floor_power_of_two(filling) if filling else self.team, _largest_team(tiling)))
        return route if route.can_run else None

    @cached_property
    def seconds(self) -> float:
        tiling, slices, (a, b), stores = self.tiling, self.split.slices, self.tiling.loads, self.tiling.stores
        gpu, rates, tile, dtype = tiling.gpu, tiling.gpu.rates, tiling.tile, self.problem.a.dtype
        instructions = rates.direct_loop_instructions + _INSTRUCTIONS_PER_LOAD * (a.instructions + b.instructions)
        wavefronts, multiplying = a.wavefronts + b.wavefronts, _multiplying_cycles(tile, dtype, rates)

        # One warp's waiting.
        per_k_tile = rates.per_direct_k_tile + multiplying * rates.per_waited_product
        per_k_tile += instructions * rates.per_waited_instruction + wavefronts * rates.per_waited_wavefront
        per_tile = rates.per_direct_tile + (self.team - 1) * rates.per_team_member
        per_tile += stores.instructions / self.team * rates.per_direct_store
        first_wait, waiting = (
            per_tile + per_k_tile,
            per_tile + ceil_div(tiling.k_tiles, self.team * slices) * per_k_tile,
        )

        # One multiprocessor's work.
        blocks = ceil_div(self.blocks * slices, gpu.multiprocessors)
        waves = ceil_div(blocks, min(_MOST_WARPS * tile.blocks // self.warps, gpu.shared_memory // self.shared_bytes))
        tiles = blocks * self.warps / self.team
        k_tiles = tiles * tiling.k_tiles / slices
        issued = blocks * self.warps * rates.direct_start_instructions + k_tiles * instructions
        issued += tiles * stores.instructions * rates.direct_store_instructions
        busy = busy_seconds(
            self.problem,
            rates,
            a.wasted_bytes + b.wasted_bytes + stores.wasted_bytes,
            issued * rates.per_issued_instruction,
            (k_tiles * wavefronts + tiles * stores.wavefronts) * rates.per_wavefront,
            k_tiles * self._fetch_cycles() + tiles * stores.cycles,
            k_tiles * multiplying,
            (waves * waiting - first_wait) * rates.direct_later_waits,
        )
        adding = self.split.seconds(rates, at_once=0)
        return rates.launch_seconds + rates.direct_start_seconds + first_wait / rates.clock + busy + adding

    def _fetch_cycles(self) -> float:
        """For one k-tile. A block's tiles share their operands in L1."""
        tiling, neighbours, cycles = self.tiling, self.warps // self.team, 0.0
        problems = min(tiling.interleaved, neighbours)
        across = min(tiling.column_tiles, neighbours / problems)
        down = min(tiling.row_tiles, neighbours / problems / across)
        for loads, sharers in zip(tiling.loads, (across, down), strict=True):
            sharers *= problems if loads.is_interleaved else 1
            cycles += loads.cycles * (1 - tiling.gpu.rates.shared_in_l1 * (1 - 1 / sharers))
        return cycles


def lower_bound(problem: Problem, gpu: Gpu) -> float:
    """Seconds that no route beats by much: whole lines of whole vectors, with every warp busy and nothing to store."""
    rates, dtype, least = gpu.rates, problem.a.dtype, inf
    (n, m), k = sorted((size(problem.m), size(problem.n))), size(problem.k)
    for tile in _tiles(problem, gpu):
        k_tiles = ceil_div(m, tile.rows) * ceil_div(n, tile.columns) * ceil_div(k, tile.depth) * size(problem.l)
        k_tiles, multiplying = k_tiles // gpu.multiprocessors, _multiplying_cycles(tile, dtype, rates)
        loaded = (min(tile.rows, m) + min(tile.columns, n)) * min(tile.depth, k) * dtype.size
        fetching = loaded * (rates.per_fetched_line / LINE_BYTES + rates.per_fetched_sector / SECTOR_BYTES)
        per_k_tile = rates.per_direct_k_tile + multiplying * rates.per_waited_product
        waiting = max(k_tiles / (_MOST_WARPS * tile.blocks) - 1, 0) * per_k_tile * rates.direct_later_waits
        busy = busy_seconds(
            problem, rates, 0, k_tiles * fetching * (1 - rates.shared_in_l1 / 2), k_tiles * multiplying, waiting
        )
        least = min(least, (rates.per_direct_tile + per_k_tile) / rates.clock + busy)
    return rates.launch_seconds + rates.direct_start_seconds + least


def best_route(problem: Problem, gpu: Gpu, config: Config, limit: float) -> DirectRoute | None:
    """The larger of M and N is the tile's rows. K's order is settled first, then M's and N's."""
    if config.reduction not in (None, "parallel") or not (tiles := _tiles(problem, gpu)):
        return None
    swapped = size(problem.n) > size(problem.m)
    problem = problem.swapped() if swapped else problem
    options = _orders(problem)

    def rank(route: DirectRoute | None) -> tuple[bool, float]:
        return (not route.split.obeys(config), route.seconds) if route else (True, inf)

    def quickest(tile: Tile, orders: Orders) -> DirectRoute | None:
        routes = _routes(Tiling(problem, swapped, gpu, tile, orders), config)
        fitting = (each for each in routes if each.can_run and each.workspace_size <= limit)
        return min(fitting, key=rank, default=None)

    orders = tuple([first for first, *_ in options])
    best = min([quickest(tile, orders) for tile in tiles], key=rank)
    for group in 2, 0, 1:
        if best and len(options[group]) > 1:
            orders = *best.tiling.orders[:group], options[group][1], *best.tiling.orders[group + 1 :]
            best = min([best, *[quickest(tile, orders) for tile in tiles]], key=rank)
    return best


def route_for(problem: Problem, gpu: Gpu, choice: Choice) -> DirectRoute | None:
    if not ((tiles := _tiles(problem, gpu)) and len(choice.axes) == len(choice.tile) == 3):
        return None
    groups, problem = _callers_groups(choice.swapped), problem.swapped() if choice.swapped else problem
    tile = next((each for each in tiles if each[:3] == tuple([choice.tile[group] for group in groups])), None)
    orders = tuple([tuple([place for _, *places in choice.axes[group] for place in places]) for group in groups])
    places = [[*range(len(modes))] for modes in (problem.m, problem.n, problem.k)]
    warps = choice.threads // WARP
    if not tile or [*map(sorted, orders)] != places or warps not in _WARPS or choice.team.bit_count() != 1:
        return None
    route = DirectRoute(Tiling(problem, choice.swapped, gpu, tile, orders), warps, choice.team, choice.split_k)
    return route if route.can_run else None


def neighbours(problem: Problem, gpu: Gpu, choice: Choice) -> Iterator[Choice]:
    """With another tile or order, and with more or fewer warps in a block, a team or a split."""
    route = route_for(problem, gpu, choice)
    assert route
    problem, tiling = route.problem, route.tiling
    for tile, orders in product(_tiles(problem, gpu), product(*_orders(problem))):
        yield from (each.choice for each in _routes(Tiling(problem, tiling.swapped, gpu, tile, orders), Config()))
    yield from (replace(choice, threads=warps * WARP) for warps in _WARPS[1:])
    for slices in choice.split_k // 2, 2 * choice.split_k:
        yield DirectRoute(tiling, route.warps, route.team, slices).choice


def _multiplying_cycles(tile: Tile, dtype: DType, rates: Rates) -> float:
    """For one k-tile."""
    rate = rates.mma_half_rate if dtype.size == 2 else rates.mma_f64_rate
    return tile.rows * tile.columns * tile.depth * dtype.parts**2 / rate


def _callers_groups(swapped: bool) -> tuple[int, int, int]:
    return (1, 0, 2) if swapped else (0, 1, 2)


def _orders(problem: Problem) -> list[list[tuple[int, ...]]]:
    """For each group, those that suit either of its two tensors."""
    return [orders_of(problem.m, "a", "d"), orders_of(problem.n, "b", "d"), orders_of(problem.k, "a", "b")]


def _tiles(problem: Problem, gpu: Gpu) -> tuple[Tile, ...]:
    dtype = problem.a.dtype
    has_one_type = problem.b and problem.b.dtype == dtype and problem.accumulator == accumulator_for(dtype)
    return tiles_for(dtype, gpu) if has_one_type and _fits_indices(problem) else ()


def _fits_indices(problem: Problem) -> bool:
    groups = problem.m, problem.n, problem.k, problem.l
    is_short = all(len(each) <= limits.DIRECT_MODES and 0 < size(each) <= limits.MAX_GROUP_LENGTH for each in groups)
    return is_short and has_short_offsets(problem)


def _routes(tiling: Tiling, config: Config) -> Iterator[DirectRoute]:
    """Teams that fill the GPU about once or twice. If the largest does not, also slices of K."""
    at_once, largest = _warps_at_once(tiling), _largest_team(tiling)
    filling = floor_power_of_two(at_once // tiling.tiles)
    if config.split_k and config.split_k > 1:
        yield DirectRoute(tiling, _USUAL_WARPS, _USUAL_WARPS, config.split_k)
        return
    if config.reduction:
        yield DirectRoute(tiling, _USUAL_WARPS, _USUAL_WARPS, 2)
    for team in sorted({min(each, largest) for each in (filling // 2 or 1, filling, 2 * filling, 4 * filling)}):
        yield _in_teams(tiling, team)
    if filling >= _MANY_WARPS and tiling.k_tiles > _MOST_WARPS:
        for warps in (at_once // 2, at_once) * (not config.split_k):
            if (route := _in_slices(tiling, warps // _MANY_WARPS)).split.reduction:
                yield route


def _in_teams(tiling: Tiling, team: int) -> DirectRoute:
    """Interleaved problems get larger blocks, as those share more sectors."""
    return DirectRoute(tiling, max(team, _USUAL_WARPS if tiling.interleaved < _MANY_WARPS else _MANY_WARPS), team)


def _in_slices(tiling: Tiling, blocks: int) -> DirectRoute:
    slices = min(blocks // tiling.tiles, ceil_div(tiling.k_tiles, _MANY_WARPS))
    return DirectRoute(tiling, _MANY_WARPS, _MANY_WARPS, slices)


def _warps_at_once(tiling: Tiling) -> int:
    return _MOST_WARPS * tiling.tile.blocks * tiling.gpu.multiprocessors


def _largest_team(tiling: Tiling) -> int:
    """In one block. Over half of its warps have a k-tile."""
    return min(floor_power_of_two(2 * tiling.k_tiles - 1), _MOST_WARPS)
