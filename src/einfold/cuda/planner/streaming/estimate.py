"""A streaming kernel's time on an H100: the longest of moving its bytes, issuing its instructions and its latency."""

from ....dtypes import is_inexact
from ....problem import Problem
from ....rounding import ceil_div
from ...gpu import BANDWIDTH, Gpu
from ..cost import overlapped
from ..rates import CLOCK, LAUNCH_SECONDS

# The share of the bandwidth that loads reach, by the bytes of a word. Narrow ones cannot keep enough in flight.
_EFFICIENCY = {16: 1, 8: 1, 4: 0.97, 2: 0.8, 1: 0.4}
_INSTRUCTIONS_PER_CYCLE = 3.5  # of whole warps, on one multiprocessor
_LATENCY_SECONDS = 1e-6


def term_instructions(problem: Problem) -> int:
    """The issue slots that one term of a sum takes. 64-bit floats and all integers multiply at half rate."""
    sum_type = problem.accumulator
    if problem.b is None:
        return sum_type.parts
    if is_inexact(sum_type):
        return sum_type.parts * sum_type.size // 4
    return 6 if sum_type.size == 8 else 2


def seconds(
    gpu: Gpu, traffic: float, word_bytes: int, units: int, instructions: float, wavefronts: float, in_flight: int = 1
) -> float:
    """The work comes in `units`, each with so many instructions and so many wavefronts of L1 and shared memory.

    A multiprocessor needs `in_flight` of them at once to get its share of the bandwidth.
    """
    memory = traffic / (BANDWIDTH * _EFFICIENCY[word_bytes]) * max(in_flight * gpu.multiprocessors / units, 1)
    turn = ceil_div(units, gpu.multiprocessors) / CLOCK
    busy = overlapped(memory, turn * instructions / _INSTRUCTIONS_PER_CYCLE, turn * wavefronts)
    return LAUNCH_SECONDS + _LATENCY_SECONDS + busy
