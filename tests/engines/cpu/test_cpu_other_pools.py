"""Jobs beside other libraries' spinning threads. Each program has a process of its own, in which they spin for long."""

import ctypes
import sys
from pathlib import Path
from unittest import mock

import pytest
from processes import run

from einfold.engines.cpu.kernels import records
from einfold.engines.cpu.runtime import mappings, openblas, openmp, other_pools, thread_limits

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or thread_limits.core_count() < 2, reason="needs Linux and two cores"
)

PROGRAM = """
from einfold.engines.cpu.runtime import launcher, openmp, other_pools

a, b = np.random.default_rng(0).standard_normal((2, 300, 8, 300), "f")
plan = einfold.plan("kil,ljk->ij", a, b)
bits = plan(a, b).tobytes()
pool, (long, ones) = launcher.shared_pool(), endless()

def native_threads():
    return set(map(int, os.listdir("/proc/self/task"))) - {each.native_id for each in threading.enumerate()}

def interrupted(meanwhile=int):
    def handle(_, frame):
        if frame.f_code is launcher.Pool.run.__code__ and pool._record.taken:  # and not while it compiles
            signal.setitimer(signal.ITIMER_REAL, 0)
            meanwhile()
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    try:
        long(ones, ones)
    except KeyboardInterrupt:
        return True
"""

# GNU's runtime by itself, as importing torch takes seconds. A region runs a function that does nothing.
WITH_TEAM = """
import ctypes, importlib.util, pathlib
runtime = ctypes.CDLL(str(next(pathlib.Path(importlib.util.find_spec("torch").origin).parent.glob("lib/libgomp*"))))
sys.modules["as an import would"] = runtime
region = lambda: runtime.GOMP_parallel(runtime.omp_get_level, None, 0, 0)
loans, give_back = [], openmp.Team.give_back
openmp.Team.give_back = lambda team: (loans.append(team), give_back(team))

def until_lent(call):
    for _ in range(200):  # on a busy machine, a team may have gone to sleep before the call
        region()
        loans.clear()
        result = call()
        if loans:
            return result
        time.sleep(0.05)
    raise AssertionError("The team was never used.")
"""
SPINNING = {"OMP_NUM_THREADS": "2", "GOMP_SPINCOUNT": "300000"}

has_openblas = pytest.mark.skipif(not mappings.loaded_libraries("scipy_openblas"), reason="needs NumPy's own OpenBLAS")


@has_openblas
def test_openblas_sleeps_during_a_job_and_then_has_its_own_timeout_again():
    program = """
(blas,), x, seen = other_pools._openblas.values(), np.ones((300, 300)), []
assert blas.timeout.value == 1 << 30

def look():
    while blas.is_awake and blas.timeout.value < 1 << 16:
        time.sleep(0.001)
    seen.append(blas.timeout.value)
    assert (x @ x == 300).all()  # OpenBLAS still works meanwhile
    if not (child := os.fork()):
        os._exit(blas.timeout.value != 1 << 30)
    assert os.waitpid(child, 0)[1] == 0 and not blas.is_awake

while not seen or seen[-1] == 1 << 30:  # on a busy machine, they may have gone to sleep by themselves
    assert len(seen) < 20 and (x @ x == 300).all() and interrupted(look)
assert seen[-1] < 1 << 16 and blas.timeout.value == 1 << 30
for _ in range(5):
    assert (x @ x == 300).all() and plan(a, b).tobytes() == bits
"""
    run(PROGRAM + program, OPENBLAS_THREAD_TIMEOUT="30")


def test_a_job_on_a_spinning_team_gives_the_same_bits_and_can_be_interrupted():
    program = """
for _ in range(5):
    assert until_lent(lambda: plan(a, b)).tobytes() == bits
assert until_lent(interrupted)

wrong = []
other = threading.Thread(target=lambda: wrong.extend(plan(a, b).tobytes() != bits for _ in range(50)))
other.start()
while other.is_alive():
    region()
    assert plan(a, b).tobytes() == bits
assert wrong == [False] * 50

until_lent(lambda: plan(a, b))
if not (child := os.fork()):
    signal.alarm(30)
    os._exit(plan(a, b).tobytes() != bits)
assert os.waitpid(child, 0)[1] == 0
"""
    run(PROGRAM + WITH_TEAM + program, **SPINNING)


def test_no_team_is_started_or_kept_spinning():
    program = """
before = native_threads()
for _ in range(20):
    plan(a, b)
assert native_threads() == before and not loans

until_lent(lambda: plan(a, b))
for _ in range(100_000):
    if not loans:
        break
    loans.clear()
    plan(a, b)
assert not loans
"""
    run(PROGRAM + WITH_TEAM + program, **SPINNING)


@pytest.mark.parametrize("length", [0, 30, 5000])
@has_openblas
def test_a_file_that_is_not_as_expected_is_left_alone(tmp_path, monkeypatch, length):
    path, places = next(iter(mappings.loaded_libraries("scipy_openblas").items()))
    assert openblas.OpenBlas.find(path, places)
    assert not openblas.OpenBlas.find(path, places[:1])  # none of its writable memory
    (cut := tmp_path / "libopenblas.so").write_bytes(Path(path).read_bytes()[:length])
    monkeypatch.setattr(ctypes, "CDLL", lambda *_: None)
    assert not openblas.OpenBlas.find(str(cut), places)


def test_only_a_long_job_or_a_series_sends_openblas_to_sleep_and_the_workers_then_leave_their_cores(monkeypatch):
    blas, pool, clock = mock.Mock(is_awake=True), records.Pool(workers_spin=1), mock.Mock(return_value=0)
    monkeypatch.setattr(other_pools, "_openblas", {"path": blas})
    monkeypatch.setattr(other_pools, "loaded_libraries", lambda *_: {})
    monkeypatch.setattr(other_pools, "time", mock.Mock(monotonic=clock))
    others = other_pools.OtherPools(pool)

    def sends_to_sleep(cycles):
        blas.reset_mock()
        others.after_job(others.before_job(2, cycles, is_main_thread=True))
        assert blas.restore_timeout.called == blas.shorten_timeout.called
        return blas.shorten_timeout.called

    assert not sends_to_sleep(1e5) and pool.workers_spin
    assert sends_to_sleep(1e8) and not pool.workers_spin
    assert 1 <= sum(sends_to_sleep(1e5) for _ in range(300)) <= 5
    blas.is_awake = False
    assert not sends_to_sleep(1e8) and not pool.workers_spin
    clock.return_value = 1
    assert not sends_to_sleep(1e5) and pool.workers_spin


def test_a_team_is_forgiven_one_wait_but_little_time_goes_into_waiting(monkeypatch):
    now, wait = 100.0, 0.004
    runtime = mock.Mock(omp_get_wtime=lambda: now, omp_get_max_threads=lambda: 2)
    monkeypatch.setattr(openmp, "ctypes", mock.Mock(PyDLL=lambda *_: runtime, cast=lambda *_: ctypes.c_void_p(1)))
    monkeypatch.setattr(openmp, "time", mock.Mock(monotonic=lambda: now))
    monkeypatch.setattr(openmp.Team, "_is_spinning", lambda _: True)
    team = openmp.Team("path", [mock.Mock(addresses=range(1))])
    team.members, loans = [1], []
    for _ in range(2000):
        loans.append(team.lends(2, now))
        team._record.done_at, now = now, now + wait
        if loans[-1]:
            team.give_back()
    assert loans[:2] == [True, True]
    assert 0.02 < sum(loans) / len(loans) < 0.06
