"""Finds the kernels that calls need, and compiles them into the disk cache on every core. It needs no GPU."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from itertools import chain
from typing import Any

from einfold.core import disk_cache
from einfold.core.cores import core_count
from einfold.engines import engine_for
from einfold.engines.cuda.engine import CudaEngine
from einfold.engines.cuda.gpu import Gpu
from einfold.frontend.call import Call
from einfold.frontend.planner import plan_call

from .sparse_case import SparseCase


def gpu_of(device: str) -> Gpu | None:
    """The device, as a Spec names it, in a form that a worker can compile for without opening it."""
    return None if device == "cpu" else CudaEngine.named(device).gpu


def kernels_of(call: Call) -> Iterator[Hashable]:
    """On the CPU, those for NumPy's arrays and for torch's, whose own threads make BLAS less welcome."""
    engine = call.engine
    for variant in [call, call._replace(shares_cores=True)] if engine.has_threads else [call]:
        program = plan_call(variant)
        for step in chain(program.steps, *program.short_steps.values()):
            yield from engine.kernels(step.schedule)


def sparse_kernels_of(case: SparseCase, device: str) -> Iterator[Hashable]:
    engine = engine_for(device)
    yield from engine.kernels(engine.schedule_sparse(case.problem))


def compile_all(kernels: Collection[Hashable], gpu: Gpu | None, advance: Callable[[], object]) -> int:
    """Returns how many were not in the cache yet. The workers are processes, since LLVM's binding has one lock."""
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(core_count(), multiprocessing.get_context("spawn"), _start_worker) as pool:
        try:
            compiled = 0
            for future in as_completed(_submit(pool, kernels, gpu)):
                compiled += future.result()
                advance()
            return compiled
        except BrokenProcessPool:
            raise OSError("A compiling process was killed, perhaps for lack of memory.") from None
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()  # a compiler cannot be interrupted
            raise


def _submit(pool: ProcessPoolExecutor, kernels: Collection[Hashable], gpu: Gpu | None) -> list[Future[int]]:
    """This starts the workers. They inherit the mask, so Ctrl-C is this process's alone from their first moment."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return [pool.submit(_compile, kernel, gpu) for kernel in kernels]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker() -> None:
    warnings.filterwarnings("error", category=RuntimeWarning, module=disk_cache.__name__)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """The pool would leave its workers waiting for ever if the command were killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _compile(kernel: Any, gpu: Gpu | None) -> int:
    before = len(disk_cache.compiled_here)
    try:
        (CudaEngine(gpu) if gpu else engine_for("cpu")).compile(kernel)
    except RuntimeWarning as warning:  # that the cache has failed, as on a full disk
        raise unusable_cache(warning.__context__) from None
    return len(disk_cache.compiled_here) - before


def unusable_cache(cause: BaseException | None) -> OSError:
    reason = getattr(cause, "strerror", None) or cause
    return OSError(f"Kernels cannot be stored in {disk_cache.folder()}: {reason}. EINFOLD_CACHE_DIR sets the folder.")
