"""A schedule: the kernel launches that carry out one problem, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..dtypes import DType
from ..problem import ROLES, Problem, Role

_GATE_VALUE = slice(92, 96)  # in Operands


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


Places = Mapping[Role, Place]


def callers_places(problem: Problem) -> Places:
    return {role: Place(role) for role in ROLES if problem.element(role)}


@dataclass(frozen=True)
class TensorMap:
    """A five-dimensional TMA map, and where it goes in the parameters."""

    place: Place
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of dimensions 1 to 4
    box: tuple[int, ...]
    swizzle: int  # the width in bytes; 16 is no swizzle
    promotion: int  # bytes that L2 fetches at once
    params_offset: int = 0
    element_size: int = 2  # 1 or 2 is copied as it is; 4 is an f32 that TMA rounds to TF32


@dataclass(frozen=True)
class Launch:
    """One kernel launch. `params` starts with an `Operands`, which the launcher fills in for each call."""

    kernel: Kernel
    params: bytes
    places: Places  # of the kernel's own tensors
    scalar: DType
    scales: bool  # whether it applies the call's alpha and beta, or 1 and 0
    blocks: int
    threads: int
    shared_memory: int
    cluster: int = 1
    maps: tuple[TensorMap, ...] = ()
    gate: Place | None = None  # of the word that decides, on the device, whether the kernel does anything

    def behind(self, gate: Place, value: int) -> "Launch":
        """The launch that runs only if the gate holds this value."""
        params = bytearray(self.params)
        params[_GATE_VALUE] = value.to_bytes(4, "little")
        return replace(self, params=bytes(params), gate=gate)

    def moving(self, old: Place, new: Place) -> "Launch":
        return replace(self, places={role: new if place == old else place for role, place in self.places.items()})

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
