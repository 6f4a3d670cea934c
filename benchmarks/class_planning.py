"""The time to plan for an H100, with no GPU: a new class of each suite, and new extents in a known class of each trace.

python benchmarks/class_planning.py

The second includes the front end. Each time is the least of a few rounds, which all start with no decision kept.
"""

from statistics import median
from time import perf_counter

from einfold.engines.cuda.decide import planner
from einfold.engines.cuda.engine import CudaEngine
from einfold.engines.cuda.gpu import H100
from einfold.frontend.planner import plan_call
from einfold.profiler import suite, trace

ROUNDS = 3
DECISIONS = planner._route_of_class, planner._own_route


def searches():
    return sum(cache.cache_info().misses for cache in DECISIONS)


def forget():
    for cache in DECISIONS:
        cache.cache_clear()


def new_class(problem):
    """The seconds to decide and bind, and the estimate of one run."""
    times = []
    for _ in range(ROUNDS):
        forget()
        start = perf_counter()
        schedule = CudaEngine(H100).schedule(problem)
        times.append(perf_counter() - start)
    return min(times), schedule.route.seconds


def one_pass(calls):
    """Each call's seconds, and whether its class was known."""
    forget()
    for call in calls:
        before, start = searches(), perf_counter()
        plan_call(call)
        yield perf_counter() - start, searches() == before


def show_new_classes(name, results):
    times = [seconds * 1e3 for seconds, _ in results]
    too_long = sum(seconds > max(30e-3, 20 * run) for seconds, run in results)
    print(f"{name:16}{len(times):6}{median(times):10.2f}{max(times):10.1f}{too_long:24}", flush=True)


def main():
    print(f"{'A new class':16}{'Cases':>6}{'Median ms':>10}{'Worst ms':>10}{'Over 30 ms and 20 runs':>24}")
    suites = {name: suite.select([name]) for name in suite.DENSE}
    suites |= {f"tccg, {name}": suite.select(["tccg"], dtypes=[name]) for name in ("bf16", "f64")}
    everything = []
    for name, cases in suites.items():
        show_new_classes(name, results := [new_class(case.problem) for case in cases])
        everything += results
    show_new_classes("all", everything)

    print(f"\n{'New extents':16}{'Calls':>6}{'Known':>10}{'Median us':>10}{'All planning, ms':>24}")
    for each in trace.select(["traces"], "cuda"):
        calls = [call.call("h100") for call in each.calls]
        best = [min(rounds) for rounds in zip(*([*one_pass(calls)] for _ in range(ROUNDS)), strict=True)]
        known = [seconds * 1e6 for seconds, is_known in best if is_known]
        typical, total = f"{median(known):.0f}" if known else "", sum(seconds for seconds, _ in best)
        print(f"{each.name:16}{len(calls):6}{len(known):10}{typical:>10}{total * 1e3:24.0f}", flush=True)


if __name__ == "__main__":
    main()
