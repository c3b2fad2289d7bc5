"""The two architectures, their flags, and the traps of the host."""

import copy
import math

import pytest
import torch
from fairseq.dataclass.utils import compose
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

from moe_fairseq.model.architectures import moe_layers_of
from moe_layers import Capacity, MoEConfig
from moe_layers.convert.formats.fairseq import SHADOWS
from support.fairseq_runs import DENSE_LM, DENSE_TRANSLATION, LM, TRANSLATION, build, configure
from support.oracle import assert_close
from support.peer_fixtures import assert_equals_peer, cases_of

on_both_models = pytest.mark.parametrize("flags", [LM, TRANSLATION], ids=["lm", "translation"])


def moe_names(model):
    return [
        name.removesuffix(".moe_layer")
        for name, m in model.named_modules()
        if m in moe_layers_of(model)
    ]


def gradients(model, criterion, batch):
    model.zero_grad()
    loss, _, log = criterion(model, batch)
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}, log


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (f"{LM} --decoder-layers 4 --moe-freq 2", ["decoder.layers.1", "decoder.layers.3"]),
        (f"{LM} --decoder-moe-layers 0", ["decoder.layers.0"]),
        (f"{LM} --moe-freq 2 --decoder-layers-to-keep 1,2", ["decoder.layers.0"]),
        (TRANSLATION, ["encoder.layers.1", "decoder.layers.1"]),
        (f"{TRANSLATION} --moe-freq 0 --encoder-moe-freq 2", ["encoder.layers.1"]),
        (f"{TRANSLATION} --moe-freq 0 --decoder-moe-freq 2", ["decoder.layers.1"]),
        (f"{LM} --arch moe_transformer_lm_gpt --moe-freq 2", ["decoder.layers.1"]),
        (f"{DENSE_LM} --arch moe_transformer_lm", []),
    ],
)
def test_which_layers_are_moe(data, flags, expected):
    assert moe_names(build(data, flags)[0]) == expected


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("--moe-gating-use-fp32 --use-moe-pad-mask --moe-second-expert-policy all", {}),
        ("--moe-eval-capacity-token-fraction 1 --moe-expert-ffn-dim 0", {}),
        ("--moe-eval-capacity-token-fraction -1", {}),
        ("--moe-top1-expert --moe-expert-ffn-dim 10", {"top_k": 1, "hidden_dim": 10}),
        ("--activation-fn gelu_accurate", {"activation": "gelu_tanh"}),
        ("--activation-dropout 0.25", {"dropout": 0.25}),
        ("--moe-activation swiglu --moe-bias false", {"activation": "swiglu", "bias": False}),
        ("--moe-top-k 3 --moe-capacity-factor 2", {"top_k": 3, "capacity": Capacity(2)}),
    ],
)
@pytest.mark.parametrize("base", [LM, TRANSLATION], ids=["lm", "translation"])
def test_flags_become_the_config(data, base, flags, changes):
    expected = {"hidden_dim": 24, "num_experts": 4, "activation": "relu", "bias": True} | changes
    assert moe_layers_of(build(data, f"{base} {flags}")[0])[0].config == MoEConfig(16, **expected)


