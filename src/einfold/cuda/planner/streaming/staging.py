"""A box in shared memory: which thread works out which result, and the padding that spreads them over the banks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import gcd

from ....layout import banks
from ....problem import Problem, Role, size
from ....rounding import ceil_div
from ...gpu import WARP
from .digits import Digit, count, offsets, take_first, take_last
from .shape import Shape, Tensor


@dataclass(frozen=True)
class Share:
    """A tensor's share of a box, in the tensor's own order."""

    strides: tuple[int, ...]  # in bytes, by axis
    bytes: int
    wavefronts: int  # for a warp to reach one element a thread


@dataclass(frozen=True)
class Staging:
    """A thread works out a block of `rows` by `columns` results at each of `steps`."""

    block: tuple[int, int]
    rows: list[Digit]
    columns: list[Digit]
    threads: list[Digit]
    steps: list[Digit]
    layouts: Mapping[Role, Share]
    terms: int

    @classmethod
    def best(cls, problem: Problem, shape: Shape, threads: int) -> "Staging":
        stagings = (cls._along(order, problem, shape, threads) for order in _orders(shape, len(problem.kept)))
        return min(stagings, key=lambda staging: staging.wavefronts)

    @classmethod
    def _along(cls, order: Sequence[Digit], problem: Problem, shape: Shape, most_threads: int) -> "Staging":
        m, n, kept = len(problem.m), len(problem.n), len(problem.kept)
        width = count(digit for digit in order if m <= digit.axis < m + n)
        width = min(width, count(digit for digit in order if digit.axis < m))
        block = (
            (8 if not problem.k and problem.accumulator.size <= 4 else 4, 1)
            if width == 1
            else (2 if problem.accumulator.size == 16 else 4, 2 if width == 2 else 4)
        )
        columns, rest = take_last(order, range(m, m + n), block[1])
        rows, rest = take_last(rest, range(m if columns else kept), block[0])
        threads, steps = take_first(rest, most_threads)
        layouts = {tensor.role: _layout(shape, tensor, threads) for tensor in shape.tensors}
        return cls(block, rows, columns, threads, steps, layouts, size(problem.k))

    @property
    def warp_steps(self) -> int:
        return ceil_div(count(self.threads), WARP) * count(self.steps)

    def accesses(self, role: Role) -> int:
        """By one thread in one step."""
        rows, columns = self.block
        if role in ("a", "b"):
            return self.terms * (columns if role == "b" and columns > 1 else rows)
        return rows * columns

    @property
    def wavefronts(self) -> int:
        return self.warp_steps * sum(self.accesses(role) * each.wavefronts for role, each in self.layouts.items())


def _orders(shape: Shape, kept: int) -> Iterator[list[Digit]]:
    """Threads may run along D, along the largest input, or a little way along that input and then along D."""
    d = next(tensor for tensor in shape.tensors if tensor.role == "d")
    source = max((tensor for tensor in shape.tensors if tensor is not d), key=shape.bytes_of)

    def along(*axes: int) -> list[Digit]:
        moving = (axis for axis in dict.fromkeys((*axes, *range(kept))) if axis < kept and shape.tiles[axis] > 1)
        return [Digit(axis, range(shape.tiles[axis])) for axis in moving]

    along_d, along_source = along(*d.axes), along(*source.axes, *d.axes)
    yield along_d
    if along_source == along_d:
        return
    yield along_source
    first: list[Digit] = []
    rest = {digit.axis: digit for digit in along_d}
    for axis, places in along_source:
        inner = gcd(len(places), 4 // count(first))
        if inner == 1:
            break
        first.append(Digit(axis, places[:inner]))
        rest[axis] = Digit(axis, places[::inner])
    yield [*first, *rest.values()]


def _layout(shape: Shape, tensor: Tensor, threads: Sequence[Digit]) -> Share:
    """From the inside out, each axis that a warp spans takes the padding that spreads the warp best."""
    lanes = banks.lanes_per_phase(tensor.element_size)
    spanned = [
        Digit(axis, places[:lanes]) for index, (axis, places) in enumerate(threads) if count(threads[:index]) < lanes
    ]
    strides, unit = [0] * len(shape.tiles), max(shape.word_bytes(tensor), banks.BANK_BYTES)

    def conflicts(axis: int, stride: int) -> int:
        strides[axis] = stride
        return banks.wavefronts(offsets(spanned, strides)[:lanes])

    dense, worst = tensor.element_size, 1
    for axis in tensor.axes:
        if any(digit.axis == axis for digit in spanned):
            pads = [pad for pad in (unit, 2 * unit, 4 * unit) if 4 * pad <= dense and dense % unit == 0]
            worst, dense = min((conflicts(axis, dense + pad), dense + pad) for pad in (0, *pads))
        strides[axis] = dense
        dense *= shape.tiles[axis]
    return Share(tuple(strides), dense, worst * WARP // lanes)
