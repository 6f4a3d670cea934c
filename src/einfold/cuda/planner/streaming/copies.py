"""How a block moves a tensor's share of a box between global and shared memory."""

from dataclasses import dataclass, replace
from itertools import pairwise

from .digits import Digit, count, take_first
from .shape import Shape, Tensor
from .staging import Share


@dataclass(frozen=True)
class _Run:
    """Axes that carry on from each other in both memories. Only the outermost, `axis`, can be cut into boxes."""

    axis: int
    length: int
    overlap: int
    global_stride: int
    shared_stride: int


@dataclass(frozen=True)
class Copy:
    """Neighbouring threads take neighbouring words. The digits' axes number the runs; see `Spot` for the strides."""

    word_bytes: int
    threads: list[Digit]
    steps: list[Digit]
    strides: tuple[list[int], list[int], list[int]]
    mark_guards: int
    overlaps: dict[int, int]  # in marks, by the box's axis

    @classmethod
    def of(cls, shape: Shape, tensor: Tensor, layout: Share, most_threads: int) -> "Copy":
        word, runs = shape.word_bytes(tensor), _runs(shape, tensor, layout)
        if (width := word // tensor.element_size) > 1:
            runs[0] = _Run(runs[0].axis, runs[0].length // width, runs[0].overlap // width, word, word)

        # Taking the overlap from a position borrows from the guard above its field, just when it lies in the overlap.
        marks, guards, overlaps, unit = [], 0, {}, 1
        for run in runs:
            marks.append(unit if run.overlap else 0)
            if run.overlap:
                overlaps[run.axis] = run.overlap * unit
                guard = unit << (run.length - 1).bit_length()
                guards, unit = guards | guard, 2 * guard

        threads, steps = take_first([Digit(index, range(run.length)) for index, run in enumerate(runs)], most_threads)
        strides = [run.global_stride for run in runs], [run.shared_stride for run in runs], marks
        return cls(word, threads, steps, strides, guards, overlaps)

    @property
    def repeats(self) -> list[int]:
        """For each step, the first threads that would copy a word again, as a run stepped back to end at the edge."""
        if not (self.threads and self.steps) or self.threads[-1].axis != self.steps[0].axis:
            return [0] * count(self.steps)
        *inner, (_, run) = self.threads
        starts = self.steps[0].places
        again = [0, *(before + len(run) - start for before, start in pairwise(starts))]
        return [places * count(inner) for places in again] * count(self.steps[1:])


def _runs(shape: Shape, tensor: Tensor, layout: Share) -> list[_Run]:
    runs: list[_Run] = []
    for axis in tensor.axes:
        if shape.tiles[axis] == 1:
            continue
        run = _Run(axis, shape.tiles[axis], shape.overlap(axis), tensor.strides[axis], layout.strides[axis])
        inner = runs[-1] if runs else None
        if inner and (run.global_stride, run.shared_stride) == (
            inner.length * inner.global_stride,
            inner.length * inner.shared_stride,
        ):
            runs[-1] = replace(inner, axis=axis, length=inner.length * run.length, overlap=inner.length * run.overlap)
        else:
            runs.append(run)
    return runs
