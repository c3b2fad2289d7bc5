"""`moe-layers inspect --norms`. The rest of `inspect` is tested with each format."""

import pytest
import torch

from moe_layers import MoE, MoEConfig, inspect_checkpoint
from support.commands import command, refusal
from support.processes import FIXTURES


def test_each_expert_has_one_norm_of_its_weights_and_biases(tmp_path):
    layer = MoE(MoEConfig(4, 6, 9, 2, bias=True))
    with torch.no_grad():
        for parameter in layer.experts.parameters():
            parameter.copy_(torch.arange(9).view(9, *[1] * (parameter.dim() - 1)))
    size = sum(parameter[0].numel() for parameter in layer.experts.parameters())
    torch.save(layer.state_dict(), path := tmp_path / "layer.pt")
    norms = inspect_checkpoint(path, norms=True).expert_norms
    assert norms == {"": pytest.approx([expert * size**0.5 for expert in range(9)])}
    assert f"\n  8         {8 * size**0.5:#.4g}\n" in command("inspect", path, "--norms")
    assert not inspect_checkpoint(path).expert_norms

    torch.save(torch.nn.Linear(2, 2).state_dict(), path)
    assert "holds no experts" in refusal("inspect", path, "--norms")


def test_megatrons_stacked_layers_each_have_their_norms():
    found = inspect_checkpoint(FIXTURES / "megatron_format_1", norms=True)
    assert {name: len(norms) for name, norms in found.expert_norms.items()} == {
        name: config.num_experts for name, config in found.layers.items()
    }
