"""The search for the design with the least cost."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import product
from math import inf
from typing import NamedTuple

from ...problem import Problem, Role
from ..gpu import Gpu
from . import cost, params, shared_memory, traffic
from .constraints import Constraints
from .design import WIDEST_WITH_GATHER, Design, Feed
from .families import Family
from .pack import Packing
from .tiling import WORD_BYTES, Tiling, by_stride, ceil_div
from .tma import WORD_ELEMENTS, Boxes, spans_of

_ENOUGH_OUTLINES = 8


class Outline(NamedTuple):
    """The coarse choices. The tilings of M, N and K are then improved one at a time."""

    side: "Side"
    rows: int
    columns: int
    packs: tuple[bool, bool]


class Scored(NamedTuple):
    seconds: float
    design: Design | None


_NOTHING = Scored(inf, None)


def _seconds(scored: Scored) -> float:
    return scored.seconds


def best_design(problem: Problem, family: Family, gpu: Gpu, constraints: Constraints) -> Scored:
    """Outlines are tried in order of hope, until the best design so far beats the hope of the next."""
    best, tried = _NOTHING, Counter[tuple[bool, ...]]()
    for hope, outline in outlines(problem, family, gpu, constraints):
        if hope >= best.seconds:
            break
        packed = outline.packs[:: -1 if outline.side.swapped else 1]
        if tried[packed] < _ENOUGH_OUTLINES:
            scored = outline.side.refine(outline)
            best = min(best, scored, key=_seconds)
            tried[packed] += scored.design is not None
    return best


def outlines(problem: Problem, family: Family, gpu: Gpu, constraints: Constraints) -> list[tuple[float, Outline]]:
    found = []
    for swapped in False, True:
        side = Side(problem.swapped() if swapped else problem, swapped, family, gpu, constraints.on_side(swapped))
        for (rows, columns), packs in product(side.constraints.shapes(family), side.pack_choices()):
            hope = cost.hope(side.problem, family, rows, columns, gpu)
            hope += sum(
                cost.pack_seconds(side.problem.bytes_of(role)) for role, on in zip(_OPERANDS, packs, strict=True) if on
            )
            found.append((hope, Outline(side, rows, columns, packs)))
    return sorted(found, key=lambda entry: entry[0])


_OPERANDS: tuple[Role, Role] = ("a", "b")


class Side:
    """The search with one of the operands as A. It remembers what it has worked out about each tiling."""

    def __init__(self, problem: Problem, swapped: bool, family: Family, gpu: Gpu, constraints: Constraints) -> None:
        self.problem, self.swapped, self.family, self.gpu, self.constraints = problem, swapped, family, gpu, constraints
        self.batch = Tiling.of(1, (by_stride(problem.l, "d"), 1))
        self.feed, self.spans = cache(self._feed), cache(spans_of)
        self.store = cache(lambda m, n: traffic.store(problem, m, n))
        self.m_tilings = cache(lambda rows: constraints.tilings(problem.m, rows, ("a", "d")))
        self.n_tilings = cache(lambda columns: constraints.tilings(problem.n, columns, ("b", "d")))
        self.k_tilings = [
            tiling
            for depth in constraints.depths(family)
            for tiling in constraints.tilings(problem.k, depth, ("a", "b"))
        ]

    def pack_choices(self) -> Iterator[tuple[bool, bool]]:
        may_pack = self.constraints.workspace_limit > 0
        return product(*[(False, True) if may_pack else (False,)] * 2)  # type: ignore[return-value]

    def refine(self, outline: Outline) -> Scored:
        choices = self.m_tilings(outline.rows), self.n_tilings(outline.columns), self.k_tilings
        # While the tilings are in flux, a gather may stand in where only TMA will do in the end.
        score = cache(lambda m, n, k: self._best_schedule(m, n, k, outline.packs, quickly=True).seconds)
        starts = [[options[0] for options in choices]]
        if self.family.has_tma:  # TMA needs two groups to suit it at once, so single changes may never reach it
            direct = [role for role, packed in zip(_OPERANDS, outline.packs, strict=True) if not packed]
            users = [role for role in direct if role == "a"], [role for role in direct if role == "b"], direct
            starts.append([self._best_for_tma(options, roles) for options, roles in zip(choices, users, strict=True)])
        for tilings in starts:
            for group in 2, 0, 1, 2, 0:
                before, after = tilings[:group], tilings[group + 1 :]
                tilings[group] = min(choices[group], key=lambda tiling: score(*before, tiling, *after))  # noqa: B023
        m, n, k = min(starts, key=lambda tilings: score(*tilings))
        return self._best_schedule(m, n, k, outline.packs, quickly=False)

    def _best_for_tma(self, options: list[Tiling], roles: list[Role]) -> Tiling:
        def misfit(tiling: Tiling) -> tuple[int, int]:
            misfits = 0
            for spans in (self.spans(tiling, role) for role in roles):
                is_line = spans and any(span.stride == 1 for span in spans)
                misfits += spans is None or bool(is_line and (spans[0].stride != 1 or spans[0].tile % 16))
            return misfits, tiling.tiles * tiling.size

        return min(options, key=misfit)

    def _feed(self, role: Role, rows: Tiling, k: Tiling, packed: bool) -> Feed:
        problem = self.problem
        if packed and (feed := self._packed_feed(role, rows, k)):
            return feed
        element = problem.element(role)
        if self.family.has_tma and element and element.alignment >= WORD_ELEMENTS * element.dtype.size:
            row_spans, k_spans, batch_spans = (self.spans(tiling, role) for tiling in (rows, k, self.batch))
            is_box = row_spans is not None and k_spans is not None and batch_spans is not None
            if is_box and (boxes := Boxes.find(row_spans, k_spans, batch_spans, rows.size, k.size)):
                return Feed(traffic.tma_load(problem, role, rows, k, boxes))
        return Feed(traffic.gather_load(problem, role, rows, k, self.family))

    def _packed_feed(self, role: Role, rows: Tiling, k: Tiling) -> Feed | None:
        size = self.problem.dtype(role).size
        # A gather would read the padding at the end of a line, which is harmless in a row but not in K.
        packing = Packing(role, size, rows, k, self.batch, self.family.has_tma and Packing.suits_k_major(role, rows, k))
        if packing.bytes // size > params.MAX_INDEX:
            return None
        if self.family.has_tma:
            boxes = Boxes.find(*packing.spans(), rows.size, k.size)
            return boxes and Feed(traffic.tma_load(self.problem, role, rows, k, boxes), packing, packing.bytes)
        if rows.axes and rows.axes[0].tile * size % WORD_BYTES == 0:
            return Feed(traffic.packed_gather_load(self.problem, role, rows, k), packing, packing.bytes)
        return None

    def _best_schedule(self, m: Tiling, n: Tiling, k: Tiling, packs: tuple[bool, bool], quickly: bool) -> Scored:
        best = _NOTHING
        for design in self.designs(m, n, k, packs, quickly):
            unfit = not self._fits(design)
            if quickly or not unfit:
                best = min(best, Scored(cost.seconds(design, self.gpu) * (1 + unfit), design), key=_seconds)
        return best

    def designs(self, m: Tiling, n: Tiling, k: Tiling, packs: tuple[bool, bool], quickly: bool) -> Iterator[Design]:
        """The designs with these tilings: each cluster shape and number of slices, or only the likeliest."""
        a, b, store = self.feed("a", m, k, packs[0]), self.feed("b", n, k, packs[1]), self.store(m, n)
        clusters = self.constraints.clusters(a.load, b.load, m.tiles, n.tiles)
        for cluster in clusters[-1:] if quickly else clusters:
            blocks = ceil_div(m.tiles, cluster[0]) * cluster[0] * ceil_div(n.tiles, cluster[1]) * cluster[1]
            for slices in self.constraints.slices(blocks * self.batch.tiles, k.tiles, self.gpu, quickly):
                if shared := self._shared_memory(a, b, store, slices):
                    family, problem = self.family, self.problem
                    yield Design(
                        family, problem, self.swapped, m, n, k, self.batch, a, b, store, shared, cluster, slices
                    )

    def _shared_memory(self, a: Feed, b: Feed, store: traffic.Store, slices: int) -> shared_memory.SharedMemory | None:
        family, rows, columns = self.family, a.load.tile.rows, b.load.tile.rows
        reads_c = self.problem.c is not None and slices == 1
        tables = shared_memory.epilogue_table_bytes(rows, columns, reads_c)
        tables += sum(shared_memory.gather_table_bytes(load.tile.rows) for load in (a.load, b.load) if not load.boxes)
        through_l1 = min(a.load.word_bytes, b.load.word_bytes) < WORD_BYTES
        return shared_memory.divide(
            self.gpu.shared_memory if self.constraints.config.stages or not through_l1 else shared_memory.LEAVING_L1,
            family.tile_bytes(a.load.tile) + family.tile_bytes(b.load.tile),
            tables,
            rows,
            columns,
            family.column_step(rows, columns),
            family.sum.size if reads_c or slices > 1 else self.problem.d.dtype.size,
            store.lines_are_rows,
            self.constraints.config.stages,
        )

    def _fits(self, design: Design) -> bool:
        return (
            (design.n.size <= WIDEST_WITH_GATHER or bool(design.a.load.boxes and design.b.load.boxes))
            and (self.constraints.workspace_limit == inf or design.workspace_size <= self.constraints.workspace_limit)
            and max(design.units, design.k.tiles) <= params.MAX_INDEX // 2
        )
