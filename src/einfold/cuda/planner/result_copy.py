"""A tile holds one element of each batch mode, so where one is innermost in D, every store would be alone.

The result then goes to the workspace with its batch modes outermost, and is copied from there.
"""

from dataclasses import dataclass, replace
from math import inf

from ...config import Config
from ...problem import Element, Mode, Modes, Problem, size
from ...rounding import round_up
from ..choice import Choice
from ..launch import Place, Route, Schedule
from . import copying
from .design import WORKSPACE_ALIGNMENT
from .family import Form
from .tiling import by_stride


@dataclass(frozen=True)
class ResultCopy:
    staged: Problem  # with the copy as its D
    room: float  # the workspace that is left for it
    modes: Modes  # of the copy, as A, and the caller's D
    d: Element
    bytes: int

    @classmethod
    def of(cls, problem: Problem, config: Config, limit: float) -> "ResultCopy | None":
        """None if it would gain nothing, or does not fit."""
        order = by_stride(problem.kept, "d")
        copy_bytes = round_up(problem.bytes_of("d"), WORKSPACE_ALIGNMENT)
        if not (order and order[0] in problem.l and size(order) <= copying.MOST_ELEMENTS and copy_bytes <= limit):
            return None
        modes, stride = {mode: mode for mode in problem.k}, 1
        for mode in sorted(order, key=lambda mode: mode in problem.l):
            modes[mode], stride = mode._replace(d=stride), stride * mode.extent
        staged = replace(problem.with_modes(modes), d=Element(problem.d.dtype))
        unpacked = tuple(Mode(mode.label, mode.extent, a=modes[mode].d, d=mode.d) for mode in order)
        room = limit if limit == inf else (limit - copy_bytes) // WORKSPACE_ALIGNMENT * WORKSPACE_ALIGNMENT
        return cls(staged.fused(apart=dict(config.tile_by_label or ())), room, unpacked, problem.d, copy_bytes)

    @property
    def seconds(self) -> float:
        return copying.seconds(self.modes, self.d.dtype, Form(self.d.dtype))

    @staticmethod
    def added_to(choice: Choice) -> Choice:
        return replace(choice, packs=choice.packs + "D")

    def after(self, route: Route) -> Route:
        """From the staged problem's route to the whole one."""
        first = route.schedule
        assert first.choice is not None
        copy = Place("workspace", round_up(first.workspace_size, WORKSPACE_ALIGNMENT))
        launches = (
            *(launch.moving(Place("d"), copy) for launch in first.launches),
            copying.launch(self.modes, self.staged.d, self.d, {"a": copy, "d": Place("d")}),
        )
        summary = (*first.summary, f"D: one more copy, from the workspace ({self.bytes:,} bytes)")
        whole = Schedule(launches, copy.offset + self.bytes, summary, first.zeroed, self.added_to(first.choice))
        return Route(route.seconds + self.seconds, whole)
