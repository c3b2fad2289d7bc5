"""What becomes of each field of Megatron's config that its own `MoELayer` reads.

A test fails when a supported version has such a field that is in none of the three lists.
"""

import dataclasses
from typing import Any

from moe_layers.options import ConfigError

_HONOURED = """
    expert_model_parallel_size expert_tensor_parallel_size tensor_model_parallel_size
    activation_func add_bias_linear calculate_per_token_loss ffn_hidden_size gated_linear_unit
    hidden_size init_method moe_aux_loss_coeff moe_ffn_hidden_size moe_grad_scale_func
    moe_layer_freq moe_layer_recompute moe_per_layer_logging moe_router_dtype
    moe_router_load_balancing_type moe_router_pre_softmax moe_router_topk moe_z_loss_coeff
    num_layers num_moe_experts output_layer_init_method params_dtype perform_initialization
    recompute_granularity recompute_modules transformer_impl use_cpu_initialization
    fine_grained_activation_offloading offload_modules bf16 sequence_parallel
    moe_apply_probs_on_input moe_expert_capacity_factor moe_input_jitter_eps
    moe_router_bias_update_rate moe_router_enable_expert_bias moe_router_group_topk
    moe_router_num_groups moe_router_score_function moe_router_topk_limited_devices
    moe_router_topk_scaling_factor moe_shared_expert_gate moe_shared_expert_intermediate_size
    moe_token_drop_policy gradient_accumulation_fusion
    activation_func_clamp_value glu_linear_offset moe_enable_routing_replay
    moe_router_force_load_balancing moe_latent_size experimental_attention_variant
    heterogeneous_block_specs is_hybrid_model mtp_num_layers delay_wgrad_compute
    overlap_moe_expert_parallel_comm init_model_with_meta_device context_parallel_size
    """
# They choose among Megatron's own kernels, dispatchers and buffers, which ours replace.
_REPLACED = """
    bias_activation_fusion bias_dropout_fusion deterministic_mode
    max_seq_length_per_sample max_seqlen_per_dp_cp_rank moe_deepep_num_sms moe_enable_deepep
    moe_extended_tp moe_flex_dispatcher_backend moe_flex_dispatcher_num_sms moe_grouped_gemm
    moe_hybridep_num_blocks_permute moe_hybridep_num_blocks_unpermute moe_hybridep_num_sms
    moe_hybridep_num_sms_preprocessing moe_hybridep_pad_uneven_dispatch_inputs
    moe_hybridep_routing_map_mode moe_ncclep_zero_copy moe_permute_fusion
    moe_permute_fusion_into_hybridep moe_router_aux_loss_fusion moe_router_fusion
    moe_single_grouped_bias moe_single_grouped_weight moe_token_dispatcher_type
    moe_use_grouped_tensor moe_use_legacy_grouped_gemm use_fused_weighted_squared_relu
    use_te_activation_func use_transformer_engine_op_fuser moe_pad_expert_input_to_capacity
    moe_shared_expert_overlap use_grouped_gemm_for_shared_expert
    """
# They only qualify an option that is refused.
_DEPENDENT = """
    _cpu_offloading_context cpu_offloading_activations cuda_graph_modules cuda_graph_scope
    delay_offload_until_cuda_graph expert_tensor_parallel_num_weight_shards fp4_recipe fp8_recipe
    gtp_expert_remat_nccl_ub gtp_remat_opt_in_modules hash_moe_vocab_size
    inference_flashinfer_mxfp8_token_capacity inference_grouped_gemm_backend
    inference_moe_disable_fused_quant_kernels inference_moe_router_backend
    inference_moe_token_dispatcher_type layernorm_epsilon moe_megakernel_backend_config
    moe_paged_stash_buffer_size_factor_cpu moe_paged_stash_buffer_size_factor_cuda
    moe_paged_stash_page_size moe_router_padding_for_fp8
    moe_router_padding_for_quantization moe_router_qb_num_bins moe_router_quantile_balancing_ema
    moe_router_quantile_balancing_estimation_scope moe_shortcut_disable_mtp
    moe_shortcut_parallel moe_shortcut_post_norm moe_use_norm_before_up_proj mtp_use_repeated_layer
    """
_FOR_OTHER_LAYERS = "defer_embedding_wgrad_compute wgrad_deferral_limit"

