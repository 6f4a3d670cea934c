"""A call with its arrays described: everything that planning may depend on."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

from ..arrays import Array, Library, Operand, Spec, library_of
from .request import Request, byte_count
from .scalars import Scaling

MAX_OPERANDS = 4096


@dataclass(frozen=True)
class Call:
    request: Request
    operands: tuple[Operand, ...]
    c: Operand | None
    out: Operand | None
    buffer: Operand | None  # the caller's workspace
    workspace_limit: int | None
    scaling: Scaling
    torch_rules: bool
    out_overlaps: bool = False  # whether writing to `out` would change something still to be read

    @property
    def device(self) -> str:
        return self.operands[0].spec.device


def split_workspace(workspace: Any) -> tuple[int | None, Array]:
    """The `workspace` argument as a byte limit and a buffer, of which one at most is not None."""
    return (byte_count("workspace", workspace), None) if isinstance(workspace, Number) else (None, workspace)


def name_arrays(operands: Sequence[Array], c: Array, out: Array, buffer: Array) -> dict[str, Array]:
    """The arrays that are present, by the names that errors give them."""
    if not 1 <= len(operands) <= MAX_OPERANDS:
        raise ValueError(f"There must be from 1 to {MAX_OPERANDS} operands, not {len(operands)}.")
    extras = {name: array for name, array in (("c", c), ("out", out), ("workspace", buffer)) if array is not None}
    return {f"operand {index}": operand for index, operand in enumerate(operands)} | extras


def describe_call(request: Request, arrays: dict[str, Array | Spec], limit: int | None, scaling: Scaling) -> Call:
    """`arrays` are adopted ones, or Specs."""
    libraries: dict[str, Library] = {name: library_of(x) for name, x in arrays.items() if not isinstance(x, Spec)}
    described = {name: libraries[name].describe(x) if name in libraries else Operand(x) for name, x in arrays.items()}
    device = described["operand 0"].spec.device
    for name, operand in described.items():
        if operand.spec.device != device:
            raise ValueError(f"The devices differ: operand 0 is on {device} but {name} is on {operand.spec.device}.")
    torch_rules = device != "cpu"
    if libraries:
        first, library = next(iter(libraries.items()))
        for name, other in libraries.items():
            if other is not library:
                raise TypeError(
                    f"The libraries differ: {first} is from {library.name} but {name} is from {other.name}."
                )
        torch_rules = library.torch_rules
    c, out, buffer = (described.pop(name, None) for name in ("c", "out", "workspace"))
    return Call(request.checked(), tuple(described.values()), c, out, buffer, limit, scaling, torch_rules)
