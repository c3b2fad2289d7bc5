"""The least that a script on 0.21's `megatron.training` needs. It knows nothing of our layer."""

import torch
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, global_vars, pretrain


def data(sizes, **_):
    return [{"tokens": torch.arange(16)}] * sizes[0], None, None


def forward_step(batches, model):
    tokens = next(batches)["tokens"]
    losses = model(tokens, tokens, None, labels=tokens)
    return losses, lambda losses: (losses.mean(), {"lm loss": losses.mean().detach()[None]})


args = arguments.parse_and_validate_args()
model = argument_utils.gpt_config_from_args(args)
config = argument_utils.pretrain_cfg_container_from_args(args, model)
global_vars.set_run_config(config)
data.is_distributed = True
pretrain(config, data, ModelType.encoder_or_decoder, forward_step)
