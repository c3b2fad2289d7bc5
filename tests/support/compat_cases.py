"""What the tests of torch's patches run on every rank."""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

from moe_layers import Groups, MoE, MoEConfig, SparseAttention, layouts


def keeps_its_experts_under_ddp(skipped):
    os.environ["MOE_LAYERS_SKIP_PATCHES"] = skipped
    layer = MoE(MoEConfig(4, 4, 4), Groups.create(expert=2))
    before = layer.experts.w_in.detach().clone()
    DistributedDataParallel(layer)
    return torch.equal(layer.experts.w_in, before)


def what_is_lost(root, skipped):
    """What goes wrong with the other patches of torch, if they are `skipped`."""
    os.environ["MOE_LAYERS_SKIP_PATCHES"] = skipped
    layer, lost = MoE(MoEConfig(4, 4, 4), Groups.create(expert=2)), set()
    dcp.save(layer.state_dict(), checkpoint_id=root)
    if dcp.FileSystemReader(root).read_metadata().state_dict_metadata["experts.w_in"].size[0] != 4:
        lost.add("experts")
    wrapper = DistributedDataParallel(layer)
    state, lenient = get_model_state_dict(wrapper), StateDictOptions(strict=False)
    if set_model_state_dict(wrapper, state, options=lenient).unexpected_keys:
        lost.add("stamp")
    attention = SparseAttention(layouts.Dense(), 1, 32)
    attention.layout.fill_(dist.get_rank() == 0)
    DistributedDataParallel(torch.nn.ModuleList([attention, layer]))
    if not attention.layout.all():
        lost.add("layout")
    return lost
