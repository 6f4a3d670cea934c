"""Trains a small Qwen3 mixture of experts from transformers, with einfold as its experts implementation.

    python examples/mixture_of_experts.py [--steps 60] [--implementation einfold]

The model starts from random weights, and learns to count in steps of 1 to 4. A GPU runs it under autocast, in bfloat16.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import einfold

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDS, LENGTH, BATCH = 64, 32, 16


def build(implementation):
    config = Qwen3MoeConfig(
        vocab_size=WORDS,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        output_router_logits=True,  # adds the loss that balances the experts
    )
    return AutoModelForCausalLM.from_config(config, experts_implementation=implementation).to(DEVICE)


def counting():
    starts, strides = torch.randint(WORDS, (BATCH, 1)), torch.randint(1, 5, (BATCH, 1))
    return ((starts + strides * torch.arange(LENGTH)) % WORDS).to(DEVICE)


def main(arguments=None):
    """Returns each step's loss."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--implementation", choices=["einfold", "grouped_mm", "eager"], default="einfold")
    options = parser.parse_args(arguments)

    einfold.integrations.transformers.register()
    torch.manual_seed(0)
    model, losses = build(options.implementation), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for step in range(1, options.steps + 1):
        words = counting()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = model(words, labels=words).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step in (1, options.steps) or step % 10 == 0:
            print(f"step {step:3} on {DEVICE}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    main()
