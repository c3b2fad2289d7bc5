"""Keeps `DistributedDataParallel` away from split experts, with no step left to the user.

It would overwrite every rank's experts with rank 0's, and then average different experts'
gradients. Its list of exceptions is read from the root module, which a layer cannot reach. So we
add to that list at the moment when the wrapper takes its module.
"""

import functools

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from moe_layers.parallel.shard import split_parameters


def _exempt_experts(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module" and child is not None:
        split = split_parameters(child)
        names = {path for path, p in child.named_parameters(remove_duplicate=False) if p in split}
        parent.parameters_to_ignore.update(names)


@functools.cache
def protect_experts_from_ddp() -> None:
    register_module_module_registration_hook(_exempt_experts)
