"""What the tests of torch's patches run on every rank."""

import os

import torch
from torch.nn.parallel import DistributedDataParallel

from moe_layers import Groups, MoE, MoEConfig


def keeps_its_experts_under_ddp(skipped):
    os.environ["MOE_LAYERS_SKIP_PATCHES"] = skipped
    layer = MoE(MoEConfig(4, 4, 4), Groups.create(expert=2))
    before = layer.experts.w_in.detach().clone()
    DistributedDataParallel(layer)
    return torch.equal(layer.experts.w_in, before)
