# A byte-level MoE language model with a sliding window. Megatron trains it in seconds.
# yaml-language-server: $schema=recipe.schema.json
extends: megatron_gpt_tiny
out: runs/megatron_gpt_window_tiny

data:
  sequence_length: 256

attention:
  mode: window
  size: 48
  first_tokens: 4

train:
  micro_batch: 1
