"""How a job's tasks are shared among threads, and the loops over them that every thread runs.

The caller is thread 0. It posts its job, wakes the workers, and works. Once no task is left it withdraws the job and
waits only for those that are inside it, so a worker that wakes late delays nobody. Workers never take the GIL, so
waking them costs one system call each. Locks are CPython's portable ones.

An OpenMP team that is spinning would take half of each core, so it may do the job in the workers' place.
"""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from einfold.core.problem import EPILOGUE_INPUTS, ROLES, Role
from einfold.engines.cpu.decide.design import FACTORS, STEPS_PER_COMPENSATION
from einfold.engines.cpu.target import HUGE_PAGE_BYTES, LINE_BYTES, Target

from .code import INT32, INT64, Code, Record, Value, Variable
from .mainloops import Arguments
from .records import JOB_ARGUMENTS, Block, Job, Loop, Nest, Pool, Team, Worker

_IDLE, _CALLED, _ASLEEP = range(3)
_FAN_OUT = 4  # each thread wakes this many more
# A spin takes 20 to 60 ns. A worker spins long enough to catch the next step of an einsum, and then leaves the core to
# BLAS's threads or anyone else's.
_WORKER_SPINS, _CALLER_SPINS = 4_000, 40_000
_SLEEP_MICROSECONDS, _SLEEPS_PER_POLL = 100, 100


def scheduler(module: Any, target: Target) -> None:
    for write in (_call_workers, _poll):
        write(module)
    _recruit(module, target)
    _work(module)
    _lead(module, target)
    _in_team(module)
    _run(module)
    _serve(module, target)


def _run(module: Any) -> None:
    """run(address of the JOB_ARGUMENTS, scalars). It is entered, and returns, with the GIL."""
    code = Code(module, "run", 2)
    given, scalars = Record(Job, code.arguments[0]), code.arguments[1]
    job, zero = Record(Job, _on_stack(code, code.constant(ctypes.sizeof(Job)))), code.constant(0)
    job.set(*(given[name] for name in JOB_ARGUMENTS))
    job.update(scalars=scalars, claims=_on_stack(code, job.threads * LINE_BYTES))
    pool = Record(Pool, job.pool)

    state = code.call("PyEval_SaveThread", returns=INT64)
    code.call("recruit", job.address)
    with code.when(job.has_pool.equals(0)):
        job.update(team=0)
    with code.when(job.team.equals(0)):
        code.call("lead", job.address)
    with code.when(job.team.differs(0)):
        # The team keeps its own size. Any other would make the runtime end threads, or start them.
        in_team = code.emit("ptrtoint", module.globals["in_team"], INT64)
        code.call(Record(Team, job.team).parallel, in_team, job.address, zero, zero)
    with code.when(job.has_pool.differs(0)):
        pool.at("taken").update_atomic("xchg", 0)
    code.call("PyEval_RestoreThread", state)
    code.leave()


def _lead(module: Any, target: Target) -> None:
    """lead(job): the caller works, withdraws the job, and waits for those that are still inside it."""
    code = Code(module, "lead", 1)
    job, zero = Record(Job, code.arguments[0]), code.constant(0)
    pool = Record(Pool, job.pool)
    code.call("work", job.address, zero, job.scratch)
    with code.when(job.has_pool.differs(0)):
        pool.at("job").update_atomic("xchg", 0)
        _spin(target, pool.at("busy"), 0, _CALLER_SPINS)
        sleeps = Variable(zero)
        with code.repeat_while(lambda: pool.at("busy").load_atomic().differs(0)):
            timeout = code.constant(_SLEEP_MICROSECONDS)
            code.call("PyThread_acquire_lock_timed", pool.sleep_lock, timeout, code.constant(0, INT32), returns=INT32)
            sleeps.value += 1
            with code.when((sleeps.value % _SLEEPS_PER_POLL).equals(0)):
                code.call("poll", job.address)
    code.leave()


