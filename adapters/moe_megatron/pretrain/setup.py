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

from moe_layers.options import ConfigError
from moe_megatron.model import qk_norm, spec, swap
from moe_megatron.model.attention import attention_spec
from moe_megatron.model.attention.dense import DenseCoreAttention
from moe_megatron.pretrain.vocabulary import embedding_rows
from moe_megatron.training import optimizers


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
        virtual_pipeline_model_parallel_size=config.virtual_pipeline_model_parallel_size,
        context_parallel_size=config.context_parallel_size,
        expert_model_parallel_size=config.expert_model_parallel_size,
        expert_tensor_parallel_size=config.expert_tensor_parallel_size,
    )


def seed_everything(seed: int) -> None:
    """Seed torch's generators and Megatron's RNG tracker with `seed`."""
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


def _seeded_by_layer(spec: Any, seed: int) -> Any:
    """Otherwise a layer's weights would depend on what its pipeline stage drew before it."""

    def seeded(layer: Any) -> Any:
        class Seeded(layer.module):
            def __init__(self, config: Any, **options: Any) -> None:
                torch.manual_seed(hash((seed, swap.layer_index(config, **options) + 1)))
                super().__init__(config=config, **options)

        return dataclasses.replace(layer, module=Seeded)

    return swap.map_layers(spec, seeded)


def _with_dense_attention(layer: Any, config: Any) -> Any:
    attention = attention_spec(layer.submodules.self_attention, config, False)
    submodules = dataclasses.replace(layer.submodules, self_attention=attention)
    return dataclasses.replace(layer, submodules=submodules)


def _taking_document_ids(layer: Any, config: Any) -> Any:
    """Only our attentions read them. Transformer Engine's would ignore them in silence."""
    layer = _with_dense_attention(layer, config)  # a copy
    slots = getattr(layer.submodules.self_attention, "submodules", None)
    if getattr(slots, "core_attention", None) is None:
        raise ConfigError("--mask-documents-at needs softmax attention in every layer: drop it")
    slots.core_attention = DenseCoreAttention  # type: ignore[union-attr]
    return layer


def _specs(args: argparse.Namespace, config: Any, vp_stage: int | None) -> tuple[Any, Any]:
    """Of the decoder, and of multi-token prediction or None."""
    if not args.spec:
        block = spec.stock_block(config, vp_stage)
    elif (named := import_module(args.spec)) is None:
        raise ConfigError(f"--spec {args.spec[0]} cannot be imported: use moe_megatron layer_spec")
    else:
        block = spec.block_for(named, config, vp_stage)
    prediction = None
    if config.mtp_num_layers:
        prediction = gpt_layer_specs.get_gpt_mtp_block_spec(
            config, spec.last_layer(block, config), spec.uses_te(config), vp_stage
        )
    if args.spec:
        is_ours = swap.is_swapped(named)
        both = _seeded_by_layer(
            [block, swap.swap(prediction) if is_ours else prediction], args.seed
        )
    elif config.multi_latent_attention or config.context_parallel_size > 1:
        # Megatron's local attention has neither.
        both = swap.map_layers([block, prediction], lambda one: _with_dense_attention(one, config))
    else:
        both = [block, prediction]
    if args.mask_documents_at is not None:
        both = swap.map_layers(both, lambda one: _taking_document_ids(one, config))
    if args.qk_layernorm_across_heads:
        both = swap.map_layers(both, lambda one: qk_norm.with_norms_across_heads(one, config))
    return both[0], both[1]


def build_gpt(args: argparse.Namespace, config: Any, vp_stage: int | None = None) -> Any:
    """This pipeline stage's `GPTModel` for the script's `args` and their `config`, unwrapped."""
    seed_everything(args.seed)
    block, prediction = _specs(args, config, vp_stage)
    model = GPTModel(
        config=config,
        transformer_layer_spec=block,
        mtp_block_spec=prediction,
        vocab_size=embedding_rows(args),
        max_sequence_length=args.max_position_embeddings or args.seq_length,
        pre_process=parallel_state.is_pipeline_first_stage(vp_stage is None, vp_stage),
        post_process=parallel_state.is_pipeline_last_stage(vp_stage is None, vp_stage),
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rotary_percent=args.rotary_percent,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
        vp_stage=vp_stage,
    )
    if model.share_embeddings_and_output_weights and model.mtp_process and model.post_process:
        # This stage has a copy of the embedding. Megatron adds a second, and then cannot save.
        model.output_layer.weight = None
    return model


def build_model(args: argparse.Namespace, config: Any, vp_stage: int | None = None) -> Any:
    """`build_gpt`'s model on its device, in its precision, in Megatron's DDP wrapper."""
    model = build_gpt(args, config, vp_stage).cuda()
    for parameter in model.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    if config.bf16 or config.fp16:
        model = Float16Module(config, model)
    reduction = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=args.use_distributed_optimizer,
        overlap_grad_reduce=args.overlap_grad_reduce,
        overlap_param_gather=args.overlap_param_gather,
    )
    model = DistributedDataParallel(config, reduction, model)
    if args.overlap_grad_reduce and vp_stage is None:  # later chunks copy the config
        config.no_sync_func = model.no_sync
    return model


def build_chunks(args: argparse.Namespace, config: Any) -> list[Any]:
    """`build_model` for each virtual pipeline stage of this rank, or once."""
    if not (virtual := config.virtual_pipeline_model_parallel_size):
        return [build_model(args, config)]
    chunks = [build_model(args, config, stage) for stage in range(virtual)]
    if args.overlap_grad_reduce:
        config.no_sync_func = [chunk.no_sync for chunk in chunks]
    return chunks


def as_chunks(model: Any) -> list[Any]:
    """`model` is the result of `build_model` or of `build_chunks`."""
    return model if isinstance(model, list) else [model]


def build_optimizer(args: argparse.Namespace, config: Any, model: Any) -> Any:
    """Megatron's Adam or Muon for `model` as `args` say. It also sets the callbacks of `config`."""
    settings = OptimizerConfig(
        lr=args.lr,
        min_lr=args.min_lr,
        weight_decay=args.weight_decay,
        adam_beta1=args.adam_beta1,
        adam_beta2=args.adam_beta2,
        # Megatron works out the norm only when it may clip.
        clip_grad=args.clip_grad or float("inf"),
        bf16=config.bf16,
        fp16=config.fp16,
        params_dtype=config.params_dtype,
        use_distributed_optimizer=args.use_distributed_optimizer,
        overlap_param_gather=args.overlap_param_gather,
        initial_loss_scale=2**12,
    )
    build = get_megatron_optimizer
    if args.optimizer == "muon":
        build = optimizers.muon_builder()
        settings = dataclasses.replace(
            settings,
            optimizer="muon",
            muon_momentum=args.muon_momentum,
            muon_extra_scale_factor=args.muon_extra_scale_factor,
            muon_tp_mode="duplicated",  # the other modes depend on the parallel layout
            muon_fp32_matmul_prec="medium" if config.bf16 else "highest",
        )
    optimizer = build(settings, as_chunks(model))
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
        wsd_decay_steps=args.lr_wsd_decay_iters,
        lr_wsd_decay_style="linear",
    )
