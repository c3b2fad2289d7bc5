# Qwen3-30B-A3B. Never trained by us at full size.
# The sizes are those of Qwen/Qwen3-30B-A3B; the schedule is a starting point.
# yaml-language-server: $schema=recipe.schema.json
host: megatron
out: runs/megatron_qwen3_30b_a3b

data:
  text: corpus  # your files
  tokenizer: Qwen/Qwen3-30B-A3B
  sequence_length: 4096

model:
  layers: 48
  dim: 2048
  heads: 32
  kv_heads: 4
  head_dim: 128
  qk_norm: true
  ffn_dim: 6144
  activation: swiglu
  norm: rms
  norm_epsilon: 1e-6
  rope_base: 1000000
  vocab_size: 151936
  tie_embeddings: false

moe:
  preset: qwen3
  num_experts: 128
  top_k: 8
  hidden_dim: 768

parallel:
  expert: 8
  pipeline: 4
  nodes: 4

train:
  steps: 250000
  micro_batch: 1
  micro_batches: 1024
  lr: 3e-4
  warmup_steps: 2000
  weight_decay: 0.1
  precision: bf16
  recompute: true
  shard_optimizer: true
  device: cuda
