import pytest

from support.commands import SMALL, prepared_command
from support.oracle import relative_error

TOP_K = "mode: topk, block: 16, num_blocks: 2, num_local_blocks: 1, num_global_blocks: 0"
ROPE = ["megatron_gpt_tiny", "model.rope_base=100", "model.kv_heads=2", "model.head_dim=16"]
RECIPES = {
    "learned positions": ["megatron_gpt_tiny"],
    "window": [*ROPE, "host_args=--window-size 7,0 --position-embedding-type yarn "
               "--yarn-rotary-scaling-factor 4"],
    "latent attention": ["megatron_deepseek_v3_tiny", "model.layers=2"],
    "fixed blocks": [*ROPE, "attention={mode: sliding_window, block: 16}"],
    "indexer": [*ROPE, f"attention={{{TOP_K}, scorer: indexer}}"],
}  # fmt: skip


@pytest.mark.parametrize("name", RECIPES)
def test_the_cache_gives_the_logits_of_the_full_pass(one_rank, tmp_path, name):
    words = [*RECIPES[name], *SMALL, "train.steps=1", "train.micro_batches=1", f"out={tmp_path}"]
    one_rank.run_printed(prepared_command(*words))
    ((cached, full),) = one_rank.of("support.decoding").cached_and_full(tmp_path, 52)
    assert relative_error(cached, full) < 1e-5
