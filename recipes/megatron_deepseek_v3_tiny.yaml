# DeepSeek-V3's architecture on bytes, small enough for a laptop.
# yaml-language-server: $schema=recipe.schema.json
host: megatron
out: runs/megatron_deepseek_v3_tiny

data:
  text: null  # files, folders or globs; null is Python's own reference manual
  sequence_length: 64

model:
  layers: 4
  dense_layers: 1
  mtp_layers: 1
  dim: 64
  heads: 4
  head_dim: 16
  kv_lora_rank: 16
  q_lora_rank: 32
  qk_rope_head_dim: 8
  v_head_dim: 16
  qk_norm: true
  ffn_dim: 128
  activation: swiglu
  norm: rms
  norm_epsilon: 1e-6
  rope_base: 10000
  tie_embeddings: false

moe:
  preset: deepseek_v3  # sigmoid scores, 4 of 8 groups, a shared expert, and balancing by a bias
  num_experts: 16
  top_k: 4
  hidden_dim: 32

train:
  steps: 100
  micro_batch: 4
  micro_batches: 4
  lr: 4e-3
  warmup_steps: 10
  mtp_loss_weight: 0.3
