"""The C++ back end can leave any of its matmuls to torch, by default or by tuning."""

import json
import time

import pytest
import torch

from moe_layers import MoEConfig, Routing, functional
from moe_layers.kernels.cpp_backend import matmuls
from moe_layers.kernels.cpp_backend.matmuls import BACKWARD, FORWARD, NONE, Matmul
from moe_layers.kernels.ops.accumulation import Accumulator
from support.oracle import (
    assert_close,
    assert_same_bits,
    layer_results,
    make_layer,
    per_expert,
    reference_results,
    relative_error,
)

ALL = FORWARD | BACKWARD


@pytest.fixture
def leave(monkeypatch):
    return lambda chosen: monkeypatch.setattr(
        matmuls, "left_to_torch", lambda _, among, __: chosen & among
    )


@pytest.mark.parametrize("chosen", [*Matmul, ALL], ids=lambda chosen: chosen.name)
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_each_choice_equals_the_oracle(leave, chosen, activation):
    options = {"activation": activation, "bias": True, "routing": Routing(bias=True)}
    layer = make_layer(MoEConfig(137, 141, 9, backend="cpp", **options))
    layer.router.bias.data[3] = -99
    x, grad = torch.randn(2, 50, 137)
    leave(chosen)
    found = layer_results(layer, x, grad)
    assert_close(found, reference_results(per_expert, layer, x, grad))
    assert not found["experts.w_in"][3].any() and not found["experts.w_out"][3].any()
    with torch.no_grad():
        assert torch.equal(layer(x).hidden, found["y"])


def test_in_bf16_with_dropout_padding_and_an_fp32_buffer(leave):
    class Wide(Accumulator):
        def next_buffer(self):
            return matmuls.Buffer(self.total, True)

    def results(chosen):
        leave(chosen)
        torch.manual_seed(0)
        x, w_in, w_out = (torch.randn(s).bfloat16() for s in [(40, 16), (4, 16, 16), (4, 16, 8)])
        into = [Wide(weight.requires_grad_()) for weight in (w_in, w_out)]
        for one in into:
            one.total = torch.ones(one.weight.shape)
        choices = torch.randint(5, (40, 2)), torch.rand(40, 2)
        y = functional.experts(
            x.requires_grad_(), *choices, *(one.attach() for one in into),
            backend="cpp", dropout=0.25, accumulators=(*into,),
        )  # fmt: skip
        y.sum().backward()
        return y, x.grad, into[0].total, into[1].total

    for found, expected in zip(results(ALL), results(NONE), strict=True):
        assert relative_error(found, expected) < 2**-7


@pytest.fixture
def by_torch(monkeypatch, tmp_path):
    """Runs a step, and lists the functions of torch's matmuls that it called."""
    layer, (x, grad) = make_layer(MoEConfig(24, 8, 2, backend="cpp")), torch.randn(2, 32, 24)
    layer_results(layer, x, grad)
    monkeypatch.setenv("MOE_LAYERS_CACHE", str(tmp_path))
    monkeypatch.setattr(matmuls, "FEWEST_PRODUCTS", 1)
    called, clock = [], [0.0]

    def count(name, seconds):
        original = getattr(matmuls, name)

        def counted(*arguments):
            called.append(name)
            clock[0] += seconds
            return original(*arguments)

        monkeypatch.setattr(matmuls, name, counted)

    def now():
        clock[0] += 10
        return clock[0]

    count("project", 1), count("project_and_combine", -0.1), count("weight_gradient", -1)
    monkeypatch.setattr(matmuls, "time", type(time)("time"))
    matmuls.time.perf_counter = now

    def step():
        called.clear()
        return layer_results(layer, x, grad), sorted(called)

    return step


def test_tuning_is_asked_for_and_keeps_what_is_clearly_faster(by_torch, monkeypatch, tmp_path):
    assert by_torch()[1] == []
    monkeypatch.setenv("MOE_LAYERS_TUNE", "1")
    tuned, _ = by_torch()
    records = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("matmuls-*/*"))]
    assert records == [{"by_torch": 0}, {"by_torch": Matmul.GRAD_W_IN | Matmul.GRAD_W_OUT}]
    monkeypatch.delenv("MOE_LAYERS_TUNE")
    again, called = by_torch()
    assert called == ["weight_gradient"] * 2
    assert_same_bits(again, tuned)


def test_with_a_matrix_unit_only_the_forward_pass_stays_ours(by_torch, monkeypatch):
    ours, _ = by_torch()
    monkeypatch.setattr(matmuls, "has_matrix_unit", lambda _: True)
    found, called = by_torch()
    assert called == ["project", "project_and_combine", "weight_gradient", "weight_gradient"]
    assert torch.equal(found["y"], ours["y"])
