"""Process groups, the model and the optimizer."""

import argparse
import dataclasses
import os
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.spec_utils import import_module
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from moe_layers.options import ConfigError
from moe_megatron.pretrain.vocabulary import embedding_rows


def start_ranks(config: Any) -> None:
    """Join the job, or run alone, and create Megatron's process groups for `config`."""
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    if dist.is_initialized():
        parallel_state.destroy_model_parallel()
    elif "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=config.tensor_model_parallel_size,
        pipeline_model_parallel_size=config.pipeline_model_parallel_size,
        expert_model_parallel_size=config.expert_model_parallel_size,
        expert_tensor_parallel_size=config.expert_tensor_parallel_size,
    )


def seed_everything(seed: int) -> None:
    """Seed torch's generators and Megatron's RNG tracker with `seed`."""
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


def _seeded_by_layer(spec: Any, seed: int) -> Any:
    """Otherwise a layer's weights would depend on what its pipeline stage drew before it."""

    class Seeded(spec.module):
        def __init__(self, config: Any, layer_number: int, **options: Any) -> None:
            torch.manual_seed(hash((seed, layer_number + get_transformer_layer_offset(config))))
            super().__init__(config=config, layer_number=layer_number, **options)

    return dataclasses.replace(spec, module=Seeded)


def _spec(args: argparse.Namespace, config: Any) -> Any:
    if args.spec:
        spec = import_module(args.spec)
        if spec is None:
            raise ConfigError(
                f"--spec {args.spec[0]} cannot be imported: use moe_megatron layer_spec"
            )
        return _seeded_by_layer(spec, args.seed)
    return gpt_layer_specs.get_gpt_decoder_block_spec(
        config, config.transformer_impl == "transformer_engine", config.normalization
    )


def build_gpt(args: argparse.Namespace, config: Any) -> Any:
    """This pipeline stage's `GPTModel` for the script's `args` and their `config`, unwrapped."""
    seed_everything(args.seed)
    return GPTModel(
        config=config,
        transformer_layer_spec=_spec(args, config),
        vocab_size=embedding_rows(args),
        max_sequence_length=args.max_position_embeddings or args.seq_length,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rotary_percent=args.rotary_percent,
    )


def build_model(args: argparse.Namespace, config: Any) -> Any:
    """`build_gpt`'s model on its device, in its precision, in Megatron's DDP wrapper."""
    model = build_gpt(args, config).cuda()
    for parameter in model.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    if config.bf16 or config.fp16:
        model = Float16Module(config, model)
    reduction = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=args.use_distributed_optimizer,
        overlap_grad_reduce=args.overlap_grad_reduce,
    )
    model = DistributedDataParallel(config, reduction, model)
    if args.overlap_grad_reduce:
        config.no_sync_func = model.no_sync
    return model


def build_optimizer(args: argparse.Namespace, config: Any, model: Any) -> Any:
    """Megatron's Adam for `model` as `args` say. It also sets the callbacks of `config`."""
    settings = OptimizerConfig(
        lr=args.lr,
        min_lr=args.min_lr,
        weight_decay=args.weight_decay,
        adam_beta2=args.adam_beta2,
        # Megatron works out the norm only when it may clip.
        clip_grad=args.clip_grad or float("inf"),
        bf16=config.bf16,
        fp16=config.fp16,
        params_dtype=config.params_dtype,
        use_distributed_optimizer=args.use_distributed_optimizer,
        initial_loss_scale=2**12,
    )
    optimizer = get_megatron_optimizer(settings, [model])
    config.grad_scale_func = optimizer.scale_loss
    config.finalize_model_grads_func = finalize_model_grads
    return optimizer


def build_schedule(args: argparse.Namespace, optimizer: Any) -> Any:
    """The learning-rate schedule that `args` describe, driving `optimizer`, at step 0."""
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=args.lr,
        min_lr=args.min_lr,
        lr_warmup_steps=args.lr_warmup_iters,
        lr_decay_steps=max(args.train_iters, args.lr_warmup_iters + 1),
        lr_decay_style=args.lr_decay_style,
        start_wd=args.weight_decay,
        end_wd=args.weight_decay,
        wd_incr_steps=1,
        wd_incr_style="constant",
    )
