"""The largest sizes that a recipe may ask for."""

import pytest

from moe_recipes.recipe.loading import load
from moe_recipes.recipe.schema import KEYS
from support.commands import refusal
from support.processes import run_python

SIZES = [key for key, one in KEYS.items() if one.kind in (int, tuple) and "seed" not in key]


def test_every_size_has_a_limit_that_its_refusal_states():
    assert {"moe.num_experts", "parallel.nodes", "attention.num_local_blocks"} <= {*SIZES}
    for key in SIZES:
        most = KEYS[key].rule.at_most
        assert KEYS[key].parse(str(most), key) in (most, (most,))
        with pytest.raises(ValueError, match=f"{key}.*at most {most}$"):
            load("megatron_gpt_tiny", [f"{key}={most + 1}"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("parallel.data=1024 parallel.tensor=1024", "1,048,576 ranks, and the limit is 262,144"),
        ("parallel.data=2048", "2,048 ranks on one node, and the limit is 1,024"),
        ("train.micro_batch=65536 data.sequence_length=1000000", "tokens in one step"),
    ],
)
def test_sizes_are_limited_together(settings, message):
    assert message in refusal("plan", "megatron_gpt_tiny", *settings.split())


def test_every_command_refuses_too_much_before_it_loads_torch(tmp_path):
    code = """
import sys
from moe_recipes.cli import main
wrong = ["train.micro_batch=1000000", "moe.num_experts=1000000000", "parallel.data=1000000"]
within_the_limits = ["model.dim=65536", "moe.hidden_dim=1000000"]
for recipe in ("fairseq_lm_tiny", "megatron_gpt_tiny"):
    for words in ("train", "train --dry-run", "train --shrink", "prepare", "verify", "plan"):
        for size in wrong:
            assert main([*words.split(), recipe, size]) == 2
    assert main(["train", recipe, *within_the_limits, "train.device=cpu"]) == 2
assert "torch" not in sys.modules
"""
    assert run_python(code, cwd=tmp_path).stdout.count("does not fit in memory") == 2
    assert not list(tmp_path.iterdir())
