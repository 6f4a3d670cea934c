"""What the planner knows of a GPU."""

from dataclasses import dataclass

from ..problem import Problem

WARP = 32
SECTOR_BYTES, LINE_BYTES = 32, 128  # of the caches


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
    def has_fast_f64(self) -> bool:
        """Whether its f64 tensor cores keep up with its f32 cores. They are 32 or 64 times slower on the rest."""
        return self.capability in ((8, 0), (9, 0), (10, 0))

    def clusters(self, size: int) -> int:
        """How many of them run at once, with a block to a multiprocessor."""
        return max(self.multiprocessors // size, 1)

    @property
    def architecture(self) -> str:
        return "sm_90a" if self.is_hopper else "sm_{}{}".format(*self.capability)


H100 = Gpu("H100", (9, 0), 132, 232448)
KNOWN = {"h100": H100, "a100": Gpu("A100", (8, 0), 108, 166912)}

# Measured on an H100 SXM, in bytes and flops a second. Floors are quoted against these on every GPU.
BANDWIDTH = 3.05e12
PEAK_BY_WIDTH = {1: 1600e12, 2: 800e12, 4: 137e12, 8: 66e12}
PEAK_TF32 = 412e12


def floor_seconds(problem: Problem) -> float:
    """The least time an H100 could take: the larger of the time to move the bytes and to do the flops."""
    return max(problem.bytes / BANDWIDTH, problem.flops / peak_for(problem))


def peak_for(problem: Problem) -> float:
    dtypes = [element.dtype for element in (problem.a, problem.b) if element]
    width = max(dtype.part_size for dtype in dtypes)
    return PEAK_TF32 if width == 4 and problem.tf32 else PEAK_BY_WIDTH[width]