HONOURED = frozenset(_HONOURED.split())
NO_EFFECT = frozenset(f"{_REPLACED} {_DEPENDENT} {_FOR_OTHER_LAYERS}".split())

_REASONS = {
    "the experts compute in fp32, bf16 or fp16": """
        activation_func_fp8_input_store fp4 fp8 inference_moe_nvfp4_recipe moe_combine_bwd_dtype
        moe_dispatch_fwd_dtype moe_training_matches_inference quant_recipe use_kitchen""",
    "the fused activation has no clamp, offset or interleaving": """
        activation_func_tanh_clamp_scale
        activation_func_tanh_clamp_scale_linear moe_mlp_glu_interleave_size
        moe_shared_expert_glu_interleave_size""",
    "the router has no such option": """
        moe_num_hash_layers moe_router_force_biased
        moe_router_skip_muon moe_virtual_expert_load_balance""",
    "tokens are dropped only by an expert's capacity": """
        moe_expert_rank_capacity_factor moe_pad_experts_for_cuda_graph_inference
        moe_token_dropping""",
    "the layer has routed and shared experts alone": "moe_shortcut_connection",
    "Megatron would build those layers without the spec": """
        enable_mhc_connections wide_residual""",
    "it needs the inner stages of Megatron's own layer": """
        batch_invariant_mode cpu_offloading cuda_graph_impl enable_cuda_graph
        external_cuda_graph moe_ep_invariant_combine moe_megakernel_backend moe_paged_stash
        overlap_dispatch_backward_with_experts_wgrad""",
    "the experts' weights are built whole": """
        expert_gtp_weight_remat_size gtp_weight_remat_size""",
}
# Refused unless they have their default.
REFUSED = {name: reason for reason, names in _REASONS.items() for name in names.split()}


FSDP_FLAGS = ("--use-megatron-fsdp", "--use-torch-fsdp2")


def fsdp_refusal(flag: str) -> str:
    """The message for one of `FSDP_FLAGS`, which are not fields of the config."""
    return (
        f"moe_megatron cannot honour {flag} (it would reduce and save the stacked experts "
        "wrongly): leave it out, and shard the state with --use-distributed-optimizer and "
        "--expert-model-parallel-size"
    )


def _refuse_values(config: Any) -> None:
    """Of fields that are otherwise honoured."""
    if config.tensor_model_parallel_size > 1 and not config.sequence_parallel:
        raise ConfigError(
            f"tensor_model_parallel_size={config.tensor_model_parallel_size} would send "
            "every token to its experts several times: add --sequence-parallel"
        )
    if config.moe_router_dtype == "fp64":
        raise ConfigError("moe_router_dtype='fp64' is not supported: the router runs in fp32")
    if config.transformer_impl not in ("local", "transformer_engine"):
        raise ConfigError(
            f"transformer_impl={config.transformer_impl!r} is not supported: "
            "use local or transformer_engine"
        )
    recomputed = config.recompute_modules if config.recompute_granularity == "selective" else ()
    if "shared_experts" in recomputed and "moe" not in recomputed:
        raise ConfigError("recompute_modules=['shared_experts'] is not supported alone: use moe")
    offloaded = (
        set(config.offload_modules or ()) if config.fine_grained_activation_offloading else set()
    )
    if inner := sorted(
        name for name in offloaded if "expert" in name or "moe" in name or "group_mlp" in name
    ):
        raise ConfigError(f"offload_modules={inner} is not supported: leave those out")


def refuse_what_cannot_be_honoured(config: Any) -> None:
    """Raise a `ConfigError` that names each refused field of `config` that is not at its default.

    A `moe_*` field from a Megatron that is newer than these lists is refused too.
    """
    problems = []
    for field in dataclasses.fields(config):
        name, value = field.name, getattr(config, field.name, None)
        unknown = name.startswith("moe_") and name not in HONOURED | NO_EFFECT
        if name not in REFUSED and not unknown:
            continue
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        unset = default is None and not value  # its parser gives 0 or False for some Nones
        if value != default and not unset:
            reason = REFUSED.get(name, "this release of moe-layers does not know it")
            problems.append(f"{name}={value!r} ({reason}): leave it at {default!r}")
    if problems:
        raise ConfigError("moe_megatron cannot honour " + "; ".join(problems))
    _refuse_values(config)
