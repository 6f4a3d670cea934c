"""Where a grouped operation's runs lie, in torch's own operators. The host reads nothing from the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from einfold.core.problem import Labels

from .operation import Operation
from .torch_rows import gather


def varies_by_group(operation: Operation, shape: Sequence[Any], runs: Tensor) -> bool:
    """Whether a c of this shape has a slice for each group, even if there is only one."""
    label, output = operation.request.groups[0], operation.output
    return len(shape) > len(output) and bool(shape[0] == runs.shape[0] and shape[1 + output.index(label)] == 1)


def by_row(operation: Operation, x: Tensor, runs: Tensor, extent: Any) -> Tensor:
    """x has a slice for each group. Each index of the kept label gets its group's, or zeros past the last end."""
    axis = operation.output.index(operation.request.groups[0])
    ends = _ends(operation, runs, extent, x.device)
    groups = torch.searchsorted(ends, torch.arange(extent, device=x.device), right=True)
    return gather(x.squeeze(1 + axis), 0, groups).movedim(0, axis)


def reached(operation: Operation, term: Labels, runs: Tensor, extent: Any, device: torch.device) -> Tensor:
    """A mask for a tensor with these labels: false past the last end, or for an empty group."""
    label, by, _ = operation.request.groups
    ends = torch.nn.functional.pad(_ends(operation, runs, extent, device), [1, 0])
    if by in term:
        return _along(by, term, ends[1:] > ends[:-1])
    return _along(label, term, torch.arange(extent, device=device) < ends[-1])


def reached_by_rows(operation: Operation, term: Labels, runs: Tensor, rows: Tensor, count: Any) -> Tensor:
    """The same for the operand that the rows index, which has `count` of them: false for those that no run reads."""
    label = operation.request.groups[0]
    is_read = reached(operation, (label,), runs, rows.shape[0], rows.device) & (rows >= 0) & (rows < count)
    marks = is_read.new_zeros(count + 1).scatter(0, torch.where(is_read, rows.long(), count), True)
    return _along(label, term, marks[:count])


def _along(label: str, term: Labels, vector: Tensor) -> Tensor:
    return vector[tuple(slice(None) if each == label else None for each in term)]


def _ends(operation: Operation, runs: Tensor, extent: Any, device: torch.device) -> Tensor:
    """Clamped as the kernels clamp them."""
    runs = runs.long().clamp(0, extent).to(device, non_blocking=True)
    _, _, are_sizes = operation.request.groups
    return runs.cumsum(0).clamp(max=extent) if are_sizes else runs.cummax(0).values