def _in_team(module: Any) -> None:
    """in_team(job): what each thread of an OpenMP team does. The caller is its thread 0."""
    code = Code(module, "in_team", 1)
    job = Record(Job, code.arguments[0])
    pool, team = Record(Pool, job.pool), Record(Team, job.team)
    thread = code.call(team.thread_number, returns=INT32).cast("zext", INT64)
    with code.when(thread.equals(0)):
        code.call("lead", job.address)
        team.update(done_at=code.call(team.clock, returns=ir.DoubleType()))
        code.leave()
    with code.when(thread < job.threads), _inside_job(pool):
        code.call("work", job.address, thread, _worker(pool, thread).scratch)
    code.leave()


def _serve(module: Any, target: Target) -> None:
    """serve(pool, thread): a worker's whole life."""
    code = Code(module, "serve", 2)
    pool, thread = Record(Pool, code.arguments[0]), code.arguments[1]
    worker = _worker(pool, thread)
    with code.repeat_while(lambda: code.constant(True, ir.IntType(1))):
        may_spin = pool.at("workers_spin").load_atomic().differs(0)
        if (core := _current_core(code, target)) is not None:  # on the caller's, it would hold up the next job
            may_spin &= core.differs(pool.at("callers_core").load_atomic())
        with code.when(may_spin):
            _spin(target, worker.at("state"), _CALLED, _WORKER_SPINS)
        with code.when(worker.at("state").replace_atomic(_IDLE, _ASLEEP)):
            code.call("PyThread_acquire_lock", worker.wake_lock, code.constant(1, INT32), returns=INT32)
        worker.at("state").update_atomic("xchg", _IDLE)
        # One that wakes late may find a job on a team, whose thread of the same number has its scratch.
        with _inside_job(pool) as job, code.when((thread < job.threads) & job.team.equals(0)):
            code.call("call_workers", job.address, thread)
            code.call("work", job.address, thread, worker.scratch)
    code.leave()


def _current_core(code: Code, target: Target) -> Value | None:
    return code.call("sched_getcpu", returns=INT32).cast("sext", INT64) if "linux" in target.triple else None


@contextmanager
def _inside_job(pool: Record) -> Iterator[Record]:
    """The body runs if a job is posted, and the caller waits for it."""
    pool.at("busy").update_atomic("add", 1)  # first, so that a job seen here cannot end
    job = Record(Job, pool.at("job").load_atomic())
    with pool.address.code.when(job.address.differs(0)):
        yield job
    pool.at("busy").update_atomic("sub", 1)


def _recruit(module: Any, target: Target) -> None:
    """Take the pool if it is free. A caller that finds it taken works alone, and tries again now and then."""
    code = Code(module, "recruit", 1)
    job = Record(Job, code.arguments[0])
    pool = Record(Pool, job.pool)
    with code.when(job.threads > 1), code.when(pool.at("taken").replace_atomic(0, 1)):
        job.at("has_pool").store(1)
        if (core := _current_core(code, target)) is not None:
            pool.at("callers_core").update_atomic("xchg", core)
        pool.at("job").update_atomic("xchg", job.address)
        with code.when(job.team.equals(0)):
            code.call("call_workers", job.address, code.constant(0))
    code.leave()


def _call_workers(module: Any) -> None:
    code = Code(module, "call_workers", 2)
    job, first = Record(Job, code.arguments[0]), code.arguments[1] * _FAN_OUT + 1
    for thread in code.range(first, (first + _FAN_OUT).at_most(job.threads)):
        worker = _worker(Record(Pool, job.pool), thread)
        with code.when(worker.at("state").update_atomic("xchg", _CALLED).equals(_ASLEEP)):
            code.call("PyThread_release_lock", worker.wake_lock)
    code.leave()


def _poll(module: Any) -> None:
    """Run Python's signal handlers. If one raises, the job is cancelled and the exception stays set for the caller."""
    code = Code(module, "poll", 1)
    job = Record(Job, code.arguments[0])
    with code.when(job.polls.differs(0) & job.cancelled.equals(0)):
        state = code.call("PyGILState_Ensure", returns=INT32)
        with code.when(code.call("PyErr_CheckSignals", returns=INT32).differs(0)):
            job.at("cancelled").update_atomic("xchg", 1)
        code.call("PyGILState_Release", state)
    code.leave()


