"""The flags that `moe-layers convert`, `upcycle` and `inspect` print for a fairseq model.

The core runs this file alone, so it imports neither fairseq nor the rest of the adapter.
"""

import re

from moe_layers.checkpoint.weights import Weights

_OF_THE_MODEL = (
    r"arch|activation_fn|share_\w+_embed(dings)?|decoder_output_dim|sparse_attention.*"
    r"|(\w+coder_)?moe_(?!metrics|gradients|gate_loss|\w+_parallel_size).*"
    r"|(en|de)coder_(layers|(ffn_)?embed_dim|attention_heads|normalize_before|learned_pos)"
    r"|layernorm_embedding|no_(scale_embedding|token_positional_embeddings|decoder_final_norm)"
)


def model_flags(weights: Weights) -> list[str]:
    """Translate a checkpoint's settings into flags.

    Args:
        weights: a fairseq model.

    Returns:
        The words with which `fairseq-train` builds it.
    """
    words = ["--criterion", "moe_cross_entropy"] if weights.layers else []
    for name, value in weights.settings.items():
        inputs = name == "decoder_input_dim" and "_lm" in weights.settings.get("arch", "")
        if (inputs or re.fullmatch(_OF_THE_MODEL, name)) and value not in (None, False):
            words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return words
