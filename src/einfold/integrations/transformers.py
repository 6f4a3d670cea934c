"""einfold as an experts implementation of transformers.

Each token has `top_k` slots. The slots are sorted by expert, so that each projection is one grouped product. The host
never reads the routing, and nothing is added atomically.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from einfold.frontend.arguments import Groups
from einfold.functions import contract


def register() -> None:
    """Make "einfold" a value of transformers' `experts_implementation`."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register("einfold", experts_forward)


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, fuse_gather: bool = False
) -> Tensor:
    """The forward pass of a module of experts. A slot whose index names none of them adds nothing.

    With `fuse_gather`, the first product gathers the tokens in its loads, so no sorted copy of them is made or saved.
    """
    (tokens, top_k), count = top_k_index.shape, experts.down_proj.shape[0]
    routing = _route(top_k_index, count)
    up, token_of_row = "gate_up_proj" if experts.has_gate else "up_proj", routing.slot_of_row // top_k
    if fuse_gather:
        inner = _project(experts, up, hidden_states, routing.ends, token_of_row)
    else:
        inner = _project(experts, up, _take(hidden_states, token_of_row, routing.row_of_slot, top_k), routing.ends)
    inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    rows = _project(experts, "down_proj", inner, routing.ends)
    if getattr(experts, "has_post_expert_norm", False):  # older versions lack it
        rows = experts._apply_post_expert_norm(rows, routing.expert_of_row.clamp(max=count - 1).long())
    slots = torch.unflatten(_take(rows, routing.row_of_slot, routing.slot_of_row, 1), 0, (tokens, top_k))
    mixed: Tensor = contract("tsh,ts->th", slots, top_k_weights, out_dtype=slots.dtype)
    return mixed.to(hidden_states.dtype)


class _Routing(NamedTuple):
    """A row is a slot's place in the sorted order. Slots with no expert here come last, past the last end."""

    slot_of_row: Tensor
    row_of_slot: Tensor
    expert_of_row: Tensor
    ends: Tensor


def _route(top_k_index: Tensor, count: int) -> _Routing:
    device, key_type = top_k_index.device, torch.int16 if count < 2**14 else torch.int32  # fewer passes of a radix sort
    keys = top_k_index.flatten().clamp(-1, count).to(key_type) % (count + 1)
    expert_of_row, slot_of_row = keys.sort(stable=True)
    row_of_slot = torch.empty_like(slot_of_row).scatter_(0, slot_of_row, torch.arange(keys.shape[0], device=device))
    ends = torch.searchsorted(expert_of_row, torch.arange(count, dtype=key_type, device=device), right=True)
    return _Routing(slot_of_row, row_of_slot, expert_of_row, ends)


def _project(experts: Any, name: str, x: Tensor, ends: Tensor, rows: Tensor | None = None) -> Tensor:
    weight = getattr(experts, name)
    bias = getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else None
    if not torch.is_autocast_enabled(x.device.type):
        x = x.to(weight.dtype)
    subscripts = "tk,ekn->tn" if experts.is_transposed else "tk,enk->tn"
    projected: Tensor = contract(subscripts, x, weight, c=bias, groups=Groups("t", by="e", ends=ends, rows=rows))
    return projected


class _Take(torch.autograd.Function):
    """`x[index]`, where each row of x is taken `copies` times, and `inverse` lists where, row after row.

    The gradient is then a gather too. torch's own would be a scatter, which must sort or add atomically.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, index: Tensor, inverse: Tensor, copies: int) -> Tensor:
        return x.index_select(0, index)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, _, inverse, ctx.copies = inputs
        ctx.save_for_backward(inverse)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        parts = cotangent.index_select(0, *ctx.saved_tensors)
        return parts if ctx.copies == 1 else torch.unflatten(parts, 0, (-1, ctx.copies)).sum(1), None, None, None


def _take(x: Tensor, index: Tensor, inverse: Tensor, copies: int) -> Tensor:
    taken: Tensor = _Take.apply(x, index, inverse, copies)  # type: ignore[no-untyped-call]
    return taken
