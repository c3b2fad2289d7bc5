"""Every architecture that uses `ExpertsInterface`, against its own eager code."""

import pytest
import torch

from moe_layers import ConfigError, SparseAttention, functional
from support.transformers_models import (
    architectures,
    assert_same,
    output_and_gradients,
    tiny_architecture,
    tokens,
)

REFUSED_EXPERTS = {"inkling2": "Inkling2SoftcappedSwiGLU", "inkling2_loop": "SoftcappedSwiGLU"}
_CHOOSING_KEYS = (
    "axk2", "deepseek_v32", "dots3_note", "glm5_next", "glm_moe_dsa", "hy_v4", "hy_v4_vl",
    "mistral_large4", "qwen4_exp", "qwen4_moe",
)  # fmt: skip
REFUSED_ATTENTION = dict.fromkeys(_CHOOSING_KEYS, "indices") | {
    "deepseek_v4": "computes with its attention mask",
    "inkling2": "sinks",
    "inkling2_loop": "sinks",
}


def counted(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kw: calls.append(1) or real(*args, **kw))
    return calls


def test_the_sweep_finds_the_architectures():
    assert len(architectures()) >= 73
    assert {"gpt_oss", *REFUSED_EXPERTS, *REFUSED_ATTENTION} <= {*architectures()}


@pytest.mark.parametrize("name", architectures())
def test_it_equals_eager_or_is_refused(name, monkeypatch):
    model, ids = tiny_architecture(name), tokens(length=20)
    expected = output_and_gradients(model, ids)
    assert any(one.any() for key, one in expected.items() if key.endswith("experts.down_proj"))
    for option, refused, calls in (
        ("experts", REFUSED_EXPERTS, counted(monkeypatch, functional, "experts")),
        ("attn", REFUSED_ATTENTION, counted(monkeypatch, SparseAttention, "forward")),
    ):
        setattr(model.config, f"_{option}_implementation", "moe_layers")
        if name in refused:
            with pytest.raises(ConfigError, match=refused[name]), torch.no_grad():
                model(input_ids=ids)
        else:
            assert_same(output_and_gradients(model, ids), expected)
            assert calls
        setattr(model.config, f"_{option}_implementation", "eager")
