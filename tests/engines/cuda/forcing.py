"""Lets a test name the kernel that it means. No estimate of time has a say, so the planner's taste may change.

Forced("wgmma", (128, 64, 64), cluster=(2, 1), packs="A")
Forced("mma.sync", {"a": 32, "b": 4, "n": 24, "k": 16})
Forced("reduce", split_k=3, reduction="serial")
Forced("direct", (32, 8, 32), team=4)
Forced("pointwise", {"m": 8})
"""

from dataclasses import dataclass, replace
from itertools import product
from math import inf

from variants import CONTRACTION, PACK, PRODUCTS_OF_KERNEL, UNTILED_TEMPLATES, templates_of, variant_of

from einfold.core.config import Config
from einfold.engines.cuda.bind import passes
from einfold.engines.cuda.decide import box
from einfold.engines.cuda.decide.choice import TILED, Choice
from einfold.engines.cuda.decide.direct_tiling import orders_of
from einfold.engines.cuda.decide.planner import route_for
from einfold.engines.cuda.decide.tiled.design import swap_if
from einfold.engines.cuda.decide.tiled.routes import TiledRoute, all_spaces
from einfold.engines.cuda.decide.tiled.space import Outline
from einfold.engines.cuda.runtime.launch import launches_of


class CannotForce(Exception):
    """Not an AssertionError, which a test of a fault may expect."""


class FirstOf(tuple):
    """Values of `split_k`, `packs` or `swapped`. The first that suits the problem is taken."""

    def __new__(cls, *values):
        return super().__new__(cls, values)


FEWEST_PACKS = FirstOf("", "A", "B", "AB")
AXES_RULES = ("best loads", "fewest tiles", "widest stores")
_BINDERS = {"direct": "_direct", "pointwise": "_pointwise"} | dict.fromkeys(("box", "reduce", "general"), "_untiled")


def up_to(slices):
    """For a random K, which may be too short for so many."""
    return FirstOf(*range(slices, 0, -1))


