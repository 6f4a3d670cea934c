"""The passes of a schedule for a GPU, as plain data: kernel launches and memsets."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from einfold.core.dtypes import DType
from einfold.core.problem import ROLES, Problem, Role
from einfold.core.values import quick_dataclass
from einfold.engines.protocol import Schedule

MAP_ALIGNMENT = 64

# The addresses that a kernel is given, in the order of `Operands`.
Pointer = Role | Literal["partials", "counters", "gate"]
POINTERS: tuple[Pointer, ...] = (*ROLES, "partials", "counters", "gate")
# A grouped product has no reduction, and its table and rows take those places.
GROUP_TABLE: Pointer = "partials"
ROWS: Pointer = "counters"


class Kernel(NamedTuple):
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


class Source(NamedTuple):
    """What an engine lists and compiles: a kernel, and the size that Python gives its parameters."""

    kernel: Kernel
    params_size: int

    @classmethod
    def of(cls, launch: "Launch") -> "Source":
        return cls(launch.kernel, len(launch.params))

    @property
    def text(self) -> str:
        return self.kernel.source(self.params_size)

    def __str__(self) -> str:
        return self.kernel.instantiation


class Place(NamedTuple):
    """Where a launch finds a tensor: so many bytes from one of the call's addresses."""

    base: Role | Literal["workspace", "runs", "rows"]
    offset: int = 0


Places = Mapping[Pointer, Place]

_CALLERS = {role: Place(role) for role in ROLES}


def callers_places(problem: Problem, swapped: bool = False) -> Places:
    """For a kernel that takes the caller's B as its A, if `swapped`."""
    places: Places = {role: place for role, place in _CALLERS.items() if getattr(problem, role)}
    return {**places, "a": _CALLERS["b"], "b": _CALLERS["a"]} if swapped else places


@quick_dataclass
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


class GivenEnds(NamedTuple):
    """Where the parameters hold the ends that the host has, as uint32, and how many."""

    params_offset: int
    groups: int


@quick_dataclass
class Launch:
    """One kernel launch. `params` starts with an `Operands`, which the launcher fills in for each call."""

    kernel: Kernel
    params: bytes
    places: Places
    scalar: DType
    scales: bool  # whether it applies the call's alpha and beta, or 1 and 0
    blocks: int
    threads: int
    shared_memory: int
    cluster: int = 1
    maps: tuple[TensorMap, ...] = ()
    gate_value: int = 0  # if it has a gate, the kernel does nothing unless the gate holds this
    given_ends: GivenEnds | None = None

    def behind(self, gate: Place, value: int) -> "Launch":
        """The launch that runs only if the gate holds this value."""
        places: Places = {**self.places, "gate": gate}
        grid = self.blocks, self.threads, self.shared_memory, self.cluster
        return Launch(self.kernel, self.params, places, self.scalar, self.scales, *grid, self.maps, value)

    @property
    def source(self) -> str:
        return self.kernel.source(len(self.params))


class Memset(NamedTuple):
    """Clears these bytes of the workspace."""

    offset: int
    size: int


Pass = Launch | Memset


def launches_of(schedule: Schedule[Any, Pass]) -> list[Launch]:
    return [each for each in schedule.passes if isinstance(each, Launch)]
