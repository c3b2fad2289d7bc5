"""Model FLOPs beside torch's own count. Megatron's count is compared in its adapter's tests."""

import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from moe_layers import SparseAttention, layouts
from moe_recipes.hosts.flops import flops_per_token, keys_read
from moe_recipes.recipe.loading import load
from support.processes import run

LENGTH, VOCAB = 12, 50
SIZES = [f"data.sequence_length={LENGTH}", "model.dim=16", "model.heads=4", "model.ffn_dim=24"]


def counted(forward):
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        forward().sum().backward()
    return counter.get_total_flops() / LENGTH


def masked_half(layers, width):
    """The reference works out the whole square, in two matmuls and three passes."""
    return layers * 3 * 2 * 2 * width * LENGTH / 2


def test_a_language_model_with_shared_experts_and_grouped_heads():
    from transformers import Qwen2MoeConfig, Qwen2MoeForCausalLM

    config = Qwen2MoeConfig(
        vocab_size=VOCAB, hidden_size=16, num_attention_heads=4, num_key_value_heads=2,
        num_hidden_layers=3, mlp_only_layers=[0], intermediate_size=24, num_experts=5,
        num_experts_per_tok=2, moe_intermediate_size=8, shared_expert_intermediate_size=20,
        attn_implementation="eager", experts_implementation="eager",
    )  # fmt: skip
    model = Qwen2MoeForCausalLM(config)
    found = counted(lambda: model(torch.arange(LENGTH)[None]).logits)
    keys = ["model.layers=3", "model.dense_layers=1", "model.kv_heads=2", "model.activation=swiglu"]
    keys += ["moe={num_experts: 5, hidden_dim: 8, shared: {hidden_dim: 20, gate: sigmoid}}"]
    ours = flops_per_token(load("megatron_gpt_tiny", SIZES + keys), VOCAB)
    rotary_angles = 4  # one more matmul there, of a head's width
    assert ours == pytest.approx(found - masked_half(3, 16), abs=rotary_angles)


def test_a_translation_model():
    model, output = torch.nn.Transformer(16, 4, 3, 2, 24, batch_first=True), torch.nn.Linear(16, 50)
    source, target = torch.randn(2, 1, LENGTH, 16, requires_grad=True)
    found = counted(lambda: output(model(source, target)))
    recipe = load("fairseq_translation_tiny", [*SIZES, "model.encoder_layers=3", "moe=null"])
    assert flops_per_token(recipe, VOCAB) == found - masked_half(2, 16)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (layouts.Window, {"size": 20, "first_tokens": 30}),
        (layouts.TopK, {"num_blocks": 4}),
        (layouts.BigBird, {"different_layout_per_head": True}),
        (layouts.Fixed, {"num_local_blocks": 2}),
        (layouts.Longformer, {"global_block_indices": (2,)}),
    ],
)
def test_the_keys_are_those_that_the_attention_gives_a_weight(kind, options, causal):
    length = 128 if kind is layouts.TopK else 121
    layout = kind(block=16, attention="unidirectional" if causal else "bidirectional", **options)
    attention = SparseAttention(layout, 2, 160, causal, backend="torch")
    q, k = torch.randn(2, 1, 2, length, 128)
    weights = attention(q, k, torch.eye(length, 128).expand(1, 2, -1, -1))
    found = weights.count_nonzero().item() / (2 * length)
    assert keys_read(layout, 2, length, 160, causal) == pytest.approx(found)


def test_a_long_grid_is_sampled_closely():
    layout = layouts.Fixed(attention="unidirectional")
    blocks = layout.build(1, 2048).sum().item() - 2048 * 7.5 / 16  # the diagonal is cut
    assert keys_read(layout, 1, 2**15, 2**15, True) == pytest.approx(blocks / 128, rel=0.01)


def test_a_sparse_attention_that_sees_everything_costs_as_much_as_the_dense_one():
    def flops(*keys):
        return flops_per_token(load("megatron_gpt_tiny", keys), VOCAB)

    assert flops("attention.mode=dense") == flops("attention.mode=window") == flops()
    one, both = (flops(f"attention={{mode: window, size: 8, layers: {n}}}") for n in ([1], [0, 1]))
    assert flops() - one == pytest.approx(one - both)
    assert both < one


def test_no_host_is_imported():
    code = (
        "import sys; from moe_recipes.hosts.flops import flops_per_token as f;"
        "from moe_recipes.recipe.loading import load; f(load('megatron_deepseek_v3'), 1);"
        "print(sorted({'torch', 'megatron', 'fairseq'} & set(sys.modules)))"
    )
    assert run(sys.executable, "-c", code, warm=False).stdout.strip() == "[]"
