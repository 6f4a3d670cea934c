"""The loops over a block-sparse problem's tasks and their chunks. The mainloops and the epilogue are the dense ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import sizeof
from typing import Any

from einfold.engines.cpu.decide.design import STEPS_PER_COMPENSATION
from einfold.engines.cpu.target import Target

from .code import Code, Record, Value, Variable
from .mainloops import Arguments, fetches_of_a
from .records import Job
from .scheduler import claimed_from, claimed_pages, touch
from .sparse_records import GROUPS, Contraction, Frame, Group, Scratch, Span, Task
from .sparse_walk import Action, walk

# Work is counted in bytes of terms. Ctrl-C is let through after some tens of milliseconds of it.
_WORK_PER_POLL, _WORK_PER_PAGE, _WORK_PER_CHUNK, _TERMS_PER_MOVE = 4 << 30, 32 << 20, 1 << 17, 16


def loops(module: Any, target: Target) -> None:
    """kernel(job, thread, scratch): do tasks until none is left or the job is cancelled.

    A job's `scale_a` is the workspace.
    """
    walk(module)
    _Worker(Code(module, "kernel", 3), target).work()


class _Worker:
    """The Nest that it hands to the dense kernels has the panels' addresses, so their `scratch` is 0."""

    def __init__(self, code: Code, target: Target) -> None:
        job, self._thread, scratch = code.arguments
        self._code, self._target, self._zero = code, target, code.constant(0)
        self._job, self._frame, self._scratch = Record(Job, job), Record(Frame, scratch), Record(Scratch, scratch)
        self._contraction = Record(Contraction, self._job.nest)
        self._task, self._nest, self._block = map(self._frame.part, ("task", "nest", "block"))
        self._spans = {
            group: Record(Span, self._frame.at("spans") + i * sizeof(Span)) for i, group in enumerate(GROUPS)
        }
        self._kernels, self._has_tiles = self._contraction.part("nest"), self._contraction.has_tiles.differs(0)
        self._work_to_poll = Variable(code.constant(_WORK_PER_POLL))
        self._is_direct = Variable(self._zero.differs(0))  # whether this chunk's tiles go straight to D

    def work(self) -> None:
        code, job, contraction, zero = self._code, self._job, self._contraction, self._zero
        for page in claimed_pages(job, job.d + contraction.touched_from, contraction.touched_bytes):
            touch(page)
            self._poll_if_due(_WORK_PER_PAGE)
        for name in "in_panel", "in_d":
            self._frame.part(name).set(self._scratch.at(f"rows_{name}"), self._scratch.at(f"columns_{name}"))
        for claim in claimed_from(job.claims, zero, contraction.claim_count, zero.like(1)):
            entry = contraction.claims + 8 * claim
            for index in code.range(entry.load(), (entry + 8).load()):
                self._start(index)
                self._sum()
                with code.when(self._task.slices > 1):
                    self._arrive()
        code.leave()

    def _start(self, index: Value) -> None:
        code, contraction, task, places = self._code, self._contraction, self._task, self._frame.part("in_panel")
        for field in code.range(0, sizeof(Task) // 8):
            (task.address + 8 * field).store((contraction.tasks + 8 * (field * contraction.task_count + index)).load())
        self._nest.update(a_pitch=task.pitch, b_pitch=task.b_n, a_layer=task.a_l, b_layer=task.b_l)
        self._nest.update(accumulator_layer=task.d_l, cached_vectors=task.m_chunk)
        with code.when(self._has_tiles):
            for vector in code.range(0, _ceil_div(task.m_chunk, contraction.lanes)):
                (places.vectors + 8 * vector).store(vector * task.d_m)
            for column in code.range(0, task.n_chunk):
                (places.columns + 8 * column).store(column * task.d_n)

    def _sum(self) -> None:
        """A chunk of A meets all of the task's columns. A sum of one step needs only one chunk of accumulators."""
        code, contraction, task, scratch = self._code, self._contraction, self._task, self._scratch
        steps, step = _ceil_div(task.k_end - task.k_start, task.k_chunk).at_least(1), Variable(self._zero)
        is_whole, own = task.slices.equals(1), scratch.at("accumulators")
        first = is_whole.select(own, self._job.scale_a + task.partials + task.slice * task.slice_bytes)
        advance = (is_whole & steps.equals(1)).select(self._zero, task.chunk_bytes)
        for depth in self._chunks("k"):
            offset, is_last = Variable(self._zero), (step.value + 1).equals(steps)
            is_copy = contraction.may_copy.differs(0) & advance.equals(0) & depth.equals(1)
            for batch in self._chunks("l"):
                with code.when(self._has_tiles):
                    self._spans["n"].set(task.n_start, task.n_end, task.n_piece)
                    self._walk("b", Action.MOVE, scratch.at("b"))
                for rows in self._chunks("m", self._rows_from):
                    self._pack_rows(rows, is_copy.select(own, scratch.at("a")))
                    for columns in self._chunks("n"):
                        terms = batch * rows * (columns + _TERMS_PER_MOVE) * (depth + _TERMS_PER_MOVE)
                        self._poll_if_due(terms * contraction.element_bytes + _WORK_PER_CHUNK)
                        accumulators = first + offset.value
                        unpacks = is_whole & is_last & self._is_direct.value.equals(0)
                        with code.when(self._has_tiles):
                            self._fetch_ahead(unpacks)
                        with code.when(is_copy.equals(0)):
                            self._compute(accumulators, step.value, batch, rows, columns, depth)
                        self._compensate(accumulators, scratch.at("totals") + offset.value, step.value + 1, steps)
                        with code.when(unpacks):
                            self._finish(accumulators)
                        offset.value += advance
            step.value += 1

    def _rows_from(self, start: Value) -> Value:
        """The length of the next chunk. What is left of a long run of D is cut evenly, and written directly."""
        task, contraction, group, piece = self._task, self._contraction, self._group("m"), self._spans["m"].piece
        length = Variable(task.m_chunk)
        self._is_direct.value = 0
        with self._code.when(self._job.scalars.equals(0) & (task.direct_rows - 1 < task.m_end - task.m_start)):
            run = (group.extents + 8 * group.modes * piece).load()
            left = (run - (start - (group.starts + 8 * piece).load()) % run).at_most(task.m_end - start)
            with self._code.when((run > task.direct_rows - 1) & (left > contraction.lanes - 1)):
                even = _ceil_div(left, _ceil_div(left, task.m_chunk))
                length.value = (_ceil_div(even, contraction.tile_rows) * contraction.tile_rows).at_most(left)
                self._is_direct.value = 1
        return length.value

    def _pack_rows(self, rows: Value, panel: Value) -> None:
        """For D to take whole vectors, the last one overlaps the one before it."""
        code, contraction, span, lanes = self._code, self._contraction, self._spans["m"], self._contraction.lanes
        with self._borrowed(span):
            end = span.end
            with code.when(self._is_direct.value):
                span.update(end=end - rows % lanes)
                for vector in code.range(0, _ceil_div(rows, lanes)):
                    offset = (vector * lanes).at_most(rows - lanes) * contraction.element_bytes
                    (self._scratch.at("rows_in_d") + 8 * vector).store(offset)
            self._walk("a", Action.MOVE, panel)
            with code.when(span.end < end):
                span.update(start=end - lanes, end=end)
                self._walk("a", Action.MOVE, panel + rows // lanes * self._task.a_m)
        with code.when(self._has_tiles.equals(0) & contraction.part("b").move.differs(0)):
            self._walk("b", Action.MOVE, self._scratch.at("b"))

    def _fetch_ahead(self, unpacks: Value) -> None:
        """Has the micro-kernel fetch what will be moved next.

        That is this chunk of D, with the last rows the next step of B, and with the last columns the next chunk of A.
        """
        code, contraction, task, lines = self._code, self._contraction, self._task, self._scratch.at("lines")
        m, n, k = (self._spans[group] for group in "mnk")

        def list_lines(role: str, is_due: Value) -> None:
            with code.when(is_due & contraction.part(role).is_fetched.differs(0)):
                self._walk(role, Action.LIST_LINES, lines)

        self._frame.update(lines_end=lines)
        list_lines("d", unpacks)
        with self._borrowed(m), self._borrowed(k):
            m.update(start=m.end, end=(2 * m.end - m.start).at_most(task.m_end))
            with code.when(m.start.equals(task.m_end)):
                m.set(task.m_start, (task.m_start + task.m_chunk).at_most(task.m_end), task.m_piece)
                k.update(start=k.end, end=(k.end + task.k_chunk).at_most(task.k_end))
                list_lines("b", k.start < k.end)
            list_lines("a", n.end.equals(task.n_end) & (k.start < k.end))
        count = (self._frame.lines_end - lines) // 8
        of_b = count // (fetches_of_a(self._target) + 1)
        self._nest.update(b_lines=lines, b_line_count=of_b, a_lines=lines + 8 * of_b, a_line_count=count - of_b)

    def _compute(
        self, accumulators: Value, step: Value, batch: Value, rows: Value, columns: Value, depth: Value
    ) -> None:
        """A loop nest takes all of the batch as one long row."""
        contraction, task, block, zero = self._contraction, self._task, self._block, self._zero
        block.update(rows=(batch - 1) * task.d_l // contraction.element_bytes + rows, columns=columns, depth=depth)
        block.update(batch=batch, vectors=_ceil_div(rows, contraction.lanes))
        is_direct, table = self._is_direct.value, self._scratch.at("columns_in_d")
        with self._code.when(is_direct):
            self._walk("d", Action.LIST_COLUMNS, table)
            (table + 8 * columns).store((table + 8 * columns - 8).load())  # for a column that pads a tile
        places = is_direct.select(self._frame.at("in_d"), self._frame.at("in_panel"))
        b = self._scratch.at("b") + (self._spans["n"].start - task.n_start) // contraction.width * task.b_n
        panels = self._scratch.at("a"), b, is_direct.select(0, accumulators)
        Arguments(self._nest, block, *panels, places, step, zero, zero).call(self._kernels.compute)

    def _compensate(self, accumulators: Value, totals: Value, done: Value, steps: Value) -> None:
        is_due = (done % STEPS_PER_COMPENSATION).equals(0) | done.equals(steps)
        with self._code.when((steps > STEPS_PER_COMPENSATION) & is_due):
            self._on_panels(self._kernels.compensate, self._task.chunk_bytes, accumulators, totals, done, steps)

    def _arrive(self) -> None:
        """The slices are added in their own order, whichever arrives last."""
        code, contraction, task, workspace = self._code, self._contraction, self._task, self._job.scale_a
        with code.when(((workspace + task.counter).update_atomic("add", 1) + 1).equals(task.slices)):
            total = Variable(workspace + task.partials)
            for index in code.range(1, task.slices):
                self._nest.update(panel_c=total.value + index * task.slice_bytes)
                self._on_panels(contraction.add, task.slice_bytes, total.value, total.value, contraction.ones)
            for _ in self._chunks("l"):
                for _ in self._chunks("m"):
                    for _ in self._chunks("n"):
                        self._finish(total.value)
                        total.value += task.chunk_bytes

    def _finish(self, accumulators: Value) -> None:
        code, scalars, c = self._code, self._job.scalars, self._scratch.at("c")
        with code.when(self._contraction.part("c").move.differs(0)):
            self._walk("c", Action.MOVE, c)
            self._nest.update(panel_c=c)
        with code.when(scalars.differs(0)):
            self._on_panels(self._kernels.epilogue, self._task.chunk_bytes, accumulators, accumulators, scalars)
        self._walk("d", Action.MOVE, accumulators)

    def _on_panels(self, kernel: Value, nbytes: Value, accumulators: Value, d: Value, *arguments: Value) -> None:
        count = nbytes // self._contraction.element_bytes
        self._nest.update(accumulator_count=count, panel_accumulators=accumulators, panel_d=d)
        self._code.call(kernel, self._nest.address, self._zero, *arguments)

    def _chunks(self, group: str, length_from: Callable[[Value], Value] | None = None) -> Iterator[Value]:
        """Moves the group's span through the task, and gives its length. A sum of no terms has one empty chunk."""
        code, span, starts = self._code, self._spans[group], self._group(group).starts
        first, end, piece, chunk = (self._task[f"{group}_{field}"] for field in ("start", "end", "piece", "chunk"))
        position = Variable(first)
        span.update(piece=piece)
        with code.repeat_while(lambda: position.value < end.at_least(first + 1)):
            start = position.value
            with code.when(start > first), code.repeat_while(lambda: (starts + 8 * span.piece + 8).load() < start + 1):
                span.update(piece=span.piece + 1)
            position.value += length_from(start) if length_from else chunk
            span.update(start=start, end=position.value.at_most(end))
            yield span.end - start

    @contextmanager
    def _borrowed(self, span: Record) -> Iterator[None]:
        fields = span.start, span.end, span.piece
        yield
        span.set(*fields)

    def _group(self, group: str) -> Record:
        return Record(Group, self._contraction.groups + GROUPS.index(group) * sizeof(Group))

    def _walk(self, role: str, action: Action, panel: Value) -> None:
        records = self._job.address, self._contraction.address, self._frame.address, self._contraction.at(role)
        self._code.call("walk", *records, panel.like(int(action)), panel)

    def _poll_if_due(self, work: Value | int) -> None:
        code, job = self._code, self._job
        self._work_to_poll.value -= work
        with code.when(self._thread.equals(0) & (self._work_to_poll.value < 0)):
            self._work_to_poll.value = _WORK_PER_POLL
            code.call(self._contraction.recruit, job.address)
            code.call(self._contraction.poll, job.address)
        with code.when(job.at("cancelled").load_atomic().differs(0)):
            code.leave()


def _ceil_div(count: Value, size: Value) -> Value:
    return (count + size - 1) // size
