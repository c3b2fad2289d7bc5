# A byte-level MoE language model that Megatron trains in seconds on a laptop.
# yaml-language-server: $schema=recipe.schema.json
host: megatron
out: runs/megatron_gpt_tiny

data:
  text: null  # files, folders or globs; null is Python's own reference manual
  sequence_length: 64

model:
  layers: 2
  dim: 96
  heads: 4
  ffn_dim: 256
  dropout: 0.0

moe:
  num_experts: 8
  top_k: 2
  hidden_dim: 128

train:
  steps: 100
  micro_batch: 4
  micro_batches: 4
  lr: 4e-3
  warmup_steps: 10
