"""Which kernels are compiled side by side or ahead, on which threads, and what a fork or an exit does to them."""

import pickle
import subprocess
import sys
import threading
import warnings
from types import SimpleNamespace

import pytest
from harness import Case

from einfold.core import disk_cache, dtypes
from einfold.engines.cuda.engine import CudaEngine
from einfold.engines.cuda.gpu import H100
from einfold.engines.cuda.runtime import compile_threads, compiler
from einfold.errors import CudaError

PATIENCE = 60  # seconds


class Compiler:
    """Stands in for NVRTC. A kernel's cubin is its name, and `meanwhile` says what else its compile does."""

    def __init__(self):
        self.compiled, self.meanwhile = [], {}

    def __call__(self, source, architecture):
        self.compiled.append((name := source.strip(), threading.current_thread()))
        self.meanwhile.get(name, int)()
        return name.encode(), ""

    def names(self):
        finish()
        return sorted(name for name, _ in self.compiled)


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "einfold-compile"]


def finish():
    while running := workers():
        running[0].join()


def need(*names, likely=""):
    sources = [f"\n{name}" for name in names]
    ahead = [SimpleNamespace(text=f"\n{name}") for name in likely]
    found = compile_threads.binaries(sources, "sm_90a", lambda is_first: [] if is_first else ahead)
    assert found == [name.encode() for name in names]


@pytest.fixture
def nvrtc(monkeypatch, tmp_path):
    monkeypatch.setenv("EINFOLD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "compile_source", stand_in := Compiler())
    monkeypatch.setattr(compile_threads, "_ahead", compile_threads._Ahead())
    monkeypatch.setattr(compile_threads, "core_count", lambda: 3)
    yield stand_in
    finish()


def test_the_kernels_of_one_call_compile_side_by_side(nvrtc):
    nvrtc.meanwhile = dict.fromkeys("abc", threading.Barrier(3, timeout=PATIENCE).wait)
    need(*"abc")
    assert nvrtc.names() == list("abc")


def test_likely_kernels_are_asked_for_only_by_a_call_that_compiles(nvrtc):
    need("a", likely="x")
    need("a", likely="y")
    assert nvrtc.compiled == [("a", threading.current_thread())]
    need("b", likely="abz")
    need("z")
    assert nvrtc.names() == list("abz")


def test_one_core_compiles_nothing_ahead(nvrtc, monkeypatch):
    monkeypatch.setattr(compile_threads, "core_count", lambda: 1)
    need("a")
    need("b", likely="xyz")
    assert nvrtc.names() == list("ab")


def test_a_needed_kernel_does_not_queue_and_a_core_stays_free(nvrtc):
    started, go_on = threading.Barrier(3, timeout=PATIENCE), threading.Event()
    nvrtc.meanwhile = dict.fromkeys("wx", lambda: (started.wait(), go_on.wait(PATIENCE)))
    need("a")
    need("b", likely="wxyz")
    started.wait()
    need("z")
    assert (nvrtc.compiled[-1], len(workers())) == (("z", threading.current_thread()), 2)
    go_on.set()
    need("w")
    assert nvrtc.names() == list("abwxyz")


@pytest.mark.parametrize("names", ["x", "xc"])
def test_a_likely_kernels_error_is_met_by_the_call_that_needs_it(nvrtc, names):
    def fail():
        raise CudaError("x is wrong")

    nvrtc.meanwhile["x"] = fail
    need("a")
    need("b", likely="xy")
    assert nvrtc.names() == list("abxy")
    with pytest.raises(CudaError, match="x is wrong"):
        need(*names)


def test_a_warning_that_is_an_error_reaches_a_caller(nvrtc, tmp_path):
    b_is_stored = threading.Event()
    nvrtc.meanwhile["x"] = lambda: (b_is_stored.wait(PATIENCE), (tmp_path / "cache").chmod(0o777))
    with warnings.catch_warnings(action="error"):
        need("a")
        need("b", likely="x")
        b_is_stored.set()
        finish()
        with pytest.raises(RuntimeWarning, match="other users may write"):
            need("c")


def test_a_fork_and_an_exit_wait_only_for_the_compile_under_way(tmp_path):
    script = f"""
import atexit, os, threading, time, types, warnings
from einfold.engines.cuda.runtime import compile_threads, compiler

os.environ["EINFOLD_CACHE_DIR"] = {str(tmp_path / "cache")!r}
warnings.simplefilter("ignore", DeprecationWarning)  # of a fork among threads
started, forking, events = threading.Semaphore(0), threading.Event(), []
os.register_at_fork(before=forking.set)

def compile_source(source, architecture):
    if (name := source.strip()) in "xyz":
        started.release()
        forking.wait()
        time.sleep(0.3)
        while name == "y" and threading.main_thread().is_alive():
            time.sleep(0.01)
    events.append(name)
    return b"cubin", ""

compiler.compile_source, compile_threads.core_count = compile_source, lambda: 2
ahead = [types.SimpleNamespace(text="\\n" + name) for name in "xyz"]
for name in "ab":
    compile_threads.binaries(["\\n" + name], "sm_90a", lambda is_first: [] if is_first else ahead)
started.acquire()
if not os.fork():
    compile_threads.binaries(["\\nc"], "sm_90a", lambda is_first: [])
    for thread in set(threading.enumerate()) - {{threading.current_thread()}}:
        thread.join()
    os._exit(sorted(events) != list("abcx"))
assert os.wait()[1] == 0
started.acquire()
atexit.register(lambda: os._exit(sorted(events) != list("abxy")))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=PATIENCE)


def test_an_engines_kernels_can_be_sent_to_another_process_to_compile(nvrtc):
    engine, schedule = CudaEngine(H100), Case("m->m", {"m": 9}, "float32").plan(H100)
    ((kernel,), (launch,)) = pickle.loads(pickle.dumps(engine.kernels(schedule))), schedule.passes
    engine.compile(kernel)
    assert (str(kernel), nvrtc.names()) == (launch.kernel.instantiation, [launch.source.strip()])
    assert len(disk_cache.sizes()) == 1


def likely_after(case, is_first):
    """Those besides its own."""
    engine, asked = CudaEngine(H100), []
    engine.device = SimpleNamespace(load_all=lambda sources, likely: asked.extend(likely(is_first)))
    engine.load([schedule := case.plan(H100)])
    return set(asked) - set(engine.kernels(schedule))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_only_a_first_compile_that_is_long_starts_the_likely_ones(dtype):
    tiny, large = (Case("mk,nk->mn", dict.fromkeys("mnk", extent), dtype) for extent in (3, 1024))
    stock = set(CudaEngine(H100).stock_kernels(dtypes.BY_NAME[dtype]))
    assert not likely_after(tiny, is_first=True)
    assert set() < likely_after(tiny, is_first=False) <= stock
    assert set() < likely_after(large, is_first=True) <= stock


def test_a_small_16_bit_product_starts_the_tiled_kernels():
    small = Case("bqd,btd->bqt", {"b": 32, "q": 4, "t": 64, "d": 128}, "bfloat16")
    likely = likely_after(small, is_first=True)
    assert small.plan(H100).choice.kernel == "direct"
    assert "contraction.cuh" in {source.kernel.header for source in likely}
    assert likely <= set(CudaEngine(H100).stock_kernels(dtypes.bfloat16))