@pytest.mark.parametrize(
    "flag",
    [
        "--moe-second-expert-policy sample",
        "--moe-eval-capacity-token-fraction 0.25",
        "--moe-experts-per-layer 4,4,4",
        "--moe-second-expert-policy all --moe-noise-second-expert random",
        "--moe-expert-parallel-size 2",
        "--moe-batch-prioritized-routing",
        "--moe-normalize-expert-grad sqrt_world_size",
        "--scale-fc",
        "--quant-noise-pq 0.1",
        "--activation-fn tanh",
        "--moe-top-k 5",
        "--moe-top-k 2 --moe-top1-expert",
        "--moe-expert-count 0",
        "--moe-freq 3",
        "--moe-freq -1",
        "--decoder-moe-layers 2",
        "--encoder-moe-freq 1",
        "--moe-backend cuda",
        "--moe-gate-loss-wt -1",
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(data, flag):
    with pytest.raises(ValueError, match=flag.split()[0]):
        build(data, f"{LM} {flag}")


@pytest.mark.parametrize(
    ("stock", "base"), [("transformer_lm", DENSE_LM), ("transformer", DENSE_TRANSLATION)]
)
def test_all_stock_flags_are_taken(data, stock, base):
    def settings(arch):
        model = configure(data, f"{base} --arch {arch}").model
        values = dict(model) if hasattr(model, "keys") else vars(model)
        return {key: value for key, value in values.items() if key not in ("_name", "arch")}

    assert settings(stock).items() <= settings(f"moe_{stock}").items()


@pytest.mark.parametrize(
    ("dense_flags", "flags"),
    [
        (f"{DENSE_LM} --arch transformer_lm", LM),
        (f"{DENSE_TRANSLATION} --arch transformer", TRANSLATION),
    ],
)
@pytest.mark.parametrize("more", ["", "--decoder-normalize-before --activation-fn gelu_accurate"])
def test_experts_that_all_copy_the_dense_layer_give_the_stock_model(data, dense_flags, flags, more):
    dense, _, batch = build(data, f"{dense_flags} {more}")
    model, _, _ = build(data, f"{flags} {more}")
    stock = dense.state_dict()
    names = {
        "w_in": "fc1.weight",
        "w_out": "fc2.weight",
        "in_proj.bias": "fc1.bias",
        "out_proj.bias": "fc2.bias",
    }
    for name, weight in model.state_dict().items():
        layer, _, part = name.partition("moe_layer.experts.")
        if part or name in stock:
            weight.copy_(stock[layer + names[part]] if part else stock[name])
    real = batch["target"] != 1
    torch.testing.assert_close(
        model(**batch["net_input"])[0][real], dense(**batch["net_input"])[0][real]
    )


def test_the_encoders_fast_path_does_not_skip_the_experts(data):
    model, _, batch = build(data, f"{TRANSLATION} --activation-fn relu")
    expected, _ = model(**batch["net_input"])
    loaded, _, _ = build(data, f"{TRANSLATION} --activation-fn relu")
    loaded.load_state_dict(model.state_dict())
    with torch.no_grad():
        found, extra = loaded.eval()(**batch["net_input"])
    torch.testing.assert_close(found, expected)
    assert len(extra["l_aux"]) == 2
    assert "encoder.layers.1.fc1_weight" not in model.state_dict()


def test_an_encoder_layer_without_the_fast_paths_weights_trains(data, monkeypatch):
    """As on fairseq's main branch, which also calls itself 0.12.2."""

    def build_without(layer, *arguments, plain=TransformerEncoderLayerBase.__init__, **options):
        plain(layer, *arguments, **options)
        for name in SHADOWS:
            delattr(layer, name)

    monkeypatch.setattr(TransformerEncoderLayerBase, "__init__", build_without)
    found, _ = gradients(*build(data, TRANSLATION))
    assert found["encoder.layers.1.moe_layer.experts.w_in"].any()


def test_the_tests_quick_way_to_a_config_gives_fairseqs(data):
    configure(data, f"{LM} --update-freq 1,2,3 --moe-top-k 3 --bf16")
    flags = f"{LM} --update-freq 2 --moe-losses-z 0.1 --adam-betas (0.8,0.9)"
    assert configure(data, flags) == configure(data, flags, compose)


@on_both_models
@pytest.mark.parametrize("recompute", ["--checkpoint-activations", "--offload-activations"])
def test_activation_checkpointing_changes_no_gradient_and_no_log(data, flags, recompute):
    def results(more):
        torch.manual_seed(0)
        more += " --moe-gate-loss-wt 5 --activation-dropout 0.1 --moe-routing-balancing-bias true"
        model, criterion, batch = build(data, f"{flags} {more}")
        found, log = gradients(model, criterion, batch)
        counts = [layer.router.balancing.own_load for layer in moe_layers_of(model)]
        assert torch.equal(torch.stack(counts), log["moe_loads"]), "the bias counts each call once"
        return found, log

    (expected, expected_log), (found, log) = results(""), results(recompute)
    # The key's bias has no gradient but rounding noise.
    assert_close(
        *({k: v for k, v in g.items() if "k_proj.bias" not in k} for g in (found, expected))
    )
    torch.testing.assert_close(log, expected_log)


@on_both_models
@pytest.mark.parametrize(("method", "share"), [("average", 0.5), ("sum", 1)])
def test_the_loss_is_inner_plus_weight_times_size_times_gate(data, flags, method, share):
    model, criterion, batch = build(
        data, f"{flags} --moe-gate-loss-wt 0.3 --moe-gate-loss-combine-method {method}"
    )
    loss, size, log = criterion(model, batch)
    gate = share * sum(model(**batch["net_input"])[1]["l_aux"])
    assert loss.item() == pytest.approx((log["inner_loss"] + 0.3 * size * gate).item())
    router = moe_layers_of(model)[0].router.weight
    weighted, _ = gradients(model, criterion, batch)
    criterion.gate_loss_weight = 0
    plain, _ = gradients(model, criterion, batch)
    name = next(name for name, p in model.named_parameters() if p is router)
    (expected,) = torch.autograd.grad(0.3 * size * gate, router)
    torch.testing.assert_close(weighted[name] - plain[name], expected, atol=1e-5, rtol=1e-4)


@on_both_models
def test_metrics_have_the_branchs_names_and_perplexity_has_no_gate_loss(data, flags):
    from fairseq import metrics

    model, criterion, batch = build(data, f"{flags} --moe-gate-loss-wt 1")
    _, size, log = criterion(model, batch)
    with metrics.aggregate(new_root=True) as meters:
        criterion.reduce_metrics([log, log])
    found = meters.get_smoothed_values()
    assert found["ppl"] == pytest.approx(
        math.exp(log.get("nll_loss", log["inner_loss"]) / size), rel=1e-3
    )
    assert found["loss"] == pytest.approx(
        found["inner_loss"] + found["moe_gate_loss"] / math.log(2), abs=2e-3
    )
    assert 0 < found["entropy_gating"] <= math.log(4)
    for choice in "12":
        assert found[f"overflow_expert{choice}"] == 0
        assert found[f"expert{choice}_balance_bottom"] <= 25 <= found[f"expert{choice}_balance_top"]
        assert 0 <= found[f"unused_expert{choice}_count"] < 4


@on_both_models
def test_padding_reaches_no_expert_and_no_loss(data, flags):
    model, criterion, batch = build(data, flags)
    _, _, expected = criterion(model, batch)
    assert expected["moe_loads"][-1].sum() == 2 * batch["ntokens"] < 2 * batch["target"].numel()
    inputs = batch["net_input"]
    for owner, key in [
        (batch, "target"),
        *((inputs, key) for key in inputs if key.endswith("tokens")),
    ]:
        owner[key] = torch.nn.functional.pad(owner[key], (0, 3), value=1)
    torch.testing.assert_close(criterion(model, batch)[2], expected)


@on_both_models
def test_a_model_can_be_copied_after_a_step(data, flags):
    """As --store-ema does."""
    model, criterion, batch = build(data, f"{flags} --checkpoint-activations")
    gradients(model, criterion, batch)
    twin = copy.deepcopy(model)
    expected = model(**batch["net_input"])[0]
    moe_layers_of(model)[0].experts.w_out.data.zero_()
    assert torch.equal(twin(**batch["net_input"])[0], expected)


@on_both_models
def test_incremental_decoding_equals_the_full_pass(data, flags):
    model, _, batch = build(data, flags)
    model.eval()
    inputs, state = batch["net_input"], {}
    tokens = inputs.get("prev_output_tokens", inputs["src_tokens"])
    source = model.encoder(inputs["src_tokens"]) if hasattr(model, "encoder") else None
    full = model.decoder(tokens, source)[0]
    steps = [model.decoder(tokens[:, : t + 1], source, state)[0] for t in range(tokens.shape[1])]
    torch.testing.assert_close(torch.cat(steps, 1)[tokens != 1], full[tokens != 1])


def test_retain_dropout_reaches_the_experts(data):
    for retained in (False, True):
        model, _, batch = build(data, f"{LM} --activation-dropout 0.5")
        model.make_generation_fast_(retain_dropout=retained)
        first, second = (model(**batch["net_input"])[0] for _ in range(2))
        assert torch.equal(first, second) != retained


@pytest.mark.parametrize(("case", "branch"), cases_of("fairseq").items())
def test_the_preset_and_the_moe_branchs_flags_give_its_numbers(data, case, branch):
    sizes = "--decoder-embed-dim 8 --moe-expert-ffn-dim 6 --moe-expert-count 6"
    model, _, _ = build(data, f"{LM} {sizes} --moe-preset fairseq {branch['flags']}")
    layer = moe_layers_of(model)[0].train(branch["training"])
    assert assert_equals_peer(layer, "fairseq", case) > 0


@pytest.mark.parametrize(("flags", "weight"), [("", 1), ("--moe-gate-loss-wt 0.3", 0.3)])
def test_the_presets_defaults_are_the_branchs(data, flags, weight):
    model, criterion, batch = build(data, f"{LM} --moe-preset fairseq {flags}")
    _, log = gradients(model, criterion, batch)
    assert (log["loss"] - log["inner_loss"]) / log["moe_gate_loss"] == pytest.approx(weight, 1e-4)
    assert moe_layers_of(model)[0].config.noise.second_expert == "sampled"


def test_each_layer_has_its_own_number_of_experts(data):
    model, criterion, batch = build(
        data, f"{TRANSLATION} --moe-experts-per-layer 3,6 --moe-eom 0.2"
    )
    assert [layer.config.num_experts for layer in moe_layers_of(model)] == [3, 6]
    assert moe_layers_of(model)[0].config.noise.output_masking == 0.2
    loads = gradients(model, criterion, batch)[1]["moe_loads"]
    assert loads.shape == (2, 6)
    assert not loads[0, 3:].any()
