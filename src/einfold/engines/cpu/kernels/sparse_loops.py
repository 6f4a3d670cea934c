"""The loops over a block-sparse problem's tasks and their chunks. The mainloops and the epilogue are the dense ones."""

from collections.abc import Iterator
from ctypes import sizeof
from typing import Any

from einfold.engines.cpu.decide.design import STEPS_PER_COMPENSATION
from einfold.engines.cpu.target import Target

from .code import Code, Record, Value, Variable
from .mainloops import Arguments
from .records import Job
from .scheduler import claimed_from, claimed_pages, touch
from .sparse_records import GROUPS, LONGEST_SPAN, Contraction, Frame, Group, Span, Task
from .sparse_walk import WALK_BYTES, walk

# Work is counted in bytes of terms. Ctrl-C is let through about every 30 ms.
_WORK_PER_POLL, _WORK_PER_PAGE, _WORK_PER_CHUNK, _TERMS_PER_MOVE = 4 << 30, 32 << 20, 1 << 17, 16


def loops(module: Any, target: Target) -> None:
    """kernel(job, thread, scratch): do tasks until none is left or the job is cancelled.

    A job's `scale_a` is the workspace.
    """
    walk(module)
    _Worker(Code(module, "kernel", 3)).work()


class _Worker:
    """The Nest that it hands to the dense kernels has the panels' addresses, so their `scratch` is 0."""

    def __init__(self, code: Code) -> None:
        job, self._thread, scratch = code.arguments
        self._code, self._job, self._frame = code, Record(Job, job), Record(Frame, scratch)
        self._contraction, self._zero = Record(Contraction, self._job.nest), code.constant(0)
        self._task, self._nest, self._block = map(self._frame.part, ("task", "nest", "block"))
        self._kernels, self._has_tiles = self._contraction.part("nest"), self._contraction.has_tiles.differs(0)
        self._work_to_poll = Variable(code.constant(_WORK_PER_POLL))

    def work(self) -> None:
        code, job, contraction, zero = self._code, self._job, self._contraction, self._zero
        for page in claimed_pages(job, job.d + contraction.touched_from, contraction.touched_bytes):
            touch(page)
            self._poll_if_due(_WORK_PER_PAGE)
        self._nest.update(a_lines=contraction.zero, b_lines=contraction.zero, a_line_count=0, b_line_count=0)
        for claim in claimed_from(job.claims, zero, contraction.claim_count, zero.like(1)):
            entry = contraction.claims + 8 * claim
            for index in code.range(entry.load(), (entry + 8).load()):
                self._start(index)
                self._sum()
                with code.when(self._task.slices > 1):
                    self._arrive()
        code.leave()

    def _start(self, index: Value) -> None:
        code, contraction, task = self._code, self._contraction, self._task
        for field in code.range(0, sizeof(Task) // 8):
            (task.address + 8 * field).store((contraction.tasks + 8 * (field * contraction.task_count + index)).load())
        self._nest.update(a_pitch=task.pitch, b_pitch=task.b_n, a_layer=task.a_l, b_layer=task.b_l)
        self._nest.update(accumulator_layer=task.d_l, cached_vectors=task.m_chunk)
        with code.when(self._has_tiles):
            places, vectors = self._frame.part("places"), self._panel("tables") + WALK_BYTES
            places.update(vectors=vectors, columns=vectors + 8 * LONGEST_SPAN)
            for vector in code.range(0, _ceil_div(task.m_chunk, contraction.lanes)):
                (vectors + 8 * vector).store(vector * task.d_m)
            for column in code.range(0, task.n_chunk + contraction.width):
                (places.columns + 8 * column).store(column * task.d_n)

    def _sum(self) -> None:
        """A chunk of A is multiplied by all of the task's columns. A sum of one step needs one chunk of accumulators."""
        code, contraction, task = self._code, self._contraction, self._task
        steps, step = _ceil_div(task.k_end - task.k_start, task.k_chunk).at_least(1), Variable(self._zero)
        is_whole, own = task.slices.equals(1), self._panel("accumulators")
        first = is_whole.select(own, self._job.scale_a + task.partials + task.slice * task.slice_bytes)
        advance = (is_whole & steps.equals(1)).select(self._zero, task.chunk_bytes)
        for depth in self._chunks("k"):
            offset, is_last = Variable(self._zero), (step.value + 1).equals(steps)
            is_copy = contraction.may_copy.differs(0) & is_whole & steps.equals(1) & depth.equals(1)
            for batch in self._chunks("l"):
                with code.when(self._has_tiles):
                    self._span("n").set(task.n_start, task.n_end, task.n_piece)
                    self._move("b", self._panel("b"))
                for rows in self._chunks("m"):
                    self._move("a", is_copy.select(own, self._panel("a")))
                    with code.when(self._has_tiles.equals(0) & contraction.part("b").move.differs(0)):
                        self._move("b", self._panel("b"))
                    for columns in self._chunks("n"):
                        terms = batch * rows * (columns + _TERMS_PER_MOVE) * (depth + _TERMS_PER_MOVE)
                        self._poll_if_due(terms * contraction.element_bytes + _WORK_PER_CHUNK)
                        accumulators = first + offset.value
                        with code.when(is_copy.equals(0)):
                            self._compute(accumulators, step.value, batch, rows, columns, depth)
                        self._compensate(accumulators, self._panel("totals") + offset.value, step.value + 1, steps)
                        with code.when(is_whole & is_last):
                            self._finish(accumulators)
                        offset.value += advance
            step.value += 1

    def _compute(
        self, accumulators: Value, step: Value, batch: Value, rows: Value, columns: Value, depth: Value
    ) -> None:
        """A loop nest takes all of the batch as one long row."""
        contraction, task, block, zero = self._contraction, self._task, self._block, self._zero
        block.update(rows=(batch - 1) * task.d_l // contraction.element_bytes + rows, columns=columns, depth=depth)
        block.update(batch=batch, vectors=_ceil_div(rows, contraction.lanes))
        b = self._panel("b") + (self._span("n").start - task.n_start) // contraction.width * task.b_n
        a, places = self._panel("a"), self._frame.at("places")
        Arguments(self._nest, block, a, b, accumulators, places, step, a, b).call(self._kernels.compute)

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
        code, scalars = self._code, self._job.scalars
        with code.when(self._contraction.part("c").move.differs(0)):
            self._move("c", self._panel("c"))
            self._nest.update(panel_c=self._panel("c"))
        with code.when(scalars.differs(0)):
            self._on_panels(self._kernels.epilogue, self._task.chunk_bytes, accumulators, accumulators, scalars)
        self._move("d", accumulators)

    def _on_panels(self, kernel: Value, nbytes: Value, accumulators: Value, d: Value, *arguments: Value) -> None:
        count = nbytes // self._contraction.element_bytes
        self._nest.update(accumulator_count=count, panel_accumulators=accumulators, panel_d=d)
        self._code.call(kernel, self._nest.address, self._zero, *arguments)

    def _chunks(self, group: str) -> Iterator[Value]:
        """Moves the group's span through the task, and gives its length. A sum of no terms has one empty chunk."""
        code, span = self._code, self._span(group)
        first, end, piece, chunk = (self._task[f"{group}_{field}"] for field in ("start", "end", "piece", "chunk"))
        starts = Record(Group, self._contraction.groups + GROUPS.index(group) * sizeof(Group)).starts
        span.update(piece=piece)
        for start in code.range(first, end.at_least(first + 1), chunk):
            with code.when(start > first), code.repeat_while(lambda: (starts + 8 * span.piece + 8).load() < start + 1):
                span.update(piece=span.piece + 1)
            span.update(start=start, end=(start + chunk).at_most(end))
            yield span.end - start

    def _span(self, group: str) -> Record:
        return Record(Span, self._frame.at("spans") + GROUPS.index(group) * sizeof(Span))

    def _panel(self, name: str) -> Value:
        return self._frame.address + self._contraction[f"panel_{name}"]

    def _move(self, role: str, panel: Value) -> None:
        contraction = self._contraction
        self._code.call(
            "walk", self._job.address, contraction.address, self._frame.address, contraction.at(role), panel
        )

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
