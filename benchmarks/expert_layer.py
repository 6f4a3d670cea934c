"""Times an expert layer of transformers, forward and backward, with einfold and with its own grouped_mm.

    python benchmarks/expert_layer.py
    python benchmarks/expert_layer.py --experts 8 --top-k 2 --hidden 128 --intermediate 64 --tokens 256  # for a CPU

The default sizes are Qwen3-30B-A3B's. "einfold, rows" gathers the tokens in the first product's loads, where "einfold"
copies them with index_select. A difference is the largest one from grouped_mm, over the tensor's largest magnitude.
"""

import argparse
from functools import partial
from statistics import median
from time import perf_counter

import torch
from transformers import Qwen3MoeConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from einfold.integrations.transformers import experts_forward

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PEER = "grouped_mm"
CONTESTANTS = {
    PEER: ALL_EXPERTS_FUNCTIONS[PEER],
    "einfold": experts_forward,
    "einfold, rows": partial(experts_forward, fuse_gather=True),
}


class HostEvent:
    """Stands in for a CUDA event on the CPU."""

    def record(self):
        self.seconds = perf_counter()

    def elapsed_time(self, end):
        return (end.seconds - self.seconds) * 1e3


def mark():
    event = torch.cuda.Event(enable_timing=True) if DEVICE == "cuda" else HostEvent()
    event.record()
    return event


class Layer:
    def __init__(self, options):
        dtype, sizes = getattr(torch, options.dtype), (options.tokens, options.hidden)
        config = Qwen3MoeConfig(
            num_experts=options.experts, hidden_size=options.hidden, moe_intermediate_size=options.intermediate
        )
        with torch.device(DEVICE):
            self.experts = Qwen3MoeExperts(config).to(dtype)
            self.tokens, self.cotangent = torch.randn(sizes, dtype=dtype), torch.randn(sizes, dtype=dtype)
            logits = torch.randn(options.tokens, options.experts) + options.skew * torch.randn(options.experts)
        for weight in self.experts.parameters():
            torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
        scores, self.index = logits.topk(options.top_k)
        self.weights = scores.softmax(-1).to(dtype)
        self.leaves = {"tokens": self.tokens.requires_grad_(), "routing weights": self.weights.requires_grad_()}
        self.leaves |= self.experts.named_parameters()

    def step(self, forward):
        """The result and the gradients by name, and the events before, between and after the two passes."""
        start = mark()
        result = forward(self.experts, self.tokens, self.index, self.weights)
        middle = mark()
        # Not `grad`: a gradient that is laid out unlike its parameter costs training a copy.
        result.backward(self.cotangent)
        events = start, middle, mark()
        found = {"result": result.detach()} | {name: leaf.grad for name, leaf in self.leaves.items()}
        for leaf in self.leaves.values():
            leaf.grad = None
        return found, events


def difference(found, expected):
    return ((found - expected).abs().max().float() / expected.abs().max().float()).item()


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = {"experts": 128, "top-k": 8, "hidden": 2048, "intermediate": 768, "tokens": 4096, "rounds": 30}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--skew", type=float, default=0.0, help="how far the experts' popularity varies, in logits")
    parser.add_argument("--no-rows", action="store_true", help='leave out "einfold, rows"')
    options = parser.parse_args(arguments)
    if min(getattr(options, name.replace("-", "_")) for name in sizes) < 1 or options.top_k > options.experts:
        parser.error("The sizes and --rounds must be at least 1, and --top-k at most --experts.")
    return options


def main(arguments=None):
    options = parse(arguments)
    torch.manual_seed(0)
    layer, contestants = Layer(options), dict(CONTESTANTS)
    if options.no_rows:
        del contestants["einfold, rows"]

    expected, differences = layer.step(contestants[PEER])[0], {}
    for name, forward in contestants.items():  # which also compiles the kernels
        differences[name] = {key: difference(x, expected[key]) for key, x in layer.step(forward)[0].items()}
    events = {name: [] for name in contestants}
    for _ in range(options.rounds):
        for name, forward in contestants.items():
            events[name].append(layer.step(forward)[1])
    if DEVICE == "cuda":
        torch.cuda.synchronize()

    def milliseconds(name, first, last):
        return median(marks[first].elapsed_time(marks[last]) for marks in events[name])

    print(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, medians of {options.rounds} rounds, in ms")
    print(f"{'':14}{'forward':>9}{'backward':>10}{'both':>9}{'speed-up':>10}  largest difference")
    for name, found in differences.items():
        forward, backward, both = (milliseconds(name, *span) for span in [(0, 1), (1, 2), (0, 2)])
        worst = max(found, key=lambda key: (found[key] != found[key], found[key]))  # a NaN is the worst
        note = "" if name == PEER else f"  {found[worst]:.1e} ({worst})"
        print(f"{name:14}{forward:9.3f}{backward:10.3f}{both:9.3f}{milliseconds(PEER, 0, 2) / both:10.2f}{note}")


if __name__ == "__main__":
    main()
