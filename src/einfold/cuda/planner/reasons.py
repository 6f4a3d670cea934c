"""Why a problem has the schedule that it has, in words."""

from collections.abc import Iterator
from math import prod

from ...problem import Problem, size
from ..choice import TILED, Choice
from ..gpu import Gpu
from ..launch import Schedule
from . import candidates, routes
from .following import design_for, follow

_MOST_RIVALS = 4  # besides the best of each kernel


def reasons(problem: Problem, gpu: Gpu, schedule: Schedule, limit: float) -> Iterator[str]:
    """For a fused problem that was planned with no Config."""
    choice = schedule.choice
    if not (size(problem.k) and choice and (route := follow(problem, gpu, choice, limit))):
        yield "why: the sum is empty, which only the general kernel handles"
        return
    if choice.kernel in TILED:
        yield _filling(problem, gpu, choice, limit)
    rivals = [each for each in candidates.survey(problem, gpu, limit) if each.choice != choice]
    if schedule.is_tuned:
        yield "why: it was the quickest when this problem was tuned. The cost model's estimates, for an H100:"
    elif rivals and rivals[0].seconds < route.seconds:
        yield "why: the planner looks no further than a near tie, which `einfold tune` can settle. For an H100:"
    else:
        yield "why: it has the least estimated time, on an H100:"
    yield f"  {route.seconds * 1e6:9.1f} us  {choice}  <- chosen"
    shown = {choice.kernel}
    for rank, (seconds, rival) in enumerate(rivals):
        if rank < _MOST_RIVALS or rival.kernel not in shown:
            shown.add(rival.kernel)
            yield f"  {seconds * 1e6:9.1f} us  {rival}"
    tiled = [family.name for family in routes.families(problem, gpu)]
    if not tiled:
        yield "  no tiled kernel: " + (
            "they need two operands" if problem.b is None else "none takes these types and extents"
        )
    elif shown.isdisjoint(tiled):
        yield f"  every tile of {tiled[0]} is far slower"


def _filling(problem: Problem, gpu: Gpu, choice: Choice, limit: float) -> str:
    target = candidates.target_of(problem, choice, limit)
    design = design_for(target.problem, gpu, choice, target.limit)
    assert design is not None
    blocks, tilings = design.split.units * design.cluster_size, (design.m, design.n, design.k)
    useful = prod(tiling.used / tiling.size for tiling in tilings)
    waves = f"{blocks:,} pieces of work make {blocks / gpu.multiprocessors:.2f} waves on {gpu.multiprocessors} SMs"
    return f"{waves} | padding is {1 - useful:.1%} of the products"
