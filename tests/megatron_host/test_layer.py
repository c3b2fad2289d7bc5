"""Our layer beside Megatron's own, and Megatron's flags."""

import pytest
import torch
import torch.nn.functional as F

from moe_layers import Losses, MoEConfig, Routing
from moe_megatron import fields
from support.megatron_flags import SPEC
from support.oracle import assert_close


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
    ],
)
def test_20_steps_match_megatrons_own_layer(one_rank, tiny, flags, config):
    ((theirs, ours),) = one_rank.beside_megatrons_own(f"{tiny} {flags}", 20, **config)
    assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-4)
    assert ours["losses"][-1] < ours["losses"][0]
    # Softmax ignores a shift of all keys, so this gradient is rounding noise.
    for results in (ours, theirs):
        results["gradients"] = {
            k: v for k, v in results["gradients"].items() if "k_layernorm.bias" not in k
        }
    assert_close(ours["gradients"], theirs["gradients"])
    assert_close(ours["logged"], theirs["logged"])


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
    assert len(messages) > 30
    assert {name: text for name, text in messages.items() if f"{name}=" not in text} == {}


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ("--moe-router-score-function sigmoid", {}, "moe_router_score_function='sigmoid'"),
        ("--moe-shared-expert-intermediate-size 8", {}, "moe_shared_expert_intermediate_size=8"),
        ("--moe-router-load-balancing-type seq_aux_loss", {}, "use aux_loss or none"),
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
