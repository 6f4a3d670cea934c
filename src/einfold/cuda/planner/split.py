"""Parallel split-K as two problems: slices write partial sums to the workspace, and a sum over slices finishes."""

from dataclasses import dataclass, replace
from typing import Self

from ...dtypes import DType
from ...problem import Element, Mode, Problem, size
from .tiling import WORD_BYTES, by_stride, round_up

_MAX_SLICES = 2**16


@dataclass(frozen=True)
class Split:
    """The partial sums are dense and in D's order, so both passes are coalesced."""

    problem: Problem
    slices: int
    sum: DType

    @classmethod
    def choose(cls, problem: Problem, forced: int | None, useful: int, workspace_limit: float) -> Self:
        """The useful slices that fit the workspace, or the forced ones whether they fit or not."""
        whole = cls(problem, 1, problem.accumulator)
        slices = forced or int(min(useful, workspace_limit / whole.slice_bytes))
        return replace(whole, slices=max(min(slices, size(problem.k), _MAX_SLICES), 1))

    @property
    def slice_bytes(self) -> int:
        return round_up(size(self.problem.kept) * self.sum.size, WORD_BYTES)

    @property
    def bytes(self) -> int:
        return self.slices * self.slice_bytes

    def partial_modes(self) -> dict[Mode, Mode]:
        """Each of the problem's modes as the first pass sees it."""
        modes, stride = {mode: mode for mode in self.problem.k}, 1
        for mode in by_stride(self.problem.kept, "d"):
            modes[mode] = Mode(mode.label, mode.extent, mode.a, mode.b, d=stride)
            stride *= mode.extent
        return modes

    def first_pass(self) -> Problem:
        return self.problem.with_modes(self.partial_modes()).plain(Element(self.sum), self.sum)

    def second_pass(self) -> Problem:
        partial = self.partial_modes()
        kept = tuple(mode._replace(a=partial[mode].d, b=0) for mode in self.problem.kept)
        slices = Mode("", self.slices, a=self.slice_bytes // self.sum.size)
        summed = replace(
            self.problem, m=kept, n=(), k=(slices,), l=(), a=Element(self.sum), b=None, accumulator=self.sum
        )
        return summed.fused()
