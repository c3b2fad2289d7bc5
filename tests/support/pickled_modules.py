"""Usage: pickled_modules.py FILE. Saves whole modules, their inputs and their results."""

import sys

import torch

from moe_layers import (
    Capacity,
    Exchange,
    Losses,
    MoE,
    MoEConfig,
    Noise,
    Routing,
    Shared,
    SparseAttention,
    layouts,
)


def results(module, inputs):
    """Of one training step, with the random numbers of a fixed seed."""
    torch.manual_seed(1)
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    output = module(*inputs)
    found = (
        {"y": output.hidden, "loss": output.aux_loss} if isinstance(module, MoE) else {"y": output}
    )
    sum(value.square().sum() for value in found.values()).backward()
    found |= {f"input {at}": x.grad for at, x in enumerate(inputs) if x.requires_grad}
    found |= {name: weight.grad for name, weight in module.named_parameters()}
    module.zero_grad()
    return {name: value.detach() for name, value in found.items()}


def cases():
    steered = MoEConfig(
        8, 6, 8, 3, bias=True, activation="geglu",
        routing=Routing(
            score="sigmoid", scale=2.5, groups=4, top_groups=2, balancing_bias=True, bias=True
        ),
        losses=Losses(sequence=0.1, global_batch=0.1, z=0.01),
        capacity=Capacity(0.8, overflow="score"),
        shared=Shared(hidden_dim=4, gate="sigmoid"),
        exchange=Exchange(chunks=2),
    )  # fmt: skip
    noisy = MoEConfig(
        8, 6, 4, 2, activation="relu", dropout=0.1,
        routing=Routing(score="cosine", cosine_dim=3),
        noise=Noise(jitter=0.1, logits=0.3, second_expert="random", output_masking=0.2),
        losses=Losses(load_importance=0.1),
        shared=Shared(hidden_dim=4, gate="residual"),
    )  # fmt: skip
    for name, config in (("steered", steered), ("noisy", noisy)):
        yield name, MoE(config), [torch.randn(2, 9, 8), torch.rand(2, 9) < 0.2]
    for name, layout in (
        ("bigbird", layouts.BigBird(block=16, different_layout_per_head=True, seed=3)),
        ("custom", layouts.Custom(torch.eye(6, dtype=torch.bool), block=16)),
    ):
        attention = SparseAttention(layout, 2, 96, causal=True, scale=0.3)
        yield name, attention, [torch.randn(1, heads, 90, 4) for heads in (2, 1, 1)]


if __name__ == "__main__":
    torch.manual_seed(0)
    # Each has run before it is saved, so that whatever it keeps from a call is saved too.
    saved = {name: (module, inputs, results(module, inputs)) for name, module, inputs in cases()}
    torch.save(saved, sys.argv[1])
