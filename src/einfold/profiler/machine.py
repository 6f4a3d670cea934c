"""What the harness needs of the machine that it runs on."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from numpy.typing import ArrayLike

from einfold.arrays import Array, Operand
from einfold.core.dtypes import DType
from einfold.core.problem import Activation
from einfold.testing import Run
from einfold.testing.timer import Key

from .case import Case, Inputs
from .pair_loop import Operands
from .sparse_case import AnyCase, SparseCase


class Machine(Protocol):
    """A device, and the array library that holds the tensors there."""

    device: str  # as --device spells it
    name: str

    @property
    def peer_names(self) -> tuple[str, ...]: ...

    def peer_names_for(self, cases: Sequence[AnyCase]) -> tuple[str, ...]:
        """`peer_names` unless all the cases are block-sparse, and the peers that only some kinds of case have."""

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array: ...

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> Array: ...

    def indices(self, values: ArrayLike) -> Array:
        """As int32."""

    def laid_out(self, operand: Operand, value: float) -> Array:
        """A tensor with the operand's strides and alignment. Its memory, gaps included, holds the value."""

    def convert(self, values: Array, dtype: DType) -> Array: ...

    def einsum(self, equation: str, *operands: Array) -> Array:
        """The array library's own."""

    def activate(self, activation: Activation, values: Array) -> Array: ...

    def peers(self, case: Case, inputs: Inputs) -> dict[str, Run]:
        """For each installed peer, a run that fills `inputs.out` or makes a new contiguous result."""

    def sparse_peers(self, case: SparseCase, operands: Operands) -> dict[str, Run]:
        """For each installed peer, a run that makes new contiguous blocks."""

    def time(self, runs: Mapping[Key, Run], repeats: int | None = None) -> dict[Key, float]:
        """The median seconds of each run."""

    def floor_seconds(self, case: AnyCase) -> float: ...

    def free_bytes(self) -> int: ...
