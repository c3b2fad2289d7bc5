"""Configs that between them use every routing option."""

from moe_layers import Capacity, Losses, MoEConfig, Noise, Routing, Shared


def config(top_k=3, **options):
    return MoEConfig(12, 8, 8, top_k, **options)


DETERMINISTIC = {
    "steered": config(
        routing=Routing(score="sigmoid", scale=2.5, groups=4, top_groups=2, balancing_bias=True),
        losses=Losses(sequence=0.1, z=0.01),
        shared=Shared(hidden_dim=10, gate="sigmoid"),
    ),
    "cosine": config(
        routing=Routing(score="cosine", cosine_dim=5, weigh="input", bias=True),
        capacity=Capacity(0.7, overflow="batch_priority", rounding="per_choice"),
        bias=True,
    ),
    "residual": config(
        routing=Routing(score="softmax_after_top_k", renormalize_after_drop=True),
        losses=Losses(counting="first"),
        capacity=Capacity(0.7, overflow="score", eval_fraction=0.2, minimum=2),
        shared=Shared(hidden_dim=10, gate="residual"),
        activation="gelu",
        bias=True,
    ),
}
RANDOM = {
    "noisy": config(
        noise=Noise(jitter=0.1, logits=0.3, second_expert="random", output_masking=0.2),
        losses=Losses(load_importance=0.1),
        capacity=Capacity(0.6, overflow="choice"),
    ),
    "sampled": config(
        noise=Noise(first_expert="sampled", second_expert="sampled"),
        routing=Routing(groups=2, weigh="input"),
        losses=Losses(global_batch=0.1),
        capacity=Capacity(0.7, overflow="random"),
        shared=Shared(hidden_dim=4),
    ),
}
EVERY = DETERMINISTIC | RANDOM
