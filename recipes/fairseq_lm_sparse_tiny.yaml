# A byte-level language model with MoE and sparse attention, that fairseq trains in seconds.
# yaml-language-server: $schema=recipe.schema.json
host: fairseq
out: runs/fairseq_lm_sparse_tiny

data:
  text: null  # files, folders or globs; null is Python's own reference manual
  sequence_length: 256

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

attention:
  mode: bigbird
  block: 16
  num_random_blocks: 1
  different_layout_per_head: true
  layers: null  # all; or a list, from 0

train:
  steps: 100
  micro_batch: 1
  micro_batches: 4
  lr: 4e-3
  warmup_steps: 10
