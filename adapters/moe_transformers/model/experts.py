"""`experts_implementation="moe_layers"`: `functional.experts` on a module's own parameters."""

from typing import Any

import torch
from torch import Tensor

from moe_layers import functional
from moe_transformers.model.activations import activation_of


def run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """As `ExpertsInterface` calls it: [tokens, width], and [tokens, k] twice."""
    activation, glu = activation_of(module)
    weights = _weights_of(module)

    def run(x: Tensor, experts: Tensor, scores: Tensor) -> Tensor:
        return functional.experts(x, experts, scores, **weights, activation=activation, glu=glu)

    if not module.has_post_expert_norm:
        return run(hidden_states, top_k_index, top_k_weights).to(hidden_states.dtype)
    # The norm stands between an expert and its score, so each choice goes in as a token.
    choices, count = top_k_index.reshape(-1, 1), len(weights["w_out"])
    rows = hidden_states.repeat_interleave(top_k_index.shape[1], 0)
    rows = run(rows, choices, torch.ones_like(choices, dtype=top_k_weights.dtype))
    rows = module._apply_post_expert_norm(rows, choices[:, 0].clamp(max=count - 1))
    scores = top_k_weights.masked_fill(top_k_index >= count, 0)
    return (rows.unflatten(0, scores.shape) * scores[..., None]).sum(1).to(hidden_states.dtype)


def _weights_of(module: Any) -> dict[str, Any]:
    """Each is read once, since PEFT adds its update at every read."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    weights = {"w_in": getattr(module, first), "w_out": module.down_proj}
    if module.is_transposed:
        weights = {name: weight.mT for name, weight in weights.items()}
    if module.has_bias:
        weights |= {"b_in": getattr(module, f"{first}_bias"), "b_out": module.down_proj_bias}
    if module.has_gate and not module.is_concatenated:
        for name in weights.keys() & {"w_in", "b_in"}:
            weights[name] = weights[name].unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
    return weights
