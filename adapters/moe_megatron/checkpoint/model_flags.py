"""The flags that `moe-layers convert`, `upcycle` and `inspect` print for a Megatron model.

The core runs this file alone, so it imports neither Megatron nor the rest of the adapter.
"""

import re

from moe_layers.checkpoint.weights import Weights
from moe_layers.config import MoEConfig
from moe_layers.convert.formats.megatron import (
    ARCHITECTURE,
    MEGATRONS_OWN,
    STOCK_NAMES,
    activation_of,
)
from moe_layers.options import as_text, flatten


def model_flags(weights: Weights) -> list[str]:
    """Translate a checkpoint's settings into flags.

    Args:
        weights: a Megatron model.

    Returns:
        The words with which either pretrain script builds it; none if it has no settings.
    """
    if not weights.settings:
        return []
    stock = {field: name for name, field in STOCK_NAMES.items()}
    words = ["--spec", "moe_megatron", "layer_spec"] if weights.layers else []
    for field, default in ARCHITECTURE.items():
        if (value := weights.settings.get(field, default)) == default:
            continue
        flag = "--" + stock.get(field, field).replace("_", "-")
        if field == "num_query_groups":
            words.append("--group-query-attention")
        if isinstance(value, bool):
            words.append(flag if value else "--disable-bias-linear")
        else:
            words += [flag, str(value).replace(" ", "")]
    if "sinkhorn" in str(weights.settings.get("moe_router_load_balancing_type")):
        words += ["--moe-router-load-balancing-type", "sinkhorn"]
    for config in list(weights.layers.values())[:1]:
        biased = weights.settings.get("add_bias_linear", True)
        implied = flatten(MoEConfig(1, 1, 1, 1, activation=activation_of(weights.settings)))
        implied |= {"bias": biased, "routing.bias": biased}
        for path, value in flatten(config).items():
            if path not in MEGATRONS_OWN and value != implied[path]:
                words += ["--moe-" + re.sub("[._]", "-", path), as_text(value)]
    return words
