"""What each rank does with a model of transformers."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from moe_layers import ConfigError
from moe_transformers import set_attention_layout
from support.transformers_models import INDEXER, gradients, tokens, with_layout


def gradients_under(wrapper):
    model = with_layout(INDEXER, "qwen3_moe")
    model.gradient_checkpointing_enable()
    wrapped = model
    if wrapper == "fsdp":
        for part in (*model.model.layers, model):
            fully_shard(part)
        with pytest.raises(ConfigError, match="sharded already"):
            set_attention_layout(model, "window")
    else:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    ids = tokens().chunk(dist.get_world_size())[dist.get_rank()]
    wrapped(ids, labels=ids).loss.backward()
    return _whole_gradients(model)


def gradients_with_split_experts(folder, **sizes):
    model = AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="moe_layers", attn_implementation="moe_layers",
        distributed_config=DistributedConfig(**sizes),
    )  # fmt: skip
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, DTensor)
    model.train()(tokens(), labels=tokens()).loss.backward()
    return _whole_gradients(model)


def _whole_gradients(model):
    found = gradients(model).items()
    return {name: one.full_tensor() if isinstance(one, DTensor) else one for name, one in found}
