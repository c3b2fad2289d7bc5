"""Opening a checkpoint that was saved with Transformer Engine (TE) without it, and the reverse.

TE fuses some norms into the next linear layer, which renames them. Its Adam, like Apex's, counts
steps in each parameter group, and torch's counts them for each parameter.
"""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from megatron.core import optimizer

from moe_layers.checkpoint.collectives import on_every_rank
from moe_layers.options import ConfigError

# A norm as a module of its own, and as a part of a linear layer.
_NORMS = (
    (".pre_mlp_layernorm.", ".mlp.linear_fc1.layer_norm_"),
    (".input_layernorm.", ".self_attention.linear_qkv.layer_norm_"),
    (".self_attention.q_layernorm.", ".self_attention.linear_q_up_proj.layer_norm_"),
    (".self_attention.kv_layernorm.", ".self_attention.linear_kv_up_proj.layer_norm_"),
)


def _saved_name(key: str, saved: Collection[str]) -> str:
    others = (key.replace(*names) for pair in _NORMS for names in (pair, pair[::-1]))
    return key if key in saved else next((other for other in others if other in saved), key)


def ask_for_saved_norms(shards: Iterable[Any], saved: Collection[str], folder: Path) -> None:
    """Give norms, and their optimizer state, the keys that the checkpoint has. All ranks call it.

    Args:
        shards: All that is to be loaded. Their keys are changed.
        saved: The checkpoint's keys.
        folder: What a message calls the checkpoint.
    """
    renamed = buckets = False
    for shard in shards:
        key = _saved_name(shard.key, saved)
        renamed, shard.key = renamed or key != shard.key, key
        buckets = buckets or ".dp_group_idx" in key
    anywhere = on_every_rank(lambda: (renamed, buckets))
    if all(map(any, zip(*anywhere, strict=True))):  # the weights lie in another order there
        raise ConfigError(
            f"{folder} holds the optimizer's flat buckets of another --transformer-impl: resume it "
            "as it was with --dist-ckpt-optim-fully-reshardable and save again, or add "
            "--no-load-optim"
        )


def step_of(saved: dict[str, Any]) -> Any:
    """Adam's step count in an inner optimizer's state, or None."""
    steps = [group.get("step") for group in saved["param_groups"]]
    steps.append(saved.get("state", {}).get("common_step"))
    # A count for each parameter wins: beside it, a group's is what an earlier resume left there.
    return next((one for one in reversed(steps) if one is not None), None)


def copy_step(saved: dict[str, Any], state: dict[str, Any]) -> None:
    """Put Adam's step count where this optimizer reads it, from wherever it was saved.

    Args:
        saved: An inner optimizer's state in the checkpoint.
        state: That of this run, which is about to be loaded. The distributed optimizer's has no
            "state", and reads the groups' count with either Adam.
    """
    if (step := step_of(saved)) is None:
        return
    if "state" in state and optimizer.USING_PYTORCH_OPTIMIZER:
        state["state"]["common_step"] = torch.tensor(float(step))
        return
    state.get("state", {}).pop("common_step", None)
    for group in state["param_groups"]:
        group["step"] = int(step)


def load_weights(module: torch.nn.Module, loaded: dict[str, Any]) -> None:
    """`module.load_state_dict(loaded)`. TE's modules have extra states that are never saved."""
    own = {key: value for key, value in module.state_dict().items() if key.endswith("_extra_state")}
    module.load_state_dict(own | loaded)
