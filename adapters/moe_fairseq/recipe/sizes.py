"""The parameters of the model that a command line describes, built on the meta device."""

from types import SimpleNamespace
from typing import Any

import torch
from fairseq import models, options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from moe_fairseq.recipe.datasets import numbers
from moe_recipes.hosts import Weight


def weights_of(arguments: list[str], vocab_size: int) -> list[Weight]:
    """Return the parameters for these `arguments` of `fairseq-train` and this dictionary size."""
    args = options.parse_args_and_arch(options.get_training_parser(), arguments)
    cfg = convert_namespace_to_omegaconf(args)
    dictionary: Any = numbers(vocab_size)
    task = SimpleNamespace(source_dictionary=dictionary, target_dictionary=dictionary)
    with torch.device("meta"):
        model = models.build_model(cfg.model, task)
    return [
        Weight(weight.numel(), None, "expert" if ".moe_layer.experts." in name else None)
        for name, weight in model.named_parameters()
        if weight.requires_grad  # the encoder keeps unused shadows of its weights
    ]
