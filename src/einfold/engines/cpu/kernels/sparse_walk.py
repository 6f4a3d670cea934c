"""Finds the blocks that a chunk overlaps, and has each one's part moved to or from a panel. It knows no types."""

from collections.abc import Iterator
from ctypes import sizeof
from enum import IntEnum
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from einfold.engines.cpu.target import LINE_BYTES

from .code import Code, Record, Value, Variable
from .sparse_pack import runs_of
from .sparse_records import MOST_LINES, Axis, Contraction, Frame, Group, Run, Runs, Scratch, Span, Tensor


class Action(IntEnum):
    MOVE = 0
    LIST_LINES = 1  # add the cache lines to the frame's list
    LIST_COLUMNS = 2  # of a chunk whose rows are one run: write each column's address to a table, in place of a panel


class _Overlap(NamedTuple):
    """The part of a piece that is in a span, counted from the piece's start. Then its first index in the panel."""

    piece: Value
    start: Value
    end: Value
    in_panel: Value


class _Axis:
    def __init__(self, contraction: Record, frame: Record, address: Value) -> None:
        axis = Record(Axis, address)
        self._group = Record(Group, contraction.groups + axis.group * sizeof(Group))
        self._span = Record(Span, frame.at("spans") + axis.group * sizeof(Span))
        self._axis, self.step = axis, (frame.at("task") + axis.in_panel).load()

    def overlaps(self) -> Iterator[_Overlap]:
        code, first, last, starts = self.step.code, self._span.start, self._span.end, self._group.starts
        piece, position = Variable(self._span.piece), Variable(first)
        with code.repeat_while(lambda: position.value < last):
            origin, end = (starts + 8 * piece.value).load(), (starts + 8 * piece.value + 8).load().at_most(last)
            with code.when(position.value < end):
                yield _Overlap(piece.value, position.value - origin, end - origin, position.value - first)
                position.value = end
            piece.value += 1

    def share(self, overlap: _Overlap) -> Value:
        return (self._axis.shares + 8 * overlap.piece).load()

    def list_runs(self, runs: Record, overlap: _Overlap, block: Value, unit: Value) -> None:
        modes = self._group.modes
        extents, strides = self._group.extents + 8 * modes * overlap.piece, self._axis.strides + 8 * modes * block
        self.step.code.call("list_runs", runs.address, extents, strides, modes, *overlap[1:], unit)


def walk(module: Any) -> None:
    """walk(job, contraction, frame, tensor, action, panel), over the frame's spans."""
    _list_runs(module)
    code = Code(module, "walk", 6)
    job, *addresses, action, panel = code.arguments
    contraction, frame, tensor = map(Record, (Contraction, Frame, Tensor), addresses)
    move, size, scratch = frame.part("move"), contraction.element_bytes, Record(Scratch, frame.address)
    axes = [_Axis(contraction, frame, tensor.axes + index * sizeof(Axis)) for index in range(3)]
    along, across, outer = runs = move.part("along"), move.part("across"), frame.part("outer")
    for name, each in zip(("along", "across", "outer"), runs, strict=True):
        each.update(first=scratch.at(f"{name}_runs"))
    move.update(offsets=scratch.at("offsets"), pitch=axes[0].step, step=axes[1].step, conjugates=tensor.conjugates)
    origin, is_read = (job + tensor.in_job).load(), tensor.address.differs(contraction.at("d"))

    for overlaps in ((x, y, z) for z in axes[2].overlaps() for y in axes[1].overlaps() for x in axes[0].overlaps()):
        block = reduce(add, map(_Axis.share, axes, overlaps))
        for axis, each, overlap in zip(axes, runs, overlaps, strict=True):
            axis.list_runs(each, overlap, block, size)
        is_in_vectors = along.stride.equals(size) | along.stride.equals(0) & is_read
        with code.when(action.equals(int(Action.MOVE)) & is_in_vectors.equals(0)):
            _list_addresses(along, size.like(0), move.offsets)
        placed, address = (tensor.blocks + 8 * block).load(), Variable(contraction.zero)
        move.update(factor=contraction.ones)
        with code.when(placed > -1):
            address.value = origin + (tensor.offsets + 8 * placed).load()
            with code.when(tensor.factors.differs(0)):
                move.update(factor=tensor.factors + placed * size)
        for layer, index in _elements(outer, address.value):
            for case in code.switch(action, list(Action)):
                if case == Action.MOVE:
                    code.call(tensor.move, move.address, layer, panel + index * axes[2].step)
                elif case == Action.LIST_LINES:
                    _list_lines(frame, along, across, layer, size)
                else:
                    _list_addresses(across, layer + Record(Run, along.first).offset, panel)
    code.leave()


