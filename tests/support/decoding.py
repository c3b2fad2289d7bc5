"""A run's model as `generate` opens it, in any host: the full pass, and the KV cache."""

import torch

from moe_recipes.infer.checkpoints import locate


def _opened(out):
    saved = locate(out)
    return saved.host.open_model(saved.checkpoint, saved.data, saved.recipe)


@torch.no_grad()
def logits(out, tokens):
    return _opened(out).module(tokens)


@torch.no_grad()
def cached_and_full(out, length):
    """The logits after a prompt of 21 tokens and after each later one, both ways."""
    model = _opened(out)
    tokens = torch.randint(4, 128, (1, length), generator=torch.Generator().manual_seed(0))
    full = model.module(tokens)[0, 20:]
    widths = []
    for module in model.module.modules():
        if type(module).__name__ == "MoE":
            module.register_forward_pre_hook(lambda _, x: widths.append(x[0][..., 0].numel()))
    next_logits = model.decoder(length)
    cached = torch.cat([next_logits(tokens[:, :end]) for end in range(21, length + 1)])
    assert widths[-1] == 1, "earlier tokens were computed again"
    return cached, full
