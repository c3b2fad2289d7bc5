"""Our layer beside Megatron's own."""

import pytest
import torch
import torch.nn.functional as F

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
    ((theirs, ours),) = one_rank.beside_megatrons_own(f"{tiny} {flags}", 20, **config)
    # Ours replays Megatron's routes, or rounding could tip a near tie and part the runs for good.
    # Left alone, it would have chosen the same for all but such ties.
    assert len(ours["rerouted"]) >= 20 * 8 * 16
    assert ours["rerouted"].sum() <= 2
    assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-5)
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
