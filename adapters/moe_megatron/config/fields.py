"""What becomes of each field of Megatron's config that its own `MoELayer` reads.

A test fails when a supported version has such a field that is in none of the three lists.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from moe_megatron.config import cuda_graphs
from moe_megatron.config.problems import Problem, problem_with, refuse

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
    layernorm_epsilon moe_use_norm_before_up_proj mtp_use_repeated_layer
    delay_offload_until_cuda_graph moe_router_force_biased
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
    moe_router_padding_for_fp8 moe_router_padding_for_quantization
    """
# Each only qualifies the field before it, and so does nothing while that one is refused.
QUALIFIERS = {
    "cpu_offloading": "_cpu_offloading_context cpu_offloading_activations",
    "expert_gtp_weight_remat_size": """
        expert_tensor_parallel_num_weight_shards gtp_expert_remat_nccl_ub""",
    "gtp_weight_remat_size": "gtp_remat_opt_in_modules",
    "moe_megakernel_backend": "moe_megakernel_backend_config",
    "moe_num_hash_layers": "hash_moe_vocab_size",
    "moe_paged_stash": """
        moe_paged_stash_buffer_size_factor_cpu moe_paged_stash_buffer_size_factor_cuda
        moe_paged_stash_page_size""",
    "moe_shortcut_connection": """
        moe_shortcut_disable_mtp moe_shortcut_parallel moe_shortcut_post_norm""",
    # Of these two, one value is refused: inference_optimized, and quantile_balancing.
    "transformer_impl": """
        inference_flashinfer_mxfp8_token_capacity inference_grouped_gemm_backend
        inference_moe_disable_fused_quant_kernels inference_moe_router_backend
        inference_moe_token_dispatcher_type""",
    "moe_router_load_balancing_type": """
        moe_router_qb_num_bins moe_router_quantile_balancing_ema
        moe_router_quantile_balancing_estimation_scope""",
}
# `notices.py` tells of the quantization, and `cuda_graphs.py` refuses graphs that hold our layer.
_FOR_OTHER_LAYERS = """
    defer_embedding_wgrad_compute wgrad_deferral_limit fp4 fp4_param fp4_recipe fp8 fp8_param
    fp8_recipe
    """

HONOURED = frozenset(_HONOURED.split())
NO_EFFECT = frozenset(
    " ".join([_REPLACED, *QUALIFIERS.values(), _FOR_OTHER_LAYERS, *cuda_graphs.FIELDS]).split()
)

_REASONS = {
    "the experts compute in fp32, bf16 or fp16": """
        activation_func_fp8_input_store inference_moe_nvfp4_recipe moe_combine_bwd_dtype
        moe_dispatch_fwd_dtype moe_training_matches_inference quant_recipe use_kitchen""",
    "the fused activation has no tanh clamp or interleaving": """
        activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear
        moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size""",
    "the router has no such option": """
        moe_num_hash_layers moe_router_skip_muon moe_virtual_expert_load_balance""",
    "tokens are dropped only by an expert's capacity": """
        moe_expert_rank_capacity_factor moe_pad_experts_for_cuda_graph_inference
        moe_token_dropping""",
    "the layer has routed and shared experts alone": "moe_shortcut_connection",
    "Megatron would build those layers without the spec": """
        enable_mhc_connections wide_residual""",
    "it needs the inner stages of Megatron's own layer": """
        batch_invariant_mode cpu_offloading moe_ep_invariant_combine moe_megakernel_backend
        moe_paged_stash overlap_dispatch_backward_with_experts_wgrad""",
    "the balance losses are summed over fixed groups of ranks": """
        dynamic_context_parallel hybrid_context_parallel""",
    "the experts' weights are built whole": """
        expert_gtp_weight_remat_size gtp_weight_remat_size""",
}
# Refused unless they have their default.
REFUSED = {name: reason for reason, names in _REASONS.items() for name in names.split()}

FSDP_FLAGS = ("--use-megatron-fsdp", "--use-torch-fsdp2")


def fsdp_refusal(flag: str) -> str:
    """The message for one of `FSDP_FLAGS`, which are not fields of the config."""
    return (
        f"moe_megatron cannot honour {flag}: it would reduce and save the stacked experts "
        "wrongly. Drop it, and shard the state with --use-distributed-optimizer and "
        "--expert-model-parallel-size"
    )


def default_of(field: dataclasses.Field[Any]) -> Any:
    """A dataclass field's default, which is None if it has none."""
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if field.default is dataclasses.MISSING else field.default


def _of_fields(config: Any) -> Iterator[Problem]:
    """A `moe_*` field from a Megatron that is newer than these lists is refused too."""
    for field in dataclasses.fields(config):
        name, value = field.name, getattr(config, field.name, None)
        unknown = name.startswith("moe_") and name not in HONOURED and name not in NO_EFFECT
        if name not in REFUSED and not unknown:
            continue
        default = default_of(field)
        unset = default is None and not value  # its parser gives 0 or False for some Nones
        if value != default and not unset:
            reason = REFUSED.get(name, "this release of moe-layers does not know it")
            yield problem_with(config, name, reason, "Drop it")


def _of_values(config: Any) -> Iterator[Problem]:
    """Of fields that are otherwise honoured."""
    if config.tensor_model_parallel_size > 1 and not config.sequence_parallel:
        reason = "every token would go to its experts several times"
        remedy = "Keep it, and add --sequence-parallel"
        yield problem_with(config, "tensor_model_parallel_size", reason, remedy)
    if config.moe_router_dtype == "fp64":
        yield problem_with(config, "moe_router_dtype", "the router runs in fp32", "Drop it")
    if config.transformer_impl not in ("local", "transformer_engine"):
        reason = "it needs Megatron's own experts"
        yield problem_with(config, "transformer_impl", reason, "Use local or transformer_engine")


def problems_of(config: Any) -> list[Problem]:
    """Each field of a `TransformerConfig` that our MoE layer cannot honour."""
    return [*_of_fields(config), *_of_values(config), *cuda_graphs.problems_of(config)]


def refuse_what_cannot_be_honoured(config: Any) -> None:
    """Raise one `ConfigError` for all of `problems_of(config)`, if there are any."""
    refuse(problems_of(config))
