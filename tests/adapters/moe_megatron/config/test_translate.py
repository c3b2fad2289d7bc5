"""Megatron's flags and fields, and ours, as the layer's config."""

import pytest
import torch.nn.functional as F

from moe_layers import Capacity, Losses, MoEConfig, Routing
from support.megatron_flags import SPEC

SIGMOID = "--moe-router-score-function sigmoid"


def test_flags_and_environment_become_the_config(one_rank, tiny):
    flags = f"{tiny} {SPEC} --num-layers 4 --moe-layer-freq 2 --moe-activation geglu"
    (found,) = one_rank.describe(flags, env={"MOE_MEGATRON_BACKEND": "torch"})
    config = MoEConfig(
        16, 12, 4, 2, activation="geglu", bias=True, backend="torch",
        routing=Routing(renormalize=True, bias=True), losses=Losses(balance=0.05),
    )  # fmt: skip
    assert found["configs"] == {1: config, 3: config}


@pytest.mark.parametrize(
    ("flags", "preset", "options"),
    [
        ("", "switch", {}),
        ("--moe-router-topk 2", "switch", {"top_k": 2}),  # Megatron's default, but stated
        ("--moe-token-drop-policy probs", "tutel", {"capacity": {"overflow": "score"}}),
        ("--moe-capacity-drop false", "gshard", {"capacity": {"drop": False}}),
        ("--moe-aux-loss-coeff 0", "mixtral", {"losses": {"balance": 0}}),
        ("--num-experts 16", "deepseek_v3", {}),
        ("--num-experts 16 --moe-router-num-groups 4", "deepseek_v3", {"routing": {"groups": 4}}),
        ("--moe-expert-capacity-factor -1", "switch", {"capacity": {"drop": False}}),
        ("--moe-expert-capacity-factor 1", "mixtral", {"capacity": {"overflow": "score"}}),
    ],
)
def test_a_preset_fills_in_what_no_flag_states(one_rank, tiny, flags, preset, options):
    plain = tiny.replace("--moe-aux-loss-coeff 0.05", "--swiglu --disable-bias-linear")
    (found,) = one_rank.describe(f"{plain} {SPEC} --moe-preset {preset} {flags}")
    experts = 16 if "16" in flags else 4
    assert found["configs"][1] == MoEConfig.from_preset(preset, 16, 12, experts, **options)


def test_the_flags_for_jitter_and_dropping_by_position_arrive(one_rank, tiny):
    """Megatron draws other numbers, and leaves it to a tie in `topk` which tokens stay."""
    flags = "--moe-input-jitter-eps 0.1 --moe-expert-capacity-factor 0.5"
    (found,) = one_rank.describe(f"{tiny} {SPEC} {flags} --moe-token-drop-policy position")
    assert (found["configs"][1].noise.jitter, found["configs"][1].capacity) == (0.1, Capacity(0.5))


def test_our_script_reads_the_options_once_and_leaves_the_environment_alone(one_rank, tiny):
    ((changed, config),) = one_rank.read_once(f"{tiny} {SPEC} --moe-dropout 0.25")
    assert (changed, config.dropout, config.backend) == (set(), 0.25, "auto")


def test_a_stock_scripts_config_keeps_the_options_that_it_first_read(one_rank, tiny):
    env = {"MOE_MEGATRON_PRESET": "switch", "MOE_MEGATRON_DROPOUT": "0.25"}
    ((first, second),) = one_rank.as_a_stock_script_reads(tiny, "--moe-router-topk=2", env)
    assert (first.top_k, first.dropout, first.capacity is None) == (2, 0.25, False)
    assert second == first


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ("--moe-router-load-balancing-type sinkhorn", {}, "global_aux_loss or none"),
        (f"{SIGMOID} --moe-routing-score cosine", {}, "contradicts --moe-routing-score cosine"),
        ("--moe-experts-per-layer 4,8,2", {}, "one for each of the 2 MoE layers"),
        ("--moe-router-dtype fp64", {}, "moe_router_dtype='fp64'"),
        ("", {"activation_func": F.elu}, "activation_func=elu"),
        ("", {"env": {"MOE_MEGATRON_BAKEND": "cpp"}}, "did you mean MOE_MEGATRON_BACKEND"),
        ("", {"env": {"MOE_MEGATRON_DROPOUT": "2"}}, "MOE_MEGATRON_DROPOUT=2.0"),
    ],
)
def test_building_the_model_refuses(one_rank, tiny, flags, options, message):
    assert message in one_rank.refusal(f"{tiny} {SPEC} {flags}", **options)[0]
