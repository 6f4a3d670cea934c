"""einfold's experts against transformers' own loop over them."""

from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers
from backends import on_torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from transformers.integrations.moe import use_experts_implementation

import einfold
from einfold.frontend.program import listeners
from einfold.integrations.transformers import experts_forward

einfold.integrations.transformers.register()
ROOT = Path(__file__).parents[2]
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
CONFIGS = {
    "mixtral": partial(transformers.MixtralConfig, num_local_experts=6, **SIZES),
    "qwen3": partial(transformers.Qwen3MoeConfig, num_experts=6, moe_intermediate_size=16, **SIZES),
    "gpt-oss": partial(transformers.GptOssConfig, num_local_experts=6, **SIZES),
}


@pytest.fixture
def grouped_steps():
    steps = []
    listeners.append(lambda program: steps.extend(step for step in program.steps if step.problem.grouping))
    yield steps
    listeners.pop()


def loss_and_gradients(model, words):
    model.zero_grad()
    loss = model(words, labels=words).loss
    loss.backward()
    return loss, {name: x.grad for name, x in model.named_parameters()}


@on_torch
@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_has_the_loss_and_gradients_of_the_eager_one(on, name, grouped_steps):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name](), experts_implementation="einfold")
    for parameter in model.to(on.device).parameters():  # biases start at zero
        nn.init.normal_(parameter, std=0.3)
    words = torch.randint(50, (2, 12), device=on.device)
    found = loss_and_gradients(model, words)
    assert len(grouped_steps) == 2 * 2 * 3 + 2 * 2 * (name == "gpt-oss")  # for each layer, projection and pass; biases
    model.set_experts_implementation("eager")
    torch.testing.assert_close(found, loss_and_gradients(model, words), rtol=1e-4, atol=1e-6)
    model.set_experts_implementation("einfold")
    assert torch.equal(loss_and_gradients(model, words)[0], found[0])


def experts_of(device, *, has_gate=True, has_bias=True, is_transposed=False, has_norm=False):
    """Five experts with small integers for weights, so that every sum is exact. Their forward pass is the reference."""

    @use_experts_implementation(has_gate=has_gate, has_bias=has_bias, is_transposed=is_transposed)
    class Experts(nn.Module):
        act_fn, up = staticmethod(torch.relu), "gate_up_proj" if has_gate else "up_proj"

        def __init__(self, config):
            super().__init__()
            for name, (n, k) in {self.up: (16 if has_gate else 8, 12), "down_proj": (12, 8)}.items():
                setattr(self, name, nn.Parameter(integers(5, *((k, n) if is_transposed else (n, k)))))
                setattr(self, f"{name}_bias", nn.Parameter(integers(5, n)) if has_bias else None)

        def _apply_post_expert_norm(self, rows, expert_ids):
            return rows * torch.arange(5, device=device)[expert_ids, None]

        def linear(self, name, expert, x):
            weight = getattr(self, name)[expert]
            product = x @ (weight if is_transposed else weight.T)
            return product + getattr(self, f"{name}_bias")[expert] if has_bias else product

        def forward(self, tokens, index, weights):
            total = 0
            for expert in range(5):
                inner = self.linear(self.up, expert, tokens)
                rows = self.linear("down_proj", expert, self._apply_gate(inner) if has_gate else self.act_fn(inner))
                total = total + rows * (expert if has_norm else 1) * (weights * (index == expert)).sum(1, keepdim=True)
            return total

    torch.manual_seed(0)
    experts = Experts(transformers.PreTrainedConfig(experts_implementation="eager")).to(device)
    experts.has_post_expert_norm = has_norm
    return experts


def integers(*shape):
    return torch.randint(-2, 3, shape).float()


def routed(device, tokens=9):
    """Expert 3 gets no token. 5 is the sentinel for an expert of another rank."""
    index = torch.tensor([0, 1, 2, 4, 5, -1])[torch.randint(6, (tokens, 3))].to(device)
    return integers(tokens, 12).to(device).requires_grad_(), index, integers(tokens, 3).to(device).requires_grad_()


def result_and_gradients(forward, experts, tokens, index, weights):
    result = forward(tokens, index, weights)
    cotangent = torch.arange(result.numel(), device=result.device).view_as(result) % 5 - 2.0
    return result, torch.autograd.grad(result, [tokens, weights, *experts.parameters()], cotangent)


def assert_same_as_the_loop(forward, experts, inputs):
    found, expected = (result_and_gradients(each, experts, *inputs) for each in (forward, experts))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@on_torch
@pytest.mark.parametrize("fuse_gather", [False, True])
@pytest.mark.parametrize(
    "kind", [{}, {"is_transposed": True}, {"has_bias": False}, {"has_gate": False, "has_norm": True}], ids=str
)
def test_each_kind_of_layer_with_sentinels_and_an_idle_expert(on, kind, fuse_gather):
    experts = experts_of(on.device, **kind)
    assert_same_as_the_loop(partial(experts_forward, experts, fuse_gather=fuse_gather), experts, routed(on.device))


@pytest.mark.parametrize("tokens", [0, 1])
def test_a_batch_of_one_token_or_none(tokens):
    experts = experts_of("cpu")
    assert_same_as_the_loop(partial(experts_forward, experts), experts, routed("cpu", tokens))


@on_torch
def test_new_routings_run_one_compiled_graph(on):
    experts, counter = experts_of(on.device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(partial(experts_forward, experts), backend=counter, fullgraph=True)
    for _ in range(3):
        assert_same_as_the_loop(compiled, experts, routed(on.device))
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("fuse_gather", [False, True])
def test_the_host_never_waits(fuse_gather):
    experts, inputs = experts_of("cuda"), routed("cuda")
    forward = partial(experts_forward, experts, fuse_gather=fuse_gather)
    expected = result_and_gradients(forward, experts, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = result_and_gradients(forward, experts, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_example_learns_as_the_eager_model_does(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = import_module("mixture_of_experts")
    ours, theirs = (example.main(["--steps", "10", "--implementation", name]) for name in ("einfold", "eager"))
    assert ours == pytest.approx(theirs, rel=5e-2 if example.DEVICE == "cuda" else 1e-3)
    assert ours[-1] < 0.8 * ours[0]