def _elements(runs: Record, origin: Value) -> Iterator[tuple[Value, Value]]:
    """Each one's address, and its index in the panel."""
    stride = runs.stride
    for run in runs_of(runs):
        start, first = origin + run.offset, run.index
        for index in origin.code.range(0, run.count):
            yield start + index * stride, first + index


def _list_addresses(runs: Record, origin: Value, table: Value) -> None:
    for address, index in _elements(runs, origin):
        (table + 8 * index).store(address)


def _list_lines(frame: Record, along: Record, across: Record, origin: Value, size: Value) -> None:
    """Those of a matrix that is contiguous along either axis, in the order in which it will be moved."""
    code, is_along = origin.code, along.stride.equals(size)
    inner, outer = (Record(Runs, is_along.select(x.address, y.address)) for x, y in ((along, across), (across, along)))
    entry, limit = Variable(frame.lines_end), Record(Scratch, frame.address).at("lines") + 8 * MOST_LINES
    with code.when(inner.stride.equals(size)):
        for run in runs_of(inner):
            nbytes = run.count * size
            for start, _ in _elements(outer, origin + run.offset):
                with code.when(entry.value > limit):
                    frame.update(lines_end=entry.value)
                    code.leave()
                for line in code.range(start & -LINE_BYTES, start + nbytes, LINE_BYTES):
                    entry.value.store(line)
                    entry.value += 8
    frame.update(lines_end=entry.value)


def _list_runs(module: Any) -> None:
    """list_runs(runs, extents, strides, modes, start, end, index, unit), along the first mode that is longer than 1.

    A lone element is given a stride of `unit`.
    """
    code = Code(module, "list_runs", 8)
    address, extents, strides, modes, start, end, index, unit = code.arguments
    runs, inner = Record(Runs, address), Variable(code.constant(0))

    def extent(mode: Value) -> Value:
        return (extents + 8 * mode).load()

    def stride(mode: Value) -> Value:
        return (strides + 8 * mode).load()

    with code.repeat_while(lambda: (inner.value + 1 < modes) & extent(inner.value).equals(1)):
        inner.value += 1
    length, step, entry = extent(inner.value), stride(inner.value), Variable(runs.first)
    runs.update(stride=length.equals(1).select(unit, step), start=index, end=index + end - start)
    with code.when(end < length + 1):
        Record(Run, entry.value).set(start * step, index, end - start)
        runs.update(last=entry.value + sizeof(Run))
        code.leave()

    # Dividing is slow, so it is done only when the second mode wraps around.
    second, position = inner.value + 1, Variable(start)
    with code.repeat_while(lambda: position.value < end):
        rest, skipped, offset = (
            Variable(position.value // length),
            Variable(position.value % length),
            Variable(start.like(0)),
        )
        stop = ((rest.value // extent(second) + 1) * extent(second) * length).at_most(end)
        for mode in code.range(second, modes):
            offset.value += rest.value % extent(mode) * stride(mode)
            rest.value //= extent(mode)
        with code.repeat_while(lambda: position.value < stop):
            count = (length - skipped.value).at_most(stop - position.value)
            Record(Run, entry.value).set(offset.value + skipped.value * step, index + position.value - start, count)
            entry.value += sizeof(Run)
            position.value += count
            offset.value += stride(second)
            skipped.value = 0
    runs.update(last=entry.value)
    code.leave()
