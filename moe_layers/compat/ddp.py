"""Keeps `DistributedDataParallel` away from split experts, with no step left to the user."""

from itertools import chain
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from moe_layers.compat.registry import patches_of
from moe_layers.options import ConfigError
from moe_layers.parallel.groups import size_of
from moe_layers.parallel.shard import ShardedModule, split_tensors

PATCHES = patches_of("torch")


def _exempt_experts(parent: Any, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if isinstance(parent, DistributedDataParallel) and name == "module":
        split, every = split_tensors(child), {"remove_duplicate": False}
        named = chain(child.named_parameters(**every), child.named_buffers(**every))  # type: ignore[arg-type]
        paths = [path for path, tensor in named if tensor in split]
        # DDP's reducer names a parameter of the root, as `replicate` has them, with a leading dot.
        parent.parameters_to_ignore.update(paths, (f".{path}" for path in paths if "." not in path))
        # What DDP does for the rest. A user's LoRA factors may differ from replica to replica.
        for tensor, shard in split.items():
            if size_of(shard.groups.replica) > 1:
                dist.broadcast(tensor.detach(), group=shard.groups.replica, group_src=0)
    elif name == "_fsdp_wrapped_module" and _has_flattened_experts(child, parent._ignored_params):
        raise ConfigError(
            "FullyShardedDataParallel would mix the experts of different ranks: "
            "use moe_layers.fully_shard(module, groups)"
        )


def _has_flattened_experts(model: nn.Module, ignored: set[nn.Parameter]) -> bool:
    split = (m for m in model.modules() if isinstance(m, ShardedModule) and m.groups.splits_experts)
    return any(experts.w_in not in ignored or experts.w_out not in ignored for experts in split)


def _share_layouts(parent: Any, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module" and child is not None:
        ours: list[Any] = [one for one in child.modules() if hasattr(type(one), "_plain_state")]
        for stored in (stored for module in ours for stored in module._plain_state.values()):
            stored.broadcast(parent.process_group)


@PATCHES.permanent()
def attention_layouts_under_ddp() -> None:
    """DDP starts all ranks with rank 0's buffers, and an attention layout is no buffer."""
    register_module_module_registration_hook(_share_layouts)


@PATCHES.permanent(essential=True)
def protect_experts_from_ddp() -> None:
    """DDP would give every rank the experts of rank 0, and average different experts' gradients.

    It reads the parameters to ignore from the root module, which a layer cannot reach. So a hook
    adds ours at the moment when the wrapper takes its module. It refuses FSDP1 in the same way.
    """
    register_module_module_registration_hook(_exempt_experts)
