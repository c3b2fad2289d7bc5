"""Our slots in whatever Megatron would have built, beside that model with Megatron's own layer."""

import pytest

from support.megatron_flags import SPEC
from support.megatron_matching import assert_same_training, column

STACKS = "support.megatron_stacks"
MODEL = (
    "--swiglu --disable-bias-linear --position-embedding-type rope --normalization RMSNorm "
    "--global-batch-size 2 --moe-z-loss-coeff 0.01 --moe-router-score-function sigmoid "
    "--moe-router-enable-expert-bias"
)


@pytest.mark.parametrize(
    "more", ["--mtp-num-layers 2 --moe-layer-freq [0,1]", "--mtp-num-layers 1 --moe-layer-freq 2"]
)
def test_multi_token_prediction(megatron, tiny, more):
    stacks = megatron.ranks(1).of(STACKS)
    found = stacks.with_stack("stock", "beside_megatrons_own", f"{tiny} {MODEL} {more}", 20)
    assert_same_training(found)
    experts = [name for name in found[0][1]["gradients"] if name.endswith("moe.experts.w_in")]
    assert sum(".mtp." in name for name in experts) == (2 if "[0,1]" in more else 0)


def test_one_layer_that_predicts_at_every_depth(newest, tiny):
    flags = f"{tiny} {MODEL} --mtp-num-layers 2 --mtp-use-repeated-layer"
    assert_same_training(newest.ranks(1).beside_megatrons_own(flags, 20))


def test_a_hybrid_model(megatron, tiny):
    pattern, more = ("*EE/*E", "--mtp-num-layers 1") if megatron.is_newest else ("*EE", "")
    flags, stacks = f"{tiny} {MODEL} --num-layers 3 {more}", megatron.ranks(1).of(STACKS)
    assert_same_training(
        stacks.with_stack(pattern, "beside_megatrons_own", flags, 20, base="HYBRID")
    )


def test_megatrons_own_hybrid_spec_gets_our_slots(megatron):
    (layers,) = megatron.ranks(1).of(STACKS).layers_of_the_stock_stack()
    assert layers["moe_layer"] == (True, True)
    assert layers["attention_layer"] == (True, False)


def test_qwen3_nexts_attention(newest, tiny):
    flags = (
        f"{tiny} {MODEL} --experimental-attention-variant gated_delta_net "
        "--linear-attention-freq 2 --linear-conv-kernel-dim 2 --linear-key-head-dim 4 "
        "--linear-value-head-dim 4 --linear-num-key-heads 2 --linear-num-value-heads 4"
    )
    found = newest.ranks(1).of(STACKS).qwen3_next(flags, 20)
    assert_same_training(found)
    assert any("conv1d" in name for name in found[0][1]["gradients"])


@pytest.mark.parametrize(("stack", "base"), [("own layer", "OWN_LAYER"), ("own function", None)])
def test_a_users_own_layer(megatron, tiny, stack, base):
    stacks = megatron.ranks(1).of(STACKS)
    found = stacks.with_stack(stack, "beside_megatrons_own", f"{tiny} {MODEL}", 20, base=base)
    assert_same_training(found)


def test_a_bare_block_takes_the_spec_too(megatron, tiny):
    flags = f"{tiny} {SPEC} --moe-layer-freq [0,1]"
    assert megatron.ranks(1).of(STACKS).layers_of_a_bare_block(flags) == [["MLP", "FusedMoELayer"]]


@pytest.mark.parametrize(
    ("stack", "base", "more", "message"),
    [
        ("own layer", "OWN_MOE", "", "a part of your own, OwnMoE"),
        ("own layer", "DENSE", "", "has no MoE layer"),
        ("own layer", "MISSPELT", "", "cannot be imported"),
        ("own layer", "with_stack", "", "moe_megatron.with_our_layers"),
        ("own layer", "OWN_LAYER", "--moe-layer-freq 2 --moe-experts-per-layer 8", "layer 2 of"),
        ("*E", None, "", "needs Transformer Engine"),
        ("*E", "HYBRID", "--moe-experts-per-layer 8", "not supported in a hybrid model"),
    ],
)
def test_a_spec_that_cannot_be_served_is_refused(megatron, tiny, stack, base, more, message):
    stacks = megatron.ranks(1).of(STACKS)
    assert message in stacks.with_stack(stack, "refusal", f"{tiny} {SPEC} {more}", base=base)[0]


@pytest.mark.parametrize(("stack", "base"), [("stock", None), ("*E", "HYBRID")])
def test_a_run_gains_and_loses_the_spec(megatron, tiny, tmp_path, stack, base):
    flags = f"{tiny} {MODEL}" + (" --mtp-num-layers 1" if stack == "stock" else "")

    def losses(more, steps, **options):
        stacks = megatron.ranks(1).of(STACKS)
        (records,) = stacks.with_stack(
            stack, "train", f"{flags} {more}", steps, base=base, **options
        )
        return column(records, "loss")

    runs = [losses(f"{spec} --save {tmp_path}", 2, save=True) for spec in ("", SPEC, "")]
    assert [loss for run in runs for loss in run] == pytest.approx(losses("", 6), abs=1e-5)
