"""A few tokens without gradients take one C++ call, which gives what the layer gives in fp64."""

import copy
import dataclasses

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parametrize, prune
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from moe_layers import Losses, MoE, MoEConfig, Routing, Shared
from moe_layers.config import ACTIVATIONS
from moe_layers.experts import decoding
from support.oracle import assert_close, make_layer, per_token, relative_error
from support.routings import DETERMINISTIC

PLAIN = MoEConfig(20, 12, 6)
CONFIGS = {
    "steered": DETERMINISTIC["steered"],
    "deepseek": MoEConfig.from_preset("deepseek_v3", 37, 19, 32),
    "top 1": MoEConfig(7, 33, 3, 1, bias=True, routing=Routing(bias=True)),
    "after top-k": MoEConfig(
        70, 9, 17, 5, routing=Routing(score="softmax_after_top_k", groups=17, top_groups=6),
        losses=Losses(counting="first", global_batch=0.5, z=0.1), shared=Shared(hidden_dim=3),
    ),
    "threaded": MoEConfig(300, 130, 9, 3, routing=Routing(renormalize_after_drop=True)),
}  # fmt: skip


def operations(layer, x, *rest):
    with torch.no_grad(), profile() as recorded:
        layer(x, *rest)
    return {event.name.removeprefix("aten::") for event in recorded.events()}


def figures(out, real):
    stats = {name: getattr(out.stats, name) for name in ("entropy", "imbalance", "tokens")}
    own = {"hidden": out.hidden, "aux": out.aux_loss, "balance": out.balance_loss, "z": out.z_loss}
    route = {name: getattr(out.route, name)[real] for name in ("experts", "scores", "probs")}
    return own | stats | route | {("loss", name): loss for name, loss in out.stats.losses.items()}


@pytest.mark.parametrize("shape", [(), (1,), (3, 5), (2, 2, 4)], ids=str)
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@torch.no_grad()
def test_every_result_equals_the_ordinary_path_in_fp64(config, shape):
    layer, x = make_layer(config).eval(), torch.randn(*shape, config.model_dim)
    if config.routing.balancing_bias:
        layer.router.balancing.bias.normal_(std=0.1)
    padding = torch.rand(shape) < 0.3 * (len(shape) > 1)
    x[padding], real = torch.nan, ~padding.flatten()
    found, expected = layer(x, padding), copy.deepcopy(layer).double()(x.double(), padding)
    assert not operations(layer, x, padding) & {"mm", "matmul", "topk", "sort", "sum"}
    assert_close(figures(found, real), figures(expected, real))
    assert torch.equal(found.stats.tokens_per_expert, expected.stats.tokens_per_expert)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@torch.no_grad()
def test_every_activation_equals_the_oracle(activation):
    config = dataclasses.replace(PLAIN, activation=activation, bias=True)
    layer, x = make_layer(config), torch.randn(20, 9).T
    weights = {name: weight.double() for name, weight in layer.named_parameters()}
    assert relative_error(layer(x).hidden, per_token(config, weights, x.double())[0]) < 2e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_half_precision_rounds_only_the_result(dtype, autocast):
    layer, x = make_layer(PLAIN).to(torch.float32 if autocast else dtype), torch.randn(4, 20)
    x = x.to(layer.experts.w_in.dtype)
    weights = {name: weight.double() for name, weight in layer.named_parameters()}
    with torch.autocast("cpu", dtype, enabled=autocast):
        found = layer(x).hidden
        assert "_to_copy" not in operations(layer, x)
    assert found.dtype == dtype
    error = relative_error(found, per_token(PLAIN, weights, x.double())[0])
    assert error < torch.finfo(dtype).eps / 2


def test_autocast_casts_no_idle_expert_in_training_either():
    layer, x = make_layer(MoEConfig(20, 12, 64)), torch.randn(2, 20)
    with torch.autocast("cpu", torch.bfloat16), profile(record_shapes=True) as recorded:
        layer(x).hidden.sum().backward()
    copies = [event.input_shapes[0] for event in recorded.events() if event.name == "aten::copy_"]
    assert 0 < copies.count([24, 20]) <= 2 * 4
    assert copies.count([64, 24, 20]) == 1, "its gradient alone"


@torch.no_grad()
def test_a_token_that_is_not_finite_spoils_only_itself():
    layer, x = make_layer(PLAIN), torch.randn(3, 20)
    clean = layer(x).hidden
    x[1, 0] = torch.nan
    out = layer(x)
    assert torch.equal(out.hidden[::2], clean[::2])
    assert out.hidden[1].isnan().all() and out.aux_loss.isnan()


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


def strided(layer):
    layer.experts.w_out.data = 2 * layer.experts.w_out.data.mT.contiguous().mT


