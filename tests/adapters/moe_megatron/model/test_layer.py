"""Our layer beside Megatron's own, and Megatron's flags."""

import pytest
import torch
import torch.nn.functional as F

from moe_layers import Capacity, Losses, MoEConfig, Routing
from moe_megatron.config import fields
from support.megatron_flags import SPEC
from support.oracle import assert_close

SIGMOID = "--moe-router-score-function sigmoid"
GROUPS = "--num-experts 12 --moe-router-num-groups 4 --moe-router-group-topk 2"
BIAS = "--moe-router-enable-expert-bias --moe-router-bias-update-rate 0.01"
SHARED = "--moe-shared-expert-intermediate-size 20 --disable-bias-linear"
THREE_LOSSES = (
    "--moe-router-load-balancing-type aux_loss seq_aux_loss global_aux_loss "
    "--moe-aux-loss-coeff 0.02 0.04 0.03"
)


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        ("--swiglu --disable-bias-linear --moe-z-loss-coeff 0.01", {}),
        ("--weight-decay 2", {}),  # biases, which neither layer decays
        ("--squared-relu --moe-router-topk 1 --moe-router-pre-softmax", {}),
        ("--moe-router-topk 3 --moe-router-pre-softmax --calculate-per-token-loss", {}),
        ("--moe-router-load-balancing-type none", {"gated_linear_unit": True}),
        ("--num-layers 3 --moe-layer-freq 2 --qk-layernorm", {"activation_func": F.relu}),
        ("--moe-layer-freq [0,1] --normalization RMSNorm --position-embedding-type rope", {}),
        ("--recompute-granularity selective --recompute-modules moe", {}),
        ("--recompute-granularity full --recompute-method uniform --recompute-num-layers 1", {}),
        (f"{SIGMOID} --moe-router-topk-scaling-factor 2.5 --moe-z-loss-coeff 0.01", {}),
        (f"{SIGMOID} --moe-router-topk 1 --moe-apply-probs-on-input", {}),
        (f"{GROUPS} --moe-router-topk 4", {}),
        (f"{GROUPS} --moe-router-topk 3 --moe-router-pre-softmax", {}),
        (f"{GROUPS} {SIGMOID} {BIAS} --moe-router-load-balancing-type seq_aux_loss", {}),
        (f"{SIGMOID} {BIAS} --recompute-granularity selective --recompute-modules moe", {}),
        ("--moe-router-load-balancing-type global_aux_loss", {}),
        (f"{THREE_LOSSES} --recompute-granularity selective --recompute-modules moe", {}),
        ("--moe-expert-capacity-factor 0.8", {}),
        (f"{SHARED} --swiglu", {}),
        (f"{SHARED} --moe-shared-expert-gate", {}),
    ],
)
def test_20_steps_match_megatrons_own_layer(one_rank, tiny, flags, config):
    # At a near tie, rounding can send a token to another expert, and the runs part for good. Which
    # seed meets one depends on the CPU; a fault would show with both.
    for seed in (1234, 2):
        ((theirs, ours),) = one_rank.beside_megatrons_own(
            f"{tiny} {flags} --seed {seed}", 20, **config
        )
        apart = [abs(a - b) for a, b in zip(ours["losses"], theirs["losses"], strict=True)]
        assert max(apart[:2]) < 1e-5
        if max(apart) < 1e-5:
            break
    assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-4)
    assert ours["losses"][-1] < ours["losses"][0]
    # Softmax ignores a shift of all keys, so this gradient is rounding noise.
    for results in (ours, theirs):
        results["gradients"] = {
            k: v for k, v in results["gradients"].items() if "k_layernorm.bias" not in k
        }
    assert_close(ours["gradients"], theirs["gradients"])
    assert_close(ours["logged"], theirs["logged"])
    assert len(ours["biases"]) == 2 * (BIAS in flags)
    torch.testing.assert_close(ours["biases"], theirs["biases"], atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
def test_half_precision_follows_fp32(one_rank, tiny, precision):
    (expected,), (found,) = (
        one_rank.train(f"{tiny} {SPEC} {flag}", 10) for flag in ("", precision)
    )
    assert [r["loss"] for r in found] == pytest.approx([r["loss"] for r in expected], rel=0.03)


def test_recompute_counts_every_token_once(one_rank, tiny):
    flags = f"{tiny} {SPEC} --moe-dropout 0.2"
    recompute = "--recompute-granularity selective --recompute-modules moe"
    (expected,) = one_rank.train(flags, 2)
    assert one_rank.train(f"{flags} {recompute}", 2) == [expected]
    assert [sum(load) for load in expected[0]["tokens_per_expert"]] == [8 * 16 * 2] * 2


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


def test_megatrons_initialisers_are_used(one_rank, tiny):
    (found,) = one_rank.describe(f"{tiny} {SPEC} --moe-ffn-hidden-size 400")
    spread = {
        name.partition("1.mlp.moe.")[2]: w.std().item() for name, w in found["weights"].items()
    }
    assert spread["experts.w_in"] == pytest.approx(0.2, rel=0.03)
    assert spread["experts.w_out"] == pytest.approx(0.2 / 2, rel=0.03)  # over sqrt(2 x layers)
    assert spread["experts.in_proj.bias"] == 0


def test_the_padding_mask_is_batch_first(one_rank, tiny):
    ((on_padding, padded, real),) = one_rank.with_padding(f"{tiny} {SPEC}")
    assert on_padding.numel() and not on_padding.any()
    torch.testing.assert_close(padded, real, atol=1e-6, rtol=1e-6)


def test_every_field_that_megatrons_layer_reads_is_accounted_for(one_rank):
    ((names, read),) = one_rank.config_fields()
    lists = (fields.HONOURED, fields.NO_EFFECT, fields.REFUSED.keys())
    assert sum(map(len, lists)) == len(set().union(*lists)), "a field is in two lists"
    assert len(read) > 50
    assert (read | {name for name in names if "moe_" in name}) - set().union(*lists) == set()


def test_every_refused_field_is_refused_by_name(one_rank, tiny):
    (messages,) = one_rank.refusal_of_each(tiny, list(fields.REFUSED))
    assert len(messages) == len(fields.REFUSED.keys() & one_rank.config_fields()[0][0]) > 20
    assert {name: text for name, text in messages.items() if f"{name}=" not in text} == {}


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ("--moe-router-force-load-balancing", {}, "moe_router_force_load_balancing=True"),
        ("--moe-router-load-balancing-type sinkhorn", {}, "global_aux_loss or none"),
        (f"{SIGMOID} --moe-routing-score cosine", {}, "contradicts --moe-routing-score cosine"),
        ("--moe-experts-per-layer 4,8,2", {}, "one for each of the 2 MoE layers"),
        ("--moe-router-dtype fp64", {}, "moe_router_dtype='fp64'"),
        ("--swiglu --glu-linear-offset 1", {}, "glu_linear_offset=1"),
        ("--mtp-num-layers 1", {}, "mtp_num_layers=1"),
        ("", {"activation_func": F.elu}, "activation_func=elu"),
        ("", {"env": {"MOE_MEGATRON_BAKEND": "cpp"}}, "did you mean MOE_MEGATRON_BACKEND"),
        ("", {"env": {"MOE_MEGATRON_DROPOUT": "2"}}, "MOE_MEGATRON_DROPOUT=2.0"),
    ],
)
def test_building_the_model_refuses(one_rank, tiny, flags, options, message):
    assert message in one_rank.refusal(f"{tiny} {SPEC} {flags}", **options)[0]
