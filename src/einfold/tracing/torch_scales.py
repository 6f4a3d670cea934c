"""A Scale's values spread over the indices that they stand for, and the transpose of that, in torch's own operators."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from einfold.core.problem import Labels


def spread(values: Tensor, labels: Labels, blocks: Mapping[str, int], term: Labels, shape: Sequence[Any]) -> Tensor:
    """As an array that broadcasts against a tensor with the labels `term` and this shape."""
    axes = [term.index(label) for label in labels]
    for own, (label, axis) in enumerate(zip(labels, axes, strict=True)):
        if blocks.get(label, 1) > 1 and values.shape[own] != 1:
            values = values.repeat_interleave(blocks[label], own).narrow(own, 0, shape[axis])
    values = values.permute(sorted(range(len(axes)), key=axes.__getitem__))
    return values[tuple(slice(None) if axis in axes else None for axis in range(len(term)))]


def block_sums(x: Tensor, term: Labels, labels: Labels, blocks: Mapping[str, int], counts: Sequence[Any]) -> Tensor:
    """Sums x, whose labels are `term`, to the shape `counts` of the Scale's values."""
    axes = [term.index(label) for label in labels]
    others = [axis for axis in range(len(term)) if axis not in axes]
    x = x.permute([*axes, *others])
    if others:
        x = x.sum(tuple(range(len(axes), len(term))))
    for axis, (label, count) in enumerate(zip(labels, counts, strict=True)):
        if count == 1:  # its block may be far longer than the label
            x = x.sum(axis, keepdim=True)
        elif (length := blocks.get(label, 1)) > 1:
            whole = torch.nn.functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [0, count * length - x.shape[axis]])
            x = whole.reshape(*x.shape[:axis], count, length, *x.shape[axis + 1 :]).sum(axis + 1)
    return x
