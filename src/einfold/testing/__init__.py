"""Helpers for tests and benchmarks: comparisons, fills and timers."""

from .comparing import assert_allclose, assert_equal, compare
from .comparison import Comparison
from .cpu_timer import CpuTimer
from .fills import fill_arange, fill_constant, fill_identity, fill_integers, fill_normal, fill_uniform
from .gpu_timer import GpuTimer
from .timer import Run, Timer
from .tolerance import Tolerances, tolerances

__all__ = [
    "Comparison",
    "CpuTimer",
    "GpuTimer",
    "Run",
    "Timer",
    "Tolerances",
    "assert_allclose",
    "assert_equal",
    "compare",
    "fill_arange",
    "fill_constant",
    "fill_identity",
    "fill_integers",
    "fill_normal",
    "fill_uniform",
    "tolerances",
]
