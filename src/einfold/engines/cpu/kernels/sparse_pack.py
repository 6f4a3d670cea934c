"""Moves a matrix between one block and a panel. Blocks meet anywhere in a panel, even inside a vector."""

from collections.abc import Callable, Iterator
from ctypes import sizeof
from typing import Any

from einfold.core.dtypes import DType
from einfold.engines.cpu.target import Target, piece_lanes

from .code import Code, Record, Value, Variable, concatenate
from .numbers import broadcast, conjugated, elements, scaled, vector_type
from .pack import transposed
from .reductions import first_lanes
from .sparse_records import Move, Run


class _Mover:
    """kernel(move, block, panel)"""

    def __init__(self, module: Any, dtype: DType, lanes: int) -> None:
        self.code, self.dtype, self.lanes = Code(module, "kernel", 3), dtype, lanes
        address, self.block, self.panel = self.code.arguments
        self.move, self.vector = Record(Move, address), vector_type(dtype, lanes)
        self.along, self.across = self.move.part("along"), self.move.part("across")
        self.pitch, self.step, self.stride = self.move.pitch, self.move.step, self.across.stride

    def first_lanes(self, count: Value) -> Value:
        return first_lanes(count.at_most(self.lanes), self.dtype, self.lanes)

    def lines(self, block: Value, panel: Value) -> Iterator[tuple[Value, Value]]:
        """These addresses, moved on to each index across."""
        for run in runs_of(self.across):
            start, place = block + run.offset, panel + run.index * self.step
            for index in self.code.range(0, run.count):
                yield start + index * self.stride, place + index * self.step

    def by_lanes(self, first: Value, place: Value, move: Callable[[list[Value], list[Value]], None]) -> None:
        """Call `move` with each lane's address and some vectors' places: several if they can be transposed.

        A lane outside the block has the address of the nearest one inside it.
        """
        code, piece, table = self.code, piece_lanes(self.dtype.size), self.move.offsets
        start, last = self.along.start, self.along.end - 1
        padded = (min(lane, self.lanes - 1) for lane in range(1 << (self.lanes - 1).bit_length()))  # for the shuffles
        offsets = [(table + 8 * (first + lane).at_least(start).at_most(last)).load() for lane in padded]
        for run in runs_of(self.across):
            origin, places, count = self.block + run.offset, place + run.index * self.step, run.count
            whole = self.stride.equals(self.dtype.size).select(count - count % piece, 0)
            zero = count.like(0)
            loops = [(zero, whole, piece), (whole, count, 1)] if piece > 1 else [(zero, count, 1)]
            for begin, end, vectors in loops:
                for index in code.range(begin, end, vectors):
                    at = origin + index * (self.stride if vectors == 1 else self.dtype.size)
                    move([at + each for each in offsets], [places + (index + i) * self.step for i in range(vectors)])


def runs_of(runs: Record) -> Iterator[Record]:
    return (Record(Run, address) for address in runs.address.code.range(runs.first, runs.last, sizeof(Run)))


def pack(module: Any, target: Target, dtype: DType, lanes: int) -> None:
    """It conjugates, and applies the factor.

    It keeps the lanes before a block's first but not those after its last, so blocks must be packed in order.
    """
    mover = _Mover(module, dtype, lanes)
    code, vector, pitch = mover.code, mover.vector, mover.pitch
    factor = broadcast(mover.move.factor, dtype, lanes)
    signs = mover.move.conjugates.differs(0).select(conjugated(factor.like(1)), 1) if dtype.parts == 2 else None

    def put(x: Value, place: Value, kept: Value | None = None) -> None:
        x = scaled(x if signs is None else x * signs, factor, dtype)
        place.store(x if kept is None else kept.select(place.load(vector), x))

    def by_runs(stride: int, load: Callable[[Value, Value | None], Value]) -> None:
        for run in runs_of(mover.along):
            skipped = run.index % lanes
            end = skipped + run.count
            head, tail = skipped.differs(0).select(end.like(lanes), 0), end - end % lanes
            kept = mover.first_lanes(skipped)
            in_head, in_tail = mover.first_lanes(end) ^ kept, mover.first_lanes(end - tail)
            start = mover.block + run.offset - skipped * stride
            for address, line in mover.lines(start, mover.panel + run.index // lanes * pitch):
                place = Variable(line)
                with code.when(head.differs(0)):
                    put(load(address, in_head), line, kept)
                    place.value += pitch
                for index in code.range(head, tail, lanes):
                    put(load(address + index * stride, None), place.value)
                    place.value += pitch
                with code.when(end > tail.at_least(head)):
                    put(load(address + tail * stride, in_tail), place.value)

    def gather(first: Value, kept: Value | None = None) -> None:
        def move(addresses: list[Value], places: list[Value]) -> None:
            side = len(places)
            rows = [concatenate([at.load(vector_type(dtype, side)) for at in addresses[i::side]]) for i in range(side)]
            for x, place in zip(transposed(rows, dtype), places, strict=True):
                put(elements(x, dtype, range(lanes)), place, kept)

        mover.by_lanes(first, mover.panel + first // lanes * pitch, move)

    with code.when(mover.along.stride.equals(dtype.size)):
        by_runs(dtype.size, lambda at, mask: at.load(vector) if mask is None else at.load_lanes(vector, mask))
        code.leave()
    with code.when(mover.along.stride.equals(0)):
        by_runs(0, lambda at, _: broadcast(at, dtype, lanes))
        code.leave()
    start, skipped = mover.along.start, mover.along.start % lanes
    with code.when(skipped.differs(0)):
        gather(start - skipped, mover.first_lanes(skipped))
    for first in code.range(start + (lanes - skipped) % lanes, mover.along.end, lanes):
        gather(first)
    code.leave()


def unpack(module: Any, target: Target, dtype: DType) -> None:
    """From a dense panel. Lanes are written last to first, so one that pads a vector loses to a real one."""
    lanes, size = target.lanes(dtype), dtype.size
    mover = _Mover(module, dtype, lanes)
    code, vector = mover.code, mover.vector

    def scatter(addresses: list[Value], places: list[Value]) -> None:
        side, vectors = len(places), transposed([place.load(vector) for place in places], dtype)
        for lane in reversed(range(lanes)):
            first = lane - lane % side
            addresses[lane].store(elements(vectors[lane % side], dtype, range(first, first + side)))

    with code.when(mover.along.stride.equals(size)):
        for run in runs_of(mover.along):
            starts, last = (mover.block + run.offset, mover.panel + run.index * size), (run.count - lanes) * size
            with code.when(last < 0):
                mask = mover.first_lanes(run.count)
                for address, place in mover.lines(*starts):
                    address.store_lanes(place.load(vector), mask)
            with code.when(last > -1):
                for address, place in mover.lines(*starts):
                    for offset in code.range(0, last, lanes * size):
                        (address + offset).store((place + offset).load(vector))
                    (address + last).store((place + last).load(vector))  # it may overlap the one before it
        code.leave()
    for first in code.range(mover.along.start, mover.along.end, lanes):
        mover.by_lanes(first, mover.panel + first * size, scatter)
    code.leave()
