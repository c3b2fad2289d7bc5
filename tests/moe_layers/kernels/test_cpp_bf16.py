"""The build that multiplies bf16 in pairs. A CPU without the instruction runs a stand-in for it."""

import platform
import subprocess

import pytest
import torch

from moe_layers import MoEConfig
from moe_layers.kernels.cpp_backend import build, experts
from support.oracle import layer_results, make_layer, per_expert, reference_results, relative_error


@pytest.mark.parametrize(
    ("width", "hidden", "tokens", "activation"),
    [(2, 2, 1, "relu"), (66, 34, 7, "gelu"), (1030, 18, 33, "swiglu"), (20, 530, 1401, "swiglu")],
)
def test_it_is_as_exact_as_plain_pytorch(monkeypatch, width, hidden, tokens, activation):
    monkeypatch.setattr(experts, "has_bf16_library", lambda name: True)
    config = MoEConfig(width, hidden, 3, activation=activation, bias=True, backend="cpp")
    layer, (x, grad) = (
        make_layer(config, dtype=torch.bfloat16),
        torch.randn(2, tokens, width).bfloat16(),
    )
    found = layer_results(layer, x, grad)
    exact, plain = (
        reference_results(per_expert, layer, x, grad, dtype)
        for dtype in (torch.float64, torch.bfloat16)
    )
    for name, expected in exact.items():
        allowed = max(2 * relative_error(plain[name], expected), 2**-8)
        assert relative_error(found[name], expected) <= allowed, name


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction is x86's")
def test_it_compiles_to_the_instruction():
    flags = [*build._FLAGS, *build._X86_FLAGS["AVX512"], "-mavx512bf16", "-O1", "-S", "-o-"]
    command = [*build.find_compiler(), *flags, build.SOURCES / "experts_bf16.cpp"]
    assert "vdpbf16ps" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
