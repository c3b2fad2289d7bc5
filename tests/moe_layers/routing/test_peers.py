"""The presets beside the peers that they are named after."""

import pytest
import torch
import transformers
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.mixtral import modeling_mixtral
from transformers.models.qwen3_moe import modeling_qwen3_moe

from moe_layers import Capacity, MoE, MoEConfig, Noise, presets
from support.oracle import assert_close
from support.peer_fixtures import assert_equals_peer, cases_of, recorded, results

EXPERTS = {"activation": "relu", "bias": True}


@pytest.mark.parametrize(("case", "tutel"), cases_of("tutel").items())
def test_tutel(case, tutel):
    capacity = {"factor": abs(tutel["capacity_factor"])} if tutel["capacity_factor"] else None
    if tutel.get("batch_prioritized_routing"):
        capacity["overflow"] = "batch_priority"
    routing = {
        "score": {"top": "softmax", "cosine_top": "cosine"}[tutel["type"]],
        "cosine_dim": tutel.get("proj_dim"),
        "renormalize": tutel.get("normalize_gate"),
        "weigh": "output" if tutel.get("is_postscore", True) else "input",
    }
    config = MoEConfig.from_preset(
        "tutel", 8, 6, 6, top_k=tutel["k"], capacity=capacity, routing=routing, **EXPERTS
    )
    assert (assert_equals_peer(MoE(config), "tutel", case) > 0) == (case != "dropless")


def deepspeed_layer(settings):
    capacity = {
        "factor": settings.get("capacity_factor", 1),
        "eval_factor": settings.get("eval_capacity_factor"),
        "minimum": settings.get("min_capacity", 4),
        "drop": settings.get("drop_tokens", True),
    }
    config = MoEConfig.from_preset(
        "deepspeed", 8, 6, 6, top_k=settings["k"], noise=Noise(), **EXPERTS,
        capacity=capacity | ({"overflow": "position"} if settings["k"] == 1 else {}),
        shared={"hidden_dim": 6, "gate": "residual"} if settings.get("use_residual") else {},
    )  # fmt: skip
    return MoE(config).train(settings["training"])


@pytest.mark.parametrize("case", sorted(cases_of("deepspeed").keys() - {"top1"}))
def test_deepspeed(case):
    layer = deepspeed_layer(cases_of("deepspeed")[case])
    assert (assert_equals_peer(layer, "deepspeed", case) > 0) == (case != "top1_dropless")


def test_deepspeeds_top_1_overflow():
    """Without `use_rts` it leaves the survivors to a tie in `topk`, so we queue its own first."""
    layer = deepspeed_layer(cases_of("deepspeed")["top1"])
    weights, x, grad, expected = recorded("deepspeed", "top1")
    layer.load_state_dict(weights)
    dropped = ~expected["y"].any(-1).flatten()
    order = dropped.argsort(stable=True)
    found, out = results(layer, x.flatten(0, 1)[order], grad.flatten(0, 1)[order])
    for name in ("y", "grad/x"):
        found[name] = found[name][order.argsort()].view(x.shape)
    assert_close(found, expected, 1e-5)
    assert out.stats.dropped == dropped.float().mean() > 0


def live_peer(name):
    """The block, its balance loss, and our config for it."""
    sizes = {"hidden_size": 16, "experts_implementation": "eager"}
    if name == "mixtral":
        config = transformers.MixtralConfig(intermediate_size=12, num_local_experts=32, **sizes)
        return modeling_mixtral.MixtralSparseMoeBlock(config), modeling_mixtral, config
    sizes["moe_intermediate_size"] = 12
    if name == "qwen3":
        config = transformers.Qwen3MoeConfig(num_experts=32, norm_topk_prob=True, **sizes)
        return modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(config), modeling_qwen3_moe, config
    config = transformers.DeepseekV3Config(n_routed_experts=32, **sizes)
    return DeepseekV3MoE(config), None, config


def under_our_names(tensors):
    found = {
        "router.weight": tensors["gate.weight"],
        "experts.w_in": tensors["experts.gate_up_proj"],
        "experts.w_out": tensors["experts.down_proj"],
    }
    if shared := [tensors[key] for key in tensors if key.startswith("shared_experts.")]:
        gate, up, down = shared
        found["shared.expert.w_in"] = torch.cat([gate, up])[None]
        found["shared.expert.w_out"] = down[None]
    return found


@pytest.mark.parametrize("name", ["mixtral", "qwen3", "deepseek_v3"])
def test_transformers_with_its_default_routing(name):
    block, module, config = live_peer(name)
    for tensor in block.state_dict().values():
        tensor.normal_(std=0.3)
    layer = MoE(MoEConfig.from_preset(name, 16, 12, 32))
    bias = {} if module else {"router.balancing.bias": block.gate.e_score_correction_bias}
    layer.load_state_dict(under_our_names(block.state_dict()) | bias)
    x, grad = torch.randn(2, 3, 17, 16)

    theirs, ours = x.clone().requires_grad_(), x.clone().requires_grad_()
    y, out = block(theirs), layer(ours)
    ours_loss = loss = torch.zeros(())  # it has none for DeepSeek-V3
    if module:
        logits = (block.gate(theirs)[0],)
        unweighted = module.load_balancing_loss_func(logits, 32, config.num_experts_per_tok)
        loss, ours_loss = 1000 * config.router_aux_loss_coef * unweighted, 1000 * out.aux_loss
    ((y * grad).sum() + loss + (out.hidden * grad).sum() + ours_loss).backward()
    assert_close(
        {"y": out.hidden, "loss": ours_loss, "x": ours.grad}
        | {key: p.grad for key, p in layer.named_parameters()},
        {"y": y, "loss": loss, "x": theirs.grad}
        | under_our_names({key: p.grad for key, p in block.named_parameters()}),
        1e-5,
    )


@pytest.mark.parametrize("name", presets.PRESET.rule.choices)
def test_a_preset_only_fills_in_options(name):
    plain = MoEConfig(8, 6, 16, 3)
    groups = ("routing", "noise", "losses", "capacity", "shared")
    overrides = {group: getattr(plain, group) for group in groups}
    assert MoEConfig.from_preset(name, 8, 6, 16, top_k=3, **overrides) == plain
    assert MoE(MoEConfig.from_preset(name, 8, 6, 8))(torch.randn(5, 8)).hidden.isfinite().all()


def test_a_dict_changes_part_of_a_group():
    config = MoEConfig.from_preset("fairseq", 8, 6, 4, capacity={"eval_factor": 3})
    assert config.capacity == Capacity(1, eval_factor=3, rounding="per_choice", overflow="choice")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mixtrall", {}, "one of switch, gshard"),
        ("tutel", {"capacity": {"facter": 2}}, "did you mean capacity.factor"),
        ("tutel", {"capacity": 2}, "use a dict"),
        ("qwen3", {"top_k": "many"}, "top_k='many'"),
    ],
)
def test_a_wrong_preset_or_override_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        MoEConfig.from_preset(name, 8, 6, 8, **options)
