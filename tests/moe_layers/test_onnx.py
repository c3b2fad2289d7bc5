"""Exported graphs in ONNX Runtime, at other token counts than the traced one."""

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from moe_layers import GLU, Capacity, MoEConfig, SparseAttention, layouts
from support.oracle import make_layer
from support.routings import EVERY

CONFIGS = {
    "top 1": MoEConfig(12, 8, 4, 1, activation="squared_relu", backend="cpp"),
    "top 2, capacity": MoEConfig(
        12, 8, 4, 2, activation="gelu_tanh", bias=True, capacity=Capacity(1.1), backend="triton"
    ),
    "every expert": MoEConfig(12, 8, 4, 4, activation="geglu", backend="torch"),
    "clamped": MoEConfig(12, 8, 2, 1, glu=GLU(clamp=0.75, offset=1, sigmoid_slope=1.702)),
    **EVERY,
}


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.moe = make_layer(config)

    def forward(self, x, padding):
        out = self.moe(x, padding)
        return x + out.hidden, out.aux_loss


def inputs(batch, length):
    return torch.randn(batch, length, 12), torch.rand(batch, length) < 0.2


def export(model, path, dynamo=True):
    axes = {0: "batch", 1: "length"}
    dynamic = (
        {"dynamic_shapes": (axes, axes)}
        if dynamo
        else {"dynamic_axes": {"x": axes, "padding": axes}}
    )
    torch.onnx.export(
        model, inputs(2, 7), path, input_names=["x", "padding"], dynamo=dynamo, **dynamic
    )


@pytest.mark.parametrize(
    ("name", "dynamo"), [*((name, True) for name in CONFIGS), ("top 2, capacity", False)]
)
@pytest.mark.slow
def test_onnx_runtime_matches_at_any_token_count(name, dynamo, tmp_path):
    model = Model(CONFIGS[name]).eval()
    export(model, path := tmp_path / "model.onnx", dynamo)
    graph = onnx.load(path)
    assert {node.domain for node in graph.graph.node} == {""}
    assert not graph.functions
    session = onnxruntime.InferenceSession(path)
    all_padding = torch.randn(1, 3, 12), torch.ones(1, 3, dtype=torch.bool)
    alone = torch.randn(1, 1, 12), torch.zeros(1, 1, dtype=torch.bool)
    for x, padding in (alone, all_padding, inputs(1, 2), inputs(3, 67)):
        found = session.run(None, {"x": x.numpy(), "padding": padding.numpy()})
        for ours, expected in zip(found, model(x, padding), strict=True):
            torch.testing.assert_close(torch.as_tensor(ours), expected, atol=1e-4, rtol=0)


def test_only_the_chosen_experts_are_computed(tmp_path):
    """Counts the rows of every product with an expert's second matrix."""
    export(Model(MoEConfig(12, 7, 4, 1)).eval(), path := tmp_path / "model.onnx")
    graph = onnx.load(path)
    products = [node.input[0] for node in graph.graph.node if node.op_type in ("MatMul", "Gemm")]
    graph.graph.output.extend(onnx.ValueInfoProto(name=name) for name in set(products))
    x, padding = inputs(3, 40)
    operands = onnxruntime.InferenceSession(graph.SerializeToString()).run(
        list(set(products)), {"x": x.numpy(), "padding": padding.numpy()}
    )
    assert sum(len(rows) for rows in operands if rows.shape[1] == 7) == (~padding).sum()


def test_the_sparse_attention_is_refused_by_name(tmp_path):
    attention = SparseAttention(layouts.Dense(), 1, 16).eval()
    with pytest.raises(Exception, match="SparseAttention cannot be exported"):
        torch.onnx.export(attention, (*torch.randn(3, 1, 1, 16, 4),), tmp_path / "model.onnx")
