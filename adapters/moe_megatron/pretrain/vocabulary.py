"""The embedding's padding rows, which stay out of the softmax.

As in the stock script, `--padded-vocab-size` is the number of logits that enter it.
"""

import argparse
import math
import warnings
from pathlib import Path
from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from moe_layers.checkpoint.weights import Weights
from moe_layers.convert.formats import megatron
from moe_layers.options import ALLOW_VARIABLE, ConfigError, allowed_changes

# The same for every tensor-parallel size, so that the model does not depend on it.
_MULTIPLE = 128


def _logits(args: argparse.Namespace) -> int:
    return int(max(args.padded_vocab_size or 0, args.vocab_size))


def embedding_rows(args: argparse.Namespace) -> int:
    """The rows of the embedding and of the output layer, padding included, for these `args`."""
    return -(-_logits(args) // _MULTIPLE) * _MULTIPLE


def keep_softmax_of(saved: Weights, args: argparse.Namespace) -> None:
    """Let a run resume with the softmax that it trained with, unless `args` give another.

    Args:
        saved: Its checkpoint. One of version 0.1 does not say, and had every row in its softmax.
        args: The script's arguments, which are changed.
    """
    before = saved.settings.get("padded_vocab_size") or saved.tensors[megatron.EMBEDDING].shape[0]
    args.padded_vocab_size = args.padded_vocab_size or min(before, embedding_rows(args))


def check_against_source(saved: Weights, args: argparse.Namespace, folder: Path) -> None:
    """Megatron would cut or extend the embedding of a model from transformers without a word.

    Args:
        saved: The checkpoint that the run loads.
        args: The script's arguments.
        folder: What the message calls the checkpoint.
    """
    before = saved.settings.get("vocab_size", args.vocab_size)
    if megatron.SOURCE_CONFIG not in saved.settings or before == args.vocab_size:
        return
    change = f"vocab_size is {args.vocab_size} here and {before} in {folder}"
    if args.vocab_size > before:
        warnings.warn(f"moe-layers: {change}: the new tokens' rows start at 0", stacklevel=1)
    elif "vocab_size" not in allowed_changes():
        raise ConfigError(
            f"{change}: use --vocab-size {before} (in a recipe, model.vocab_size). To drop the "
            f"last tokens on purpose, set {ALLOW_VARIABLE}=vocab_size"
        )


def mask_padding(model: Any, args: argparse.Namespace) -> None:
    """Give the padding rows a logit of -inf from now on.

    Args:
        model: This pipeline stage's model, wrapped or not.
        args: The script's arguments. `padded_vocab_size` is set, so that checkpoints record it.
    """
    args.padded_vocab_size = real = _logits(args)
    rows, rank = embedding_rows(args), parallel_state.get_tensor_model_parallel_rank()

    def mask(_layer: Any, _inputs: Any, outputs: tuple[Tensor, Any]) -> None:
        logits = outputs[0]
        first_row = 0 if logits.shape[-1] == rows else rank * logits.shape[-1]
        # Their gradient is their probability, 0. So autograd need not know, and nothing is copied.
        logits.data[..., max(real - first_row, 0) :] = -math.inf

    for name, module in model.named_modules():
        if real < rows and name.rpartition(".")[2] == "output_layer":
            module.register_forward_hook(mask)
