"""Gathering rows of a tensor, and its transpose, the scatter-add. A row that is out of range reads as zeros.

torch's own pair would stop the GPU at such a row, and adds atomically, so that the bits change from run to run.
"""

from typing import Any

import torch
from torch import Tensor

from einfold.arrays.torch_private import outside_dynamo

from .operation import UNMAPPABLE_GROUPS

_STRAY_ROWS_IN_A_BAG = 256


def gather(x: Tensor, axis: int, rows: Tensor) -> Tensor:
    return _along(axis, x, rows, None)


def scatter_add(x: Tensor, axis: int, rows: Tensor, extent: int) -> Tensor:
    """16-bit types are summed in float32."""
    return _along(axis, x, rows, extent)


def _along(axis: int, x: Tensor, rows: Tensor, extent: int | None) -> Tensor:
    moved: Tensor = _Rows.apply(x.movedim(axis, 0), rows, extent)  # type: ignore[no-untyped-call]
    return moved.movedim(0, axis)


class _Rows(torch.autograd.Function):
    """Along the first mode: a scatter-add into `extent` rows, or with None a gather."""

    @staticmethod
    def forward(x: Tensor, rows: Tensor, extent: int | None) -> Tensor:
        if not x.numel() or not rows.shape[0]:
            return x.new_zeros(rows.shape[0] if extent is None else extent, *x.shape[1:])
        return _gathered(x, rows) if extent is None else _scattered(x, rows, extent)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, rows, ctx.extent = inputs
        ctx.transposed_extent = x.shape[0] if ctx.extent is None else None
        ctx.save_for_backward(rows)
        ctx.save_for_forward(rows)

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return _along(0, cotangent, ctx.saved_tensors[0], ctx.transposed_extent), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _along(0, tangent, ctx.saved_tensors[0], ctx.extent)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], x: Tensor, rows: Tensor, extent: int | None) -> tuple[Tensor, int]:
        if axes[1] is not None:
            raise ValueError(UNMAPPABLE_GROUPS)
        return _along(0, x.movedim(axes[0], 1), rows, extent), 1


def _gathered(x: Tensor, rows: Tensor) -> Tensor:
    clamped = rows.clamp(0, x.shape[0] - 1)
    return torch.where((clamped == rows).view(-1, *[1] * (x.ndim - 1)), x.index_select(0, clamped), 0)


def _scattered(x: Tensor, rows: Tensor, extent: int) -> Tensor:
    """Sorted by their targets, the rows are the bags of an embedding, each of which torch sums in order."""
    if x.is_complex():
        return torch.complex(_scattered(x.real, rows, extent), _scattered(x.imag, rows, extent))
    count = rows.shape[0]
    # Rows that are out of range go to bags past the end. One bag for them all would be one long serial sum.
    strays = extent + torch.arange(count, device=rows.device) // _STRAY_ROWS_IN_A_BAG
    targets, order = torch.where((rows >= 0) & (rows < extent), rows, strays).sort(stable=True)
    bags = torch.arange(extent + count // _STRAY_ROWS_IN_A_BAG + 1, device=rows.device)
    table = x.reshape(count, -1).contiguous()
    sums = torch.nn.functional.embedding_bag(order, table, torch.searchsorted(targets, bags), mode="sum")
    return sums[:extent].view(extent, *x.shape[1:])
