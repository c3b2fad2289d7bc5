"""Each tile that a card may be given, in bf16 and at aligned widths, against the fp64 oracle.

The interpreter runs an H100's defaults; a card runs all of its own candidates.
"""

import pytest
import torch

from moe_layers import MoEConfig, SparseAttention, layouts
from moe_layers.kernels.triton_backend import attention, experts, launch, selected
from moe_layers.kernels.triton_backend.tuning import MOST_CANDIDATES
from support.attention_oracle import expected_results, found_results, projections
from support.oracle import assert_close, layer_results, make_layer, per_expert, reference_results

TOLERANCE = 2 * torch.finfo(torch.bfloat16).eps
ON_CARDS = [pytest.param(("cuda", at), marks=pytest.mark.gpu) for at in range(MOST_CANDIDATES)]


@pytest.fixture(params=[*[("cpu", 0)] * launch.INTERPRETED, *ON_CARDS], ids=str)
def device(request, monkeypatch):
    device, choice = request.param
    monkeypatch.setattr(attention, "run_tuned", lambda _, all, run: run(all[choice % len(all)]))
    for module in (experts, selected):
        monkeypatch.setattr(module, "choose", lambda _, all, run: all[choice % len(all)])
    if device == "cpu":
        monkeypatch.setattr(launch, "architecture", lambda: 90)
    return device


def test_the_layer(device):
    config = MoEConfig(512, 256, 3, backend="triton")
    layer = make_layer(config, device=device, dtype=torch.bfloat16)
    x, grad = torch.randn(2, 230, 512).to(device, torch.bfloat16)
    expected = reference_results(per_expert, layer, x, grad)
    assert_close(layer_results(layer, x, grad), expected, TOLERANCE)


@pytest.mark.parametrize(
    "layout",
    [layouts.SlidingWindow(block=128), layouts.Window(size=200, block=16), layouts.TopK(block=128)],
    ids=["blocks of 128", "blocks of 16", "selected"],
)
def test_the_attention(device, layout):
    sparse = SparseAttention(layout, 1, 384, backend="triton", device=device)
    queries = 30 if layout.block == 16 else 300
    tensors, grad = projections(
        1, 1, 300, 128, queries=queries, device=device, dtype=torch.bfloat16
    )
    expected = expected_results(sparse, tensors, grad)  # `TopK` has no other blocks to choose from
    assert_close(found_results(sparse, tensors, grad), expected, TOLERANCE)
