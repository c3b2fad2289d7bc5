"""The layer in a CUDA graph."""

import pytest
import torch

from moe_layers import MoEConfig, Routing
from support.oracle import assert_same_bits, layer_results, make_layer

GROUPED = Routing(score="sigmoid", groups=4, top_groups=2, balancing_bias=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "routing"), [(99, Routing()), (3, Routing()), (99, GROUPED)])
def test_a_graph_replays_forward_and_backward_on_new_tokens(tokens, routing):
    layer = make_layer(MoEConfig(64, 64, 8, routing=routing), device="cuda", dtype=torch.bfloat16)
    x, grad, fresh = torch.randn(3, tokens, 64, device="cuda", dtype=torch.bfloat16)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        layer_results(layer, x, grad)  # compiles and checks the kernels
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        replayed = layer_results(layer, x, grad)
    x.copy_(fresh)
    graph.replay()
    assert_same_bits(replayed, layer_results(layer, fresh, grad))
    assert layer(x).stats.backend == "triton"