CHANGES = {
    "a hook": lambda layer: layer.experts.register_forward_hook(lambda *call: 2 * call[2]),
    "a parametrization": lambda layer: parametrize.register_parametrization(
        layer.experts, "w_out", Doubled()
    ),
    "pruning": lambda layer: prune.l1_unstructured(layer.router, "weight", 0.5),
    "a new weight": lambda layer: setattr(
        layer.experts, "w_in", torch.nn.Parameter(layer.experts.w_in * 2)
    ),
    "a strided weight": strided,
    "fewer experts": lambda layer: setattr(
        layer, "experts", make_layer(dataclasses.replace(PLAIN, num_experts=2)).experts
    ),
    "a new config": lambda layer: setattr(
        layer.router, "config", dataclasses.replace(PLAIN, routing=Routing(scale=2))
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_layer_that_is_changed_after_decoding_is_honoured(change):
    layer, x = make_layer(PLAIN).eval(), torch.randn(3, 20)
    with torch.no_grad():
        before = layer(x).hidden
        change(layer)
        after = layer(x).hidden
    assert relative_error(after, before) > 0.01
    assert relative_error(after, layer(x).hidden) < 2e-6


def test_parametrized_biases_outlive_their_lookup():
    layer, x = make_layer(dataclasses.replace(PLAIN, bias=True)).eval(), torch.randn(3, 20)
    for projection in layer.experts.in_proj, layer.experts.out_proj:
        parametrize.register_parametrization(projection, "bias", Doubled())
    with torch.no_grad():
        found = layer(x).hidden
    assert relative_error(found, layer(x).hidden) < 2e-6


@torch.no_grad()
def test_a_weight_that_is_replaced_during_the_call_stays_alive(monkeypatch):
    layer, x, kernel = make_layer(PLAIN).eval(), torch.randn(3, 20), decoding._kernel()
    expected, old = layer(x).hidden, StorageWeakRef(layer.experts.w_in.untyped_storage())

    def as_another_thread_might(fields):
        layer.experts.w_in.data = torch.zeros_like(layer.experts.w_in)
        assert not old.expired()
        return kernel(fields)

    monkeypatch.setattr(decoding, "_kernel", lambda: as_another_thread_might)
    assert torch.equal(layer(x).hidden, expected)
    assert old.expired()


def test_what_training_needs_still_happens_without_gradients():
    x = torch.randn(3, 20)
    with torch.no_grad():
        counting = MoE(dataclasses.replace(PLAIN, routing=Routing(balancing_bias=True)))
        counting(x)
        assert counting.router.balancing.own_load.sum() == 6
        dropping = MoE(dataclasses.replace(PLAIN, dropout=0.5))
        assert not torch.equal(dropping(x).hidden, dropping(x).hidden)
        with FlopCounterMode(display=False) as counter:
            dropping.eval()(x)
        assert counter.get_total_flops() > 0
        dropping = MoE(dataclasses.replace(dropping.config, shared=Shared(hidden_dim=32))).eval()
        dropping.shared.train()
        assert not torch.equal(dropping(x).hidden, dropping(x).hidden)
    layer = make_layer(PLAIN).eval()
    first = checkpoint(lambda x: layer(x).hidden, x.requires_grad_(), use_reentrant=True)
    assert "mm" in operations(lambda x: checkpoint(layer, x, use_reentrant=True), x)
    assert relative_error(first, layer(x).hidden) < 2e-6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(2, 21),), "model_dim=20"),
        ((torch.zeros(2, 20).half(),), "cast it"),
        ((torch.zeros(2, 20), torch.zeros(2)), "torch.bool"),
        ((torch.zeros(2, 20), torch.zeros(3).bool()), "it must be"),
        ((torch.zeros(2, 20), [False, True]), "torch.bool"),
    ],
)
@torch.no_grad()
def test_bad_input_gets_the_layers_errors(arguments, message):
    with pytest.raises(ValueError, match=message):
        MoE(PLAIN).eval()(*arguments)


@torch.no_grad()
def test_a_kernel_that_fails_its_self_check_is_not_used(monkeypatch):
    monkeypatch.setattr(decoding, "activation_fields", lambda *_: (4, 0.0, 0.0, 1.0))
    monkeypatch.setattr(decoding, "_passes_self_check", decoding._passes_self_check.__wrapped__)
    with pytest.warns(RuntimeWarning, match="decoding kernel fails its self-check"):
        assert "mm" in operations(MoE(PLAIN), torch.randn(2, 20))


@pytest.mark.parametrize("gradients", [False, True])
def test_statistics_outlive_the_callers_mask(gradients):
    layer, padding = make_layer(PLAIN), torch.arange(8) % 2 == 0
    with torch.set_grad_enabled(gradients):
        stats = layer(torch.randn(8, 20), padding).stats
    before = stats.entropy
    padding.fill_(False)
    assert stats.entropy == before


def test_a_hook_on_the_experts_biases_runs():
    layer, x = make_layer(dataclasses.replace(PLAIN, bias=True)), torch.randn(2, 20)
    layer.experts.in_proj.register_forward_hook(lambda *call: call[2] + 1)
    expected = layer(x).hidden.detach()
    with torch.no_grad():
        torch.testing.assert_close(layer(x).hidden, expected)


def test_the_self_check_passes_when_it_first_runs_under_reentrant_checkpointing():
    with torch.no_grad(), torch.autograd.forward_ad._set_fwd_grad_enabled(False):
        assert decoding._passes_self_check.__wrapped__()
