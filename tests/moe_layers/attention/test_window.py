"""What pretrained models need: exact windows, sinks, soft-capping and narrow values."""

import random
from types import SimpleNamespace

import pytest
import torch

from moe_layers import SparseAttention, layouts
from support.attention_oracle import expected_results, found_results, projections, results
from support.backends import on_every_backend
from support.oracle import assert_close


@on_every_backend
@pytest.mark.parametrize("seed", range(10))
def test_windows_with_every_option(backend, device, seed):
    pick, block = random.Random(seed).choice, (16, 32, 16, 16, 64, 16, 32, 16, 16, 128)[seed]
    length, dim = min(3 * block, 140) + pick([-1, 0, 7]), pick([8, 20, 72])
    layout = layouts.Window(
        size=(1, block, 2 * block + 1, 5, 10**6)[seed // 2], first_tokens=pick([0, 4, block + 1]),
        block=block, attention=("unidirectional", "bidirectional")[seed % 2],
    )  # fmt: skip
    options = {"softcap": pick([None, 1.5, 1e4]), "scale": pick([None, -0.2]), "backend": backend}
    attention = SparseAttention(layout, 2, 4 * block, device=device, **options)
    tensors, grad = projections(
        2, 2, length, dim, key_heads=pick([1, 2]), queries=pick([length, length, 1, length - 3])
        if block < 64 else 9,
        width=pick([dim, 4, 2 * dim]), device=device,
    )  # fmt: skip
    if seed % 3 == 0:
        tensors["sink_logits"] = torch.tensor([2.0, -1.0], device=device)
    if seed == 3:
        tensors["bias"] = torch.randn(length, device=device)
    position = torch.arange(length, device=device)
    masks = {
        "padding": pick([None, torch.stack([position < 5, position % 50 == 40])]),
        "documents": pick([None, torch.stack([position >= 5, position // (block + 3)]).long()]),
    }
    found = found_results(attention, tensors, grad, **masks)
    expected = expected_results(attention, tensors, grad, **masks)
    for name in expected:  # a window of one token has gradients of exactly 0
        torch.testing.assert_close(found[name].cpu().double(), expected[name], atol=2e-5, rtol=2e-5)


def test_a_window_is_the_token_itself_those_before_it_and_the_first():
    attention = SparseAttention(layouts.Window(size=3, first_tokens=2), 1, 8)
    zeros = torch.zeros(1, 1, 8, 1)
    weights = attention(zeros, zeros, torch.eye(8)[None, None])[0, 0]
    assert weights[7].tolist() == pytest.approx([0.2, 0.2, 0, 0, 0, 0.2, 0.2, 0.2])
    assert weights[0].tolist() == [1, 0, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("sink", [-torch.inf, -1e4, 1e4])
def test_extreme_sinks_and_queries_that_see_only_theirs(sink):
    attention = SparseAttention(layouts.Window(size=4), 1, 32)
    tensors, grad = projections(1, 1, 20, 4)
    padding = torch.arange(20)[None] < 6
    plain = found_results(attention, tensors, grad, padding)
    found = found_results(attention, tensors | {"sink_logits": torch.tensor([sink])}, grad, padding)
    assert found.pop("sink_logits") == 0
    torch.testing.assert_close(found, {name: x * (sink < 0) for name, x in plain.items()})


@on_every_backend
def test_equal_to_gpt_oss_in_transformers(backend, device):
    from transformers.masking_utils import sliding_window_causal_mask_function
    from transformers.models.gpt_oss import modeling_gpt_oss as modeling

    tensors, grad = projections(1, 4, 70, 16, key_heads=2, device=device)
    tensors["sink_logits"] = torch.randn(4, device=device)
    inputs = {name: x.cpu().double().requires_grad_() for name, x in tensors.items()}
    at = torch.arange(70)
    seen = sliding_window_causal_mask_function(24)(0, 0, at[:, None], at[None])
    module = SimpleNamespace(num_key_value_groups=2, sinks=inputs["sink_logits"], training=False)
    out, _ = modeling.eager_attention_forward(
        module, inputs["q"], inputs["k"], inputs["v"], seen.double().log(), scaling=0.25
    )
    ours = SparseAttention(layouts.Window(size=24, block=16), 4, 70, backend=backend)
    expected = results(out.transpose(1, 2), inputs, grad.cpu().double())
    assert_close(found_results(ours, tensors, grad), expected)
