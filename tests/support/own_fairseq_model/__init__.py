"""A user's `--user-dir`: a model of their own that holds `MoE`. It never imports the plugin."""

from dataclasses import dataclass

import torch.distributed as dist
from fairseq.dataclass import FairseqDataclass
from fairseq.models import BaseFairseqModel, register_model
from fairseq.modules.checkpoint_activations import checkpoint_wrapper
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as of_torch

from moe_layers import Groups, Losses, MoE, MoEConfig, Routing


class Block(nn.Module):
    def __init__(self, config, groups):
        super().__init__()
        self.norm, self.mixture = nn.LayerNorm(8), MoE(config, groups)

    def forward(self, x, padding):
        hidden = self.mixture(self.norm(x), padding)[0]
        hidden += x
        return hidden


def _around_the_layer(block):
    checkpoint_wrapper(block.mixture)
    return block


WRAPPERS = [
    checkpoint_wrapper,
    lambda block: checkpoint_wrapper(block, offload_to_cpu=True),
    _around_the_layer,
    lambda block: checkpoint_wrapper(_around_the_layer(block)),
    lambda block: of_torch.checkpoint_wrapper(block, of_torch.CheckpointImpl.NO_REENTRANT),
    lambda block: of_torch.checkpoint_wrapper(checkpoint_wrapper(block)),
]


def _strided():
    """On four ranks. Neighbours are replicas, where `Groups.create` has them split the experts."""
    expert = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
    replica = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])[0]
    return Groups(world=dist.group.WORLD, data=dist.group.WORLD, expert=expert, replica=replica)


GROUPS = {
    "none": lambda: None,
    "strided": _strided,
    "incomplete": lambda: Groups(world=dist.group.WORLD, expert=dist.group.WORLD),
    "expert2": lambda: Groups.create(2),
    "expert4": lambda: Groups.create(4),
    "tensor2": lambda: Groups.create(1, 2),
}


@dataclass
class OwnConfig(FairseqDataclass):
    groups: str = "none"  # keys of GROUPS, which the blocks take in turn
    blocks: int = len(WRAPPERS)
    wrapped: bool = False
    trained: str = ""  # only parameters with this in their name are trained
    global_batch: float = 0.0
    balance_when_frozen: bool = False


@register_model("own", dataclass=OwnConfig)
class OwnModel(BaseFairseqModel):
    supported_targets = ("future",)

    def __init__(self, cfg, words):
        super().__init__()
        self.embed, self.stack = nn.Embedding(words, 8), nn.ModuleDict()
        groups = [GROUPS[name]() for name in cfg.groups.split(",")]
        routing = Routing(
            balancing_bias=True, balancing_rate=0.02, balance_when_frozen=cfg.balance_when_frozen
        )
        for index, wrap in enumerate(WRAPPERS[: cfg.blocks]):
            config = MoEConfig(
                8, 12, 4, activation="swiglu",
                routing=routing,
                losses=Losses(balance=0.5 + index, z=0.01, global_batch=cfg.global_batch),
            )  # fmt: skip
            block = Block(config, groups[index % len(groups)])
            self.stack[f"block{index}"] = wrap(block) if cfg.wrapped else block
        self.project = nn.Linear(8, words)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(cfg.trained in name)

    @classmethod
    def build_model(cls, cfg, task):
        return cls(cfg, len(task.target_dictionary))

    def forward(self, src_tokens, **_):
        x = self.embed(src_tokens)
        for block in self.stack.values():
            x = block(x, src_tokens == 1)
        return self.project(x)