@dataclass(frozen=True)
class Forced:
    """Some fields of a `Choice`. The raster height and a box's shape are the usual ones."""

    kernel: str
    tile: tuple | dict = ()  # M, N and K, or sizes by label
    cluster: tuple = (1, 1)
    axes: str = "best loads"  # one of AXES_RULES, for the groups that the tile does not give by label
    stages: int | None = None  # or as many as fit
    split_k: int | FirstOf = 1
    reduction: str = "parallel"  # if K is split
    stream_k: tuple = ()  # in place of the two above
    packs: str | FirstOf = FEWEST_PACKS
    swapped: bool | FirstOf = FirstOf(False, True)  # noqa: RUF009, as it is a tuple
    stock: bool = False
    widens: bool = False
    team: int = 1  # of the direct kernel

    def but(self, **fields):
        return replace(self, **fields)

    def schedule(self, problem, gpu, workspace_limit=None):
        """Raises CannotForce unless the problem can run just so."""
        problem = problem.fused(apart=self._by_label)
        limit = inf if workspace_limit is None else workspace_limit
        options = (each if isinstance(each, FirstOf) else [each] for each in (self.split_k, self.swapped, self.packs))
        for split_k, swapped, packs in product(*options):
            one = self.but(split_k=split_k, swapped=swapped, packs=packs)
            if schedule := getattr(one, _BINDERS.get(self.kernel, "_tiled"))(problem, gpu, limit):
                _assert_launches_match(schedule)
                assert not self._by_label or self._by_label.items() <= _tile_by_label(problem, schedule.choice).items()
                return schedule
        raise CannotForce(f"{self} does not suit {gpu.name}, a workspace limit of {limit} and {problem}")

    @property
    def _by_label(self):
        return self.tile if isinstance(self.tile, dict) else {}

    @property
    def _reduction(self):
        return self.reduction if self.split_k > 1 else None

    def _direct(self, problem, gpu, limit):
        """Each group's modes are counted in the order of an operand, or for the widest stores in D's."""
        roles = "ddb" if self.axes == "widest stores" else "aba"
        groups = zip(self.tile, (problem.m, problem.n, problem.k), roles, strict=True)
        axes = tuple(((size, *orders_of(modes, role)[0]),) for size, modes, role in groups)
        how = {"split_k": self.split_k, "reduction": self._reduction, "swapped": self.swapped, "axes": axes}
        choice = Choice("direct", self.tile, threads=32 * max(self.team, 4), team=self.team, **how)
        return bind(problem, gpu, choice, limit)

    def _pointwise(self, problem, gpu, limit):
        runs = tuple(self._by_label.get(mode.label, 1) for mode in problem.kept)
        return bind(problem, gpu, Choice("pointwise", runs, threads=128), limit)

    def _untiled(self, problem, gpu, limit):
        if self.tile or self.stages or self.stream_k or self.packs or self.swapped or self.cluster != (1, 1):
            return None
        usual = Choice(self.kernel)
        if self.kernel == "box" and (route := box.best_route(problem, gpu, Config(), inf)):
            usual = route.choice
        return bind(
            problem, gpu, replace(usual, split_k=self.split_k, reduction=self._reduction, stock=self.stock), limit
        )

    def _tiled(self, problem, gpu, limit):
        assert self.tile, "a tiled kernel needs a tile"
        fields = {name: getattr(self, name) for name in ("tile", "cluster", "stages", "split_k")}
        config = Config(family=self.kernel, reduction=self._reduction, **fields)
        for space in all_spaces(problem, gpu, config, limit):
            if (space.swapped, bool(space.copy), space.family.widens) == (self.swapped, "D" in self.packs, self.widens):
                for design in self._designs(space):
                    choice = TiledRoute(design, space.copy).choice
                    if choice.packs == self.packs and (self.stream_k or choice.split_k == self.split_k):
                        return bind(problem, gpu, choice, limit)
        return None

    def _designs(self, space):
        space.tries_every_tiling = True
        packs = swap_if(("A" in self.packs, "B" in self.packs), self.swapped)
        cluster = swap_if(self.cluster, self.swapped)
        for shape in space.constraints.shapes(space.family) if packs in space.packings else ():
            outlines = (Outline(space, (*shape, depth), packs) for depth in space.constraints.depths(space.family))
            tilings = (each for outline in outlines for each in product(*map(outline.tilings, range(3))))
            flows = (space.dataflow(*each, packs, self.stock) for each in tilings)
            for flow in sorted(flows, key=self._rank):
                if not flow.can_load:
                    continue
                if not self.stream_k:
                    yield from space.designs(flow, [cluster], coarse=False)
                    continue
                whole, (shared, shares) = flow.unsplit(cluster), self.stream_k
                if shared <= whole.tiles and shares <= shared * whole.k_tiles:
                    yield from filter(
                        None, [flow.design(cluster, whole.in_shares(shared, shares), self.stages, may_fill=True)]
                    )

    def _rank(self, flow):
        """The other rules break ties. The best loads are by TMA, or else in the widest vectors."""
        loads = flow.a.load, flow.b.load
        gathers, vectors = sum(not load.boxes for load in loads), sum(load.vector_bytes for load in loads)
        ranks = (gathers, -vectors), flow.m.tiles * flow.n.tiles * flow.k.tiles, -flow.store.vector_width
        # The order of the tilings comes from estimates, so it must not break the last ties.
        return ranks[AXES_RULES.index(self.axes)], ranks, sum(map(len, flow.axes)), flow.axes


def bind(problem, gpu, choice, limit=inf):
    """The schedule of a whole `Choice` for a fused problem, or None if they do not suit each other."""
    return passes.bind(problem, gpu, choice) if route_for(problem, gpu, choice, limit) else None


def _tile_by_label(problem, choice):
    if choice.kernel == "pointwise":
        return {mode.label: run for mode, run in zip(problem.kept, choice.tile, strict=True)}
    groups = zip((problem.m, problem.n, problem.k), choice.axes, strict=True)
    return {modes[place].label: size for modes, axes in groups for size, *places in axes for place in places}


def _assert_launches_match(schedule):
    """A choice could say one thing while the launches do another."""
    choice, templates = schedule.choice, templates_of(schedule)
    assert templates.count(PACK) == len(choice.packs)
    if choice.kernel not in TILED:
        assert templates[0] == UNTILED_TEMPLATES[choice.kernel]
        assert len(templates) == 1 + (choice.reduction == "parallel")
        return
    variant, launch = variant_of(schedule), launches_of(schedule)[templates.index(CONTRACTION)]
    assert variant.products in PRODUCTS_OF_KERNEL[choice.kernel]
    assert variant.tile == (*swap_if(choice.tile, choice.swapped), choice.tile[2])
    assert variant.reduction == (choice.reduction if choice.reduction in ("serial", "stream") else "none")
    assert launch.cluster == choice.cluster[0] * choice.cluster[1]
