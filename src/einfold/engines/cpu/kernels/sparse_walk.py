"""Finds the blocks that a chunk overlaps, and has each one's part moved to or from a panel. It knows no types."""

from collections.abc import Iterator
from ctypes import sizeof
from typing import Any, NamedTuple

from .code import Code, Record, Value, Variable
from .sparse_pack import runs_of
from .sparse_records import LONGEST_SPAN, Axis, Contraction, Frame, Group, Run, Runs, Span, Tensor

# In a thread's tables: the runs of three axes, and a Move's offsets. The extra lines put them in different cache sets.
_TABLE_BYTES = LONGEST_SPAN * sizeof(Run) + 640
WALK_BYTES = 4 * _TABLE_BYTES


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

    def block(self, overlap: _Overlap) -> Value:
        return (self._axis.blocks + 8 * overlap.piece).load()

    def list_runs(self, runs: Record, overlap: _Overlap, block: Value, unit: Value) -> None:
        modes = self._group.modes
        extents, strides = self._group.extents + 8 * modes * overlap.piece, self._axis.strides + 8 * modes * block
        self.step.code.call("list_runs", runs.address, extents, strides, modes, *overlap[1:], unit)


def walk(module: Any) -> None:
    """walk(job, contraction, frame, tensor, panel)"""
    _list_runs(module)
    code = Code(module, "walk", 5)
    job, *addresses, panel = code.arguments
    contraction, frame, tensor = map(Record, (Contraction, Frame, Tensor), addresses)
    move, size, origin = frame.part("move"), contraction.element_bytes, (job + tensor.in_job).load()
    axes = [_Axis(contraction, frame, tensor.axes + index * sizeof(Axis)) for index in range(3)]
    runs, tables = (
        [move.part("along"), move.part("across"), frame.part("outer")],
        frame.address + contraction.panel_tables,
    )
    for index, each in enumerate(runs):
        each.update(first=tables + index * _TABLE_BYTES)
    move.update(offsets=tables + 3 * _TABLE_BYTES, pitch=axes[0].step, step=axes[1].step, conjugates=tensor.conjugates)

    for outer in axes[2].overlaps():
        for across in axes[1].overlaps():
            for along in axes[0].overlaps():
                block = axes[0].block(along) + axes[1].block(across) + axes[2].block(outer)
                for axis, each, overlap in zip(axes, runs, (along, across, outer), strict=True):
                    axis.list_runs(each, overlap, block, size)
                is_broadcast = runs[0].stride.equals(0) & tensor.move.differs(contraction.part("d").move)
                with code.when(runs[0].stride.differs(size) & is_broadcast.equals(0)):
                    _list_offsets(runs[0], move.offsets)
                placed, address = (tensor.blocks + 8 * block).load(), Variable(contraction.zero)
                move.update(factor=contraction.ones)
                with code.when(placed > -1):
                    address.value = origin + (tensor.offsets + 8 * placed).load()
                    with code.when(tensor.factors.differs(0)):
                        move.update(factor=tensor.factors + placed * size)
                for run in runs_of(runs[2]):
                    for index in code.range(0, run.count):
                        layer = address.value + run.offset + index * runs[2].stride
                        code.call(tensor.move, move.address, layer, panel + (run.index + index) * axes[2].step)
    code.leave()


def _list_offsets(runs: Record, table: Value) -> None:
    stride = runs.stride
    for run in runs_of(runs):
        entries, offset = table + 8 * run.index, run.offset
        for index in table.code.range(0, run.count):
            (entries + 8 * index).store(offset + index * stride)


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
