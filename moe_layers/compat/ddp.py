"""Keeps `DistributedDataParallel` away from split experts, with no step left to the user."""

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from moe_layers.compat.registry import patches_of
from moe_layers.parallel.shard import split_parameters

PATCHES = patches_of("torch")


def _exempt_experts(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module" and child is not None:
        split = split_parameters(child)
        names = {path for path, p in child.named_parameters(remove_duplicate=False) if p in split}
        parent.parameters_to_ignore.update(names)


@PATCHES.permanent(essential=True)
def protect_experts_from_ddp() -> None:
    """DDP would give every rank the experts of rank 0, and average different experts' gradients.

    It reads the parameters to ignore from the root module, which a layer cannot reach. So a hook
    adds ours at the moment when the wrapper takes its module.
    """
    register_module_module_registration_hook(_exempt_experts)
