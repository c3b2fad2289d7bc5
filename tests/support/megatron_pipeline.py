"""Virtual pipeline stages as the stock script runs them, for the workers of `megatron_cases`."""

import re
import zlib

from support.megatron_cases import SPEC, _logged_losses

# isort: split
import torch
from megatron.core import distributed, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.pipeline_parallel import get_forward_backward_func

import moe_megatron
from moe_layers.routing.balancing import Balancing
from moe_megatron.pretrain import arguments, loop, setup
from moe_megatron.pretrain.data import Batches


def _with_global_numbers(model, named):
    def number(found):
        return f"layers.{model.decoder.layers[int(found[1])].layer_number}"

    return {re.sub(r"layers\.(\d+)", number, name): one for name, one in named}


def _chunk(args, virtual, stage):
    """Each has a config of its own. Its weights depend on their names alone."""
    config = arguments.transformer_config(args)
    config.virtual_pipeline_model_parallel_size = virtual
    config.microbatch_group_size_per_vp_stage = config.pipeline_model_parallel_size
    if virtual:
        config.deallocate_pipeline_outputs = config.overlap_p2p_comm = True
        config.batch_p2p_comm = False
    model = GPTModel(
        config, moe_megatron.layer_spec, args.vocab_size, args.seq_length, vp_stage=stage,
        pre_process=parallel_state.is_pipeline_first_stage(not virtual, stage),
        post_process=parallel_state.is_pipeline_last_stage(not virtual, stage),
    )  # fmt: skip
    for name, weight in _with_global_numbers(model, model.named_parameters()).items():
        source = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        weight.data.normal_(float("norm.weight" in name), 0.2, generator=source)
    return distributed.DistributedDataParallel(
        config, distributed.DistributedDataParallelConfig(), model
    )


def steps(flags, count, stages=1, virtual=None):
    """The last step's gradients and the balancing biases, by their names in the whole model."""
    _logged_losses()
    args = arguments.parse(f"{flags} {SPEC} --pipeline-model-parallel-size {stages}".split())
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(1, stages, virtual)
    setup.seed_everything(0)
    chunks = [_chunk(args, virtual, stage) for stage in (range(virtual) if virtual else [None])]
    chunks[0].config.finalize_model_grads_func = distributed.finalize_model_grads
    batches = Batches(args)
    for step in range(1, count + 1):
        for chunk in chunks:
            chunk.zero_grad_buffer()
        get_forward_backward_func()(
            forward_step_func=loop._forward_step, model=chunks, forward_only=False,
            data_iterator=[batches.of_step(step) for _ in chunks],
            num_microbatches=batches.per_rank, seq_length=args.seq_length,
            micro_batch_size=args.micro_batch_size,
        )  # fmt: skip
    gradients, biases = {}, {}
    for model in (chunk.module for chunk in chunks):
        named = ((name, one.main_grad.clone()) for name, one in model.named_parameters())
        gradients |= _with_global_numbers(model, named)
        named = ((k, one.bias) for k, one in model.named_modules() if isinstance(one, Balancing))
        biases |= _with_global_numbers(model, named)
    return gradients, biases