def _worker(pool: Record, thread: Value) -> Record:
    return Record(Worker, pool.workers + thread * ctypes.sizeof(Worker))


def _on_stack(code: Code, size: Value) -> Value:
    """The address of that many zeroed bytes."""
    address = code.emit("ptrtoint", code.emit("alloca", INT64, size // 8), INT64)
    for place in code.range(address, address + size, 8):
        place.store(0)
    return address


def _spin(target: Target, flag: Value, awaited: int, limit: int) -> None:
    code = flag.code
    spins = Variable(code.constant(0))
    with code.repeat_while(lambda: flag.load_atomic().differs(awaited) & (spins.value < limit)):
        spins.value += 1
        if target.is_arm:
            code.call("llvm.aarch64.isb", code.constant(15, INT32))
        elif target.triple.startswith("x86"):
            code.call("llvm.x86.sse2.pause")


def _work(module: Any) -> None:
    """work(job, thread, scratch): do tasks until none is left or the job is cancelled.

    It knows no types: it calls the Nest's kernels by their addresses.
    """
    code = Code(module, "work", 3)
    job_address, thread, scratch = code.arguments
    job = Record(Job, job_address)
    nest, zero = Record(Nest, job.nest), code.constant(0)
    with code.when(nest.work.differs(0)):
        code.call(nest.work, *code.arguments)
        code.leave()
    packed = {role: (Variable(zero), Variable(zero)) for role in FACTORS}
    steps_to_poll = Variable(nest.steps_per_poll)

    def move(role: Role, block: Record, address: Value, panel: str) -> None:
        code.call(nest[f"move_{role}"], block[role], address, scratch + nest[f"panel_{panel}"])

    def pack_unless_there(role: Role, block: Record, address: Value) -> None:
        last_sweep, last_address = packed[role]
        is_new = last_sweep.value.differs(block[role]) | last_address.value.differs(address)
        with code.when(nest[f"move_{role}"].differs(0) & is_new):
            move(role, block, address, role)
            with code.when(nest[f"interleave_{role}"].differs(0)):
                code.call(nest[f"interleave_{role}"], nest.address, block.address, scratch + nest[f"panel_{role}"])
            last_sweep.value, last_address.value = block[role], address

    def poll_if_due() -> None:
        steps_to_poll.value -= 1
        with code.when(thread.equals(0) & steps_to_poll.value.equals(0)):
            steps_to_poll.value = nest.steps_per_poll
            code.call("recruit", job_address)
            code.call("poll", job_address)
        with code.when(job.at("cancelled").load_atomic().differs(0)):
            code.leave()

    def locate_task(task: Value) -> tuple[Record, dict[Role, Value]]:
        origins = {role: job[role] for role in ROLES}
        origins["d"] += task // nest.tasks_per_slice * nest.slice_bytes
        return _locate(task % nest.tasks_per_slice, nest.kept, nest.kept_end, nest.blocks, origins)

    def locate_step(step: Value, block: Record, at: dict[Role, Value]) -> tuple[Record, dict[Role, Value]]:
        return _locate(step, nest.summed, nest.summed_end, block.address, {role: at[role] for role in FACTORS})

    for page in claimed_pages(job, job.d, nest.touched_bytes):
        touch(page)
    for task in _claimed_tasks(code, job, nest, thread):
        block, at = locate_task(task)
        _, next_task = locate_task(task + 1)
        is_direct = block.in_d.differs(0) & job.scalars.equals(0)
        accumulators = is_direct.select(at["d"], scratch + nest.panel_accumulators)
        places = is_direct.select(block.in_d, block.in_panel)

        first = task // nest.tasks_per_slice * nest.steps_per_slice
        end = (first + nest.steps_per_slice).at_most(nest.steps)
        for step in code.range(first, end):
            poll_if_due()
            part, factors = locate_step(step, block, at)
            for role in FACTORS:
                pack_unless_there(role, part, factors[role])
            with code.when(nest.compute.differs(0)):
                goes_on = step + 1 < end
                origins = {role: goes_on.select(at[role], next_task[role]) for role in FACTORS}
                _, ahead = locate_step(goes_on.select(step + 1, first), block, origins)
                a, b = (scratch + nest[f"panel_{role}"] for role in FACTORS)
                a = part.is_in_place.differs(0).select(factors["a"], a)
                arguments = Arguments(nest, part, a, b, accumulators, places, step - first, ahead["a"], ahead["b"])
                arguments.call(nest.compute)
                done = step + 1 - first
                is_long = nest.compensate.differs(0)
                with code.when(is_long & ((done % STEPS_PER_COMPENSATION).equals(0) | goes_on.equals(0))):
                    code.call(nest.compensate, nest.address, scratch, done, end - first)

        with code.when(job.scalars.differs(0)):
            for role in EPILOGUE_INPUTS:
                with code.when(nest[f"move_{role}"].differs(0)):
                    move(role, block, at[role], role)
            code.call(nest.epilogue, nest.address, scratch, job.scalars)
            move("d", block, at["d"], "d")
        with code.when(job.scalars.equals(0) & block.in_d.equals(0)):
            move("d", block, at["d"], "accumulators")
    code.leave()


def claimed_pages(job: Record, start: Value, size: Value) -> Iterable[Value]:
    """Threads that fault on one huge page at once would each clear a page for it. So each page is given to one."""
    pages_start, zero = (start + HUGE_PAGE_BYTES - 1) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, size.like(0)
    count = (start + size + HUGE_PAGE_BYTES - 8 - pages_start) // HUGE_PAGE_BYTES
    with size.code.when(size.differs(0)):
        for page in claimed_from(job.at("pages"), zero, count, size.like(1)):
            yield pages_start + page * HUGE_PAGE_BYTES


def touch(address: Value) -> None:
    """A write that changes nothing."""
    address.replace_atomic(0, 0)


def _claimed_tasks(code: Code, job: Record, nest: Record, thread: Value) -> Iterable[Value]:
    """Each thread has a range of tasks, and so pages of D, to itself. It then helps with the others' ranges."""
    threads, tasks, at_once = job.threads, nest.tasks, nest.tasks_per_claim
    share, extra = tasks // threads, tasks % threads
    for turn in code.range(thread, thread + threads):
        owner = turn % threads
        start, end = (share * each + each.at_most(extra) for each in (owner, owner + 1))
        counter = job.claims + owner * LINE_BYTES
        with code.when(start + counter.load_atomic() < end):  # all can read it at once, but must take turns to add
            yield from claimed_from(counter, start, end, at_once)


def claimed_from(counter: Value, start: Value, end: Value, at_once: Value) -> Iterable[Value]:
    first = Variable(start + counter.update_atomic("add", at_once))
    with counter.code.repeat_while(lambda: first.value < end):
        yield from counter.code.range(first.value, (first.value + at_once).at_most(end))
        first.value = start + counter.update_atomic("add", at_once)


def _locate(
    index: Value, loops: Value, loops_end: Value, block: Value, origins: dict[Role, Value]
) -> tuple[Record, dict[Role, Value]]:
    """The shape of the block at a turn of some nested loops, and its address in each tensor."""
    rest, shape = Variable(index), Variable(block)
    addresses = {role: Variable(origin) for role, origin in origins.items()}
    for entry in index.code.range(loops, loops_end, ctypes.sizeof(Loop)):
        loop = Record(Loop, entry)
        turn = rest.value % loop.count
        rest.value //= loop.count
        shape.value += (turn + 1).equals(loop.count).select(loop.last, 0)
        for role, address in addresses.items():
            address.value += turn * loop[role]
    return Record(Block, shape.value), {role: address.value for role, address in addresses.items()}
