import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.activations import ACT2FN

from moe_layers import ConfigError, functional
from moe_layers.kernels.ops.experts import Operands
from support.backends import on_every_backend
from support.transformers_models import (
    assert_same,
    gradients,
    output_and_gradients,
    tiny,
    tiny_architecture,
    tokens,
)

GATES = {
    "silu", "swish", "quick_gelu", "gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_accurate",
    "gelu_pytorch_tanh", "gelu_python_tanh",
}  # fmt: skip


def pair(**changes):
    return [tiny(attention="eager", experts=name, **changes) for name in ("moe_layers", "eager")]


def test_each_of_transformers_activations_is_computed_right_or_refused():
    ours, eager = (model.model.layers[0].mlp.experts for model in pair())
    inputs = 8 * torch.randn(30, 32), torch.randint(4, (30, 1)), torch.rand(30, 1)
    accepted = set()
    for name in ACT2FN:
        ours.act_fn = eager.act_fn = ACT2FN[name]
        try:
            found = ours(*inputs)
        except ConfigError as error:
            assert type(ours.act_fn).__name__ in str(error)
        else:
            accepted.add(name)
            assert_same({name: found}, {name: eager(*inputs)})
    assert accepted == GATES


@pytest.mark.parametrize("kind", ["another", "learned", "sliced", "dropout"])
def test_a_gate_of_ones_own_is_refused_even_after_a_first_call(kind):
    experts, slope = tiny().eval().model.layers[0].mlp.experts, torch.ones((), requires_grad=True)
    inputs, stock = (
        (torch.randn(9, 32), torch.randint(4, (9, 1)), torch.rand(9, 1)),
        experts._apply_gate,
    )
    experts(*inputs)
    experts._apply_gate = {
        "another": lambda x: stock(x).tanh(),
        "learned": lambda x: stock(x) * slope,
        "sliced": lambda x: x[:, :16].tanh() * x[:, 16:],
        "dropout": lambda x: torch.dropout(stock(x), 0.5, experts.training),
    }[kind]
    if kind == "dropout":
        experts(*inputs)
        experts.train()
    with torch.inference_mode(), pytest.raises(ConfigError, match="_apply_gate that it was given"):
        experts(*inputs)


@on_every_backend
def test_gemmas_gate_on_every_back_end(backend, device):
    eager = tiny(experts="eager", hidden_act="gelu_pytorch_tanh").model.layers[0].mlp.experts
    x, choices, scores = 4 * torch.randn(30, 32), torch.randint(4, (30, 1)), torch.rand(30, 1)
    inputs = [one.to(device) for one in (x, choices, scores)]
    weights, results = [*eager.to(device).parameters()], []
    for y in (
        functional.experts(*inputs, *weights, None, None, "geglu_tanh", backend),
        eager(*inputs),
    ):
        results.append(dict(enumerate([y, *torch.autograd.grad(y.square().sum(), weights)])))
    assert_same(*results)


def test_it_compiles_as_one_graph_from_the_first_call():
    ours, eager = (model.model.layers[0].mlp for model in pair())
    x, compiled = torch.randn(2, 9, 32), torch.compile(ours, backend="eager", fullgraph=True)
    assert_same({"y": compiled(x)}, {"y": eager(x)})


@pytest.mark.parametrize("limit", [0.5, 7.0, 100.0])
def test_a_clamp_after_the_activation_is_refused(limit):
    model = tiny_architecture("step3p7", swiglu_limits=[limit] * 4)
    model.set_experts_implementation("moe_layers")
    if limit == 100:  # there SiLU is the identity, so the order does not matter
        assert model(tokens())[0].isfinite().all()
        return
    with pytest.raises(ConfigError, match=rf"Step3p7Experts \(SiLUActivation, limit {limit}\)"):
        model(tokens())


def test_the_kernels_read_the_models_own_memory(monkeypatch):
    seen, work = [], Operands.work
    monkeypatch.setattr(Operands, "work", lambda *args: seen.append(work(*args)) or seen[-1])
    model = tiny()
    model(tokens())
    experts = model.model.layers[-1].mlp.experts
    assert seen[-1].w_in.data_ptr() == experts.gate_up_proj.data_ptr()
    assert seen[-1].w_out.data_ptr() == experts.down_proj.data_ptr()


@pytest.mark.parametrize("name", ["qwen3_moe", "ergo"])
def test_a_choice_of_another_ranks_expert_is_skipped(name):
    model = tiny_architecture(name)
    experts = next(one for one in model.modules() if hasattr(one, "has_gate"))
    x, choices, scores = torch.randn(30, 32), torch.randint(6, (30, 2)), torch.rand(30, 2)
    expected = experts(x, choices.clamp(max=3), scores * (choices < 4))
    model.set_experts_implementation("moe_layers")
    assert_same({"y": experts(x, choices, scores)}, {"y": expected})


def test_router_losses_under_gradient_checkpointing():
    results = []
    for model in pair():
        model.gradient_checkpointing_enable()
        out = model(tokens(), labels=tokens(), output_router_logits=True)
        out.loss.backward()
        results.append({"aux": out.aux_loss, "logits": out.router_logits[1], **gradients(model)})
    assert_same(*results)


def test_stock_transformers_loads_what_it_saves_and_generates_the_same(tmp_path):
    ours = tiny().eval()
    ours.save_pretrained(tmp_path)
    assert "moe_layers" not in (tmp_path / "config.json").read_text()
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert ours.state_dict().keys() == stock.state_dict().keys()
    assert torch.equal(*(m.generate(tokens(length=9), max_new_tokens=8) for m in (ours, stock)))


def test_lora_on_the_experts():
    results, targets = [], ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    for model in pair():
        torch.manual_seed(0)
        lora = LoraConfig(
            r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        results.append(output_and_gradients(get_peft_model(model, lora), tokens()))
    assert sum("lora" in name and bool(one.any()) for name, one in results[0].items()) == 8
    assert_same(*results)


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_near_to_fp32_as_eager(autocast):
    ours, eager = (model.model.layers[0].mlp.experts for model in pair())
    x, choices, scores = torch.randn(99, 32), torch.randint(4, (99, 1)), torch.rand(99, 1)
    exact, dtype = eager(x, choices, scores), torch.float32 if autocast else torch.bfloat16
    with torch.autocast("cpu", enabled=autocast):
        found, theirs = (one.to(dtype)(x.to(dtype), choices, scores) for one in (ours, eager))
    assert found.dtype == dtype
    assert (found - exact).norm() <= 2 * (theirs - exact).norm()
