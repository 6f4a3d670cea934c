"""The kernel that binds: it writes a problem's Nest, with its loops, its shapes of block and its tables of offsets.

Python would take milliseconds over them, for every new extent.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

from einfold.core.problem import ROLES, Role
from einfold.engines.cpu.decide.design import FACTORS
from einfold.engines.cpu.target import LINE_BYTES, Target

from .arrays import Allocator, Array
from .code import Code, Record, Value, Variable
from .records import Binding, Block, InPlace, Loop, Mode, Nest, Places, Template, Tensor, Word
from .sweeps import Geometry, selected

_BLOCK_BYTES = ctypes.sizeof(Block)


def tables(module: Any, target: Target) -> None:
    """kernel(binding)."""
    code = Code(module, "kernel", 1)
    binding = Record(Binding, code.arguments[0])
    binding.at("nest").store(_Writer(code, binding).write_nest())
    code.leave()


class _Writer:
    def __init__(self, code: Code, binding: Record) -> None:
        self._code, self._binding, self._template = code, binding, Record(Template, binding.template)
        self._modes = Array(Mode, binding.modes)
        self._kept, self._temporary = Allocator(binding.at("kept")), Allocator(binding.at("temporary"))
        self._nest = Record(Nest, self._kept.allocate(ctypes.sizeof(Nest)))

    def _geometry(self, role: Role | Value) -> Geometry:
        index = ROLES.index(role) if isinstance(role, str) else role
        return Geometry(Array(Tensor, self._template.tensors)[index], self._modes, self._kept, self._temporary)

    def write_nest(self) -> Value:
        code, nest, template, slices = self._code, self._nest, self._template, self._binding.slices
        for offset in code.range(0, ctypes.sizeof(Nest), 8):
            (nest.address + offset).store((template.nest + offset).load())
        # There is a Block for each set of ragged modes, for when a block is the last along just those.
        shapes = Variable(code.constant(1))
        for mode in self._modes:
            is_ragged = (mode.extent % mode.block).differs(0)
            mode.at("bit").store(is_ragged.select(shapes.value, 0))
            mode.at("current").store(mode.block)
            shapes.value = is_ragged.select(2 * shapes.value, shapes.value)
        tasks, steps = self._write_loops("kept", template.task_order), self._write_loops("summed", template.k)
        nest.update(tasks=tasks * slices, tasks_per_slice=tasks, slice_bytes=self._binding.slice_bytes)
        nest.update(steps=steps, steps_per_slice=(steps + slices - 1) // slices)
        nest.update(blocks=self._kept.allocate(shapes.value * _BLOCK_BYTES), touched_bytes=self._binding.touched_bytes)
        for role in FACTORS:
            self._write_cache_lines(role)
        for shape in code.range(0, shapes.value):
            self._write_block(shape)
        return nest.address

    def _write_loops(self, field: str, positions: Value) -> Value:
        """For the modes that have several blocks. Returns the turns of them all."""
        loops, turns = self._kept.array(Loop, Array(Word, positions).count), Variable(self._code.constant(1))
        for mode in selected(self._modes, positions):
            with self._code.when(mode.block < mode.extent):
                count = (mode.extent + mode.block - 1) // mode.block
                steps = (self._geometry(role).stride(mode) * mode.block for role in ROLES)
                loops.append(count, mode.bit * _BLOCK_BYTES, *steps)
                turns.value *= count
        self._nest.update(**{field: loops[0].address, f"{field}_end": loops[loops.count].address})
        return turns.value

    def _write_cache_lines(self, role: Role) -> None:
        """An offset in each cache line of a block, wherever the block starts."""
        code, geometry = self._code, self._geometry(role)
        with code.when(geometry.tensor.fetched.differs(0)), self._temporary.borrowed():
            # The first axes, as far as they leave no gap of a line, make one run of `span` bytes.
            axes = geometry.axes(geometry.tensor.fetched, 0)
            span, joined = Variable(code.constant(0)), Variable(code.constant(0))
            for index in code.range(0, axes.count):
                axis = axes[index]
                is_near = (axis.in_tensor > 0) & (axis.in_tensor < span.value + LINE_BYTES + 1)
                with code.when(joined.value.equals(index) & is_near):
                    span.value += (axis.extent - 1) * axis.in_tensor
                    joined.value += 1
                    axis.at("extent").store(1)
            runs = geometry.offsets(axes)
            lines = self._kept.array(Word, runs.count * (span.value // LINE_BYTES + 2))
            for run in runs:
                for offset in code.range(0, span.value + LINE_BYTES, LINE_BYTES):
                    lines.append(run.in_tensor + offset.at_most(span.value))
            self._nest.update(**{f"{role}_lines": lines[0].address, f"{role}_line_count": lines.count})

    def _write_block(self, shape: Value) -> None:
        code, template = self._code, self._template
        block = Record(Block, self._nest.blocks + shape * _BLOCK_BYTES)
        for mode in self._modes:
            is_last = (shape & mode.bit).differs(0)
            mode.at("current").store(is_last.select(mode.extent % mode.block, mode.block.at_most(mode.extent)))
        sides = [self._volume(template[group]) for group in "mnkl"]
        block.set(*sides, *[0] * (len(Block._fields_) - len(sides)))
        with code.when(template.has_places.differs(0)), self._temporary.borrowed():
            self._write_places(block)
        for role in code.range(0, len(ROLES)):
            geometry, sweeps = self._geometry(role), block.at(ROLES[0]) + 8 * role
            is_packed = role.differs(ROLES.index("a")) | block.is_in_place.equals(0)
            with code.when(geometry.tensor.element_bytes.differs(0) & is_packed), self._temporary.borrowed():
                # Shapes that differ only along modes that the panel lacks share their sweeps.
                bits = Variable(code.constant(0))
                for positions in (geometry.tensor.along, geometry.tensor.across, geometry.tensor.batch):
                    for mode in selected(self._modes, positions):
                        bits.value |= shape & mode.bit
                sweeps.store((sweeps - (shape - bits.value) * _BLOCK_BYTES).load())
                with code.when(shape.equals(bits.value)):
                    sweeps.store(geometry.sweeps())

    def _volume(self, positions: Value) -> Value:
        volume = Variable(self._code.constant(1))
        for mode in selected(self._modes, positions):
            volume.value *= mode.current
        return volume.value

    def _write_places(self, block: Record) -> None:
        """Where the tiles go in the accumulators' panel and in D, and where a thin product finds A."""
        code, template, a, d = self._code, self._template, self._geometry("a"), self._geometry("d")
        lanes, element_bytes, run = a.tensor.lanes, template.accumulator_bytes, self._run_in_place(block)
        is_in_place = run > 0
        # Vectors in a panel follow each other through all the rows. Those in A start afresh with each run.
        padded = (block.rows + lanes - 1) // lanes * lanes
        run = (is_in_place & template.in_place.differs(InPlace.ALONG_K)).select(run, padded)
        runs = self._temporary.line((block.rows + run - 1) // run, 0, run)
        vectors = self._temporary.product(runs, self._temporary.line(run, 0, 1, lanes))  # each one's first row
        block.update(vectors=vectors.count, is_in_place=is_in_place.select(code.constant(1), 0))

        places = partial(self._places, vectors)
        columns = d.offsets(d.axes(template.n, template.accumulator_step))
        block.update(in_panel=places(lambda row: row * element_bytes, columns, lambda column: column.in_panel))
        with code.when(template.may_be_direct.differs(0) & block.batch.equals(1)):
            rows = d.offsets(d.axes(template.m, 0))
            with code.when(_are_whole(vectors, rows, lanes, element_bytes)):
                block.update(in_d=places(lambda row: rows[row].in_tensor, columns, lambda column: column.in_tensor))
        with code.when(template.in_place.differs(InPlace.NEVER)):
            rows, across = a.offsets(a.axes(template.m, 0)), a.offsets(a.axes(a.tensor.across, a.tensor.step))
            in_a = places(
                lambda row: is_in_place.select(rows[row].in_tensor, row // lanes * a.tensor.pitch),
                across,
                lambda each: is_in_place.select(each.in_tensor, each.in_panel),
            )
            block.update(in_a=in_a)

    def _run_in_place(self, block: Record) -> Value:
        """The elements that lie side by side in A, if the mainloop can read this block where it lies, and else 0."""
        code, a, in_place = self._code, self._geometry("a"), self._template.in_place
        axes, run = a.axes(a.tensor.along, 1), Variable(code.constant(0))
        with code.when(in_place.differs(InPlace.NEVER) & block.batch.equals(1) & (axes.count > 0)):
            extent, lanes = axes[0].extent, a.tensor.lanes
            # A run's last vector overlaps the one before it, so a second step would add twice to their common lanes.
            adds_once = (extent % lanes).equals(0) | self._nest.steps_per_slice.equals(1)
            adds_once |= in_place.equals(InPlace.ALONG_M_OVERLAPPING)
            suits = in_place.equals(InPlace.ALONG_K).select(axes.count.equals(1), adds_once)
            has_vectors = axes[0].in_tensor.equals(a.tensor.element_bytes) & (extent > lanes - 1)
            run.value = (suits & has_vectors).select(extent, 0)
        return run.value

    def _places(
        self, vectors: Array, of_row: Callable[[Value], Value], columns: Array, of_column: Callable[[Record], Value]
    ) -> Value:
        """The last column is repeated, for a tile that has one to spare."""
        rows, others = self._kept.array(Word, vectors.count), self._kept.array(Word, columns.count + 1)
        adjacent = Variable(self._code.constant(0))
        vector_bytes = self._geometry("a").tensor.lanes * self._template.accumulator_bytes
        for vector in vectors:
            before, offset = rows.count, of_row(vector.in_panel)
            rows.append(offset)
            with self._code.when(adjacent.value.equals(before) & offset.equals(rows[0].value + before * vector_bytes)):
                adjacent.value += 1
        for column in self._code.range(0, columns.count + 1):
            others.append(of_column(columns[column.at_most(columns.count - 1)]))
        return self._kept.record(Places, rows[0].address, others[0].address, adjacent.value).address


def _are_whole(vectors: Array, rows: Array, lanes: Value, element_bytes: Value) -> Value:
    """Whether each vector's rows all exist, and lie side by side in the tensor."""
    are_whole = Variable(vectors[vectors.count - 1].in_panel + lanes < rows.count + 1)
    for vector in vectors:
        first = vector.in_panel
        for row in lanes.code.range(first + 1, (first + lanes).at_most(rows.count)):
            are_whole.value &= (rows[row].in_tensor - rows[row - 1].in_tensor).equals(element_bytes)
    return are_whole.value
