"""The parameters of the model that a command line describes, built on the meta device."""

import re

import torch

from moe_megatron.pretrain import arguments, setup
from moe_recipes.hosts import Weight


def weights_of(flags: list[str]) -> list[Weight]:
    """Return the parameters for these `flags` of `moe_megatron.pretrain`, on one process."""
    args = arguments.parse([*flags, "--no-perform-initialization"])
    config = arguments.transformer_config(args)
    setup.start_ranks(config)
    with torch.device("meta"):
        model = setup.build_gpt(args, config)
    copied = bool(model.share_embeddings_and_output_weights or config.mtp_num_layers)
    weights = []
    for name, weight in model.named_parameters():
        layer = re.search(r"\.layers\.(\d+)\.", name)
        first = config.num_layers if name.startswith("mtp.") else 0
        # Megatron marks these only while it initialises them.
        by_tensor = re.search(r"(linear_\w+|eh_proj|word_embeddings|output_layer)\.weight$", name)
        weights.append(
            Weight(
                weight.numel(),
                first + int(layer[1]) if layer else None,
                "expert" if ".moe.experts." in name else "tensor" if by_tensor else None,
                last_stage=not name.startswith("embedding."),
                tied="word_embeddings" in name and copied,
            )
        )
    return weights
