"""A schedule: the kernel launches that carry out one problem, as plain data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..dtypes import DType
from ..problem import Role


@dataclass(frozen=True)
class Kernel:
    """One instantiation of a template in `kernels/`. It is made of type names and numbers, never of user text."""

    header: str
    instantiation: str

    def source(self, params_size: int) -> str:
        return (
            f'#include "{self.header}"\n'
            f"namespace einfold {{ using Kernel = {self.instantiation}; }}\n"
            "using einfold::Kernel;\n"
            f'static_assert(sizeof(Kernel::Params) == {params_size}, "params.py is out of step");\n'
            '#include "kernel.cuh"\n'
        )


class Place(NamedTuple):
    """Where a launch finds a tensor: so many bytes from one of the call's addresses."""

    base: Role | Literal["workspace"]
    offset: int = 0


@dataclass(frozen=True)
class TensorMap:
    """A five-dimensional TMA map of 16-bit elements, and where it goes in the parameters."""

    place: Place
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of dimensions 1 to 4
    box: tuple[int, ...]
    swizzle: int  # the width in bytes; 16 is no swizzle
    promotion: int  # bytes that L2 fetches at once
    params_offset: int = 0


@dataclass(frozen=True)
class Launch:
    """One kernel launch. `params` starts with an `Operands`, which the launcher fills in for each call."""

    kernel: Kernel
    params: bytes
    places: tuple[Place | None, Place | None, Place | None, Place]  # of the kernel's A, B, C and D
    scalar: DType
    scales: bool  # whether it applies the call's alpha and beta, or 1 and 0
    blocks: int
    threads: int
    shared_memory: int
    cluster: int = 1
    maps: tuple[TensorMap, ...] = ()

    @property
    def source(self) -> str:
        return self.kernel.source(len(self.params))


@dataclass(frozen=True)
class Schedule:
    launches: tuple[Launch, ...]
    workspace_size: int
    summary: tuple[str, ...]

    def describe(self) -> list[str]:
        return list(self.summary)
