# Qwen3-30B-A3B at 32,768 tokens, with sparse attention. Never trained by us at full size.
# yaml-language-server: $schema=recipe.schema.json
extends: megatron_qwen3_30b_a3b
out: runs/megatron_long_context

data:
  sequence_length: 32768

attention:
  mode: bigbird
  block: 64
  num_sliding_window_blocks: 33
  num_global_blocks: 2
  num_random_blocks: 3

parallel:
  tensor: 4
  expert_tensor: 1

train:
  micro_batches: 128
