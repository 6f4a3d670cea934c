"""What the planner knows of a GPU."""

from dataclasses import dataclass

from ..problem import Problem


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # bytes that one block may have

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    @property
    def architecture(self) -> str:
        return "sm_90a" if self.is_hopper else "sm_{}{}".format(*self.capability)


H100 = Gpu("H100", (9, 0), 132, 232448)
KNOWN = {"h100": H100}

# Measured on an H100 SXM, in bytes and flops a second. Floors are quoted against these on every GPU.
BANDWIDTH = 3.05e12
PEAK_16_BIT, PEAK_32_BIT, PEAK_64_BIT = 800e12, 137e12, 66e12


def floor_seconds(problem: Problem) -> float:
    """The least time an H100 could take: the larger of the time to move the bytes and to do the flops."""
    dtypes = [element.dtype for element in (problem.a, problem.b) if element]
    width = max(dtype.size // (2 if dtype.kind == "complex" else 1) for dtype in dtypes)
    peak = PEAK_16_BIT if width <= 2 else PEAK_32_BIT if width == 4 else PEAK_64_BIT
    return max(problem.bytes / BANDWIDTH, problem.flops / peak)
