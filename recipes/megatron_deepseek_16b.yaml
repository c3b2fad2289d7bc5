# DeepSeekMoE 16B, routed as DeepSeek-V3 is. Never trained by us at full size.
# The sizes are those of deepseek-ai/deepseek-moe-16b-base; the schedule is a starting point.
# yaml-language-server: $schema=recipe.schema.json
host: megatron
out: runs/megatron_deepseek_16b

data:
  text: corpus  # your files
  tokenizer: deepseek-ai/deepseek-moe-16b-base
  sequence_length: 4096

model:
  layers: 28
  dense_layers: 1
  dim: 2048
  heads: 16
  ffn_dim: 10944
  activation: swiglu
  norm: rms
  norm_epsilon: 1e-6
  rope_base: 10000
  vocab_size: 102400
  tie_embeddings: false

moe:
  preset: deepseek_v3  # sigmoid scores, groups, and balancing by a bias
  num_experts: 64
  top_k: 6
  hidden_dim: 1408
  shared:
    hidden_dim: 2816  # two shared experts

parallel:
  expert: 8
  data: 16
  nodes: 2

train:
  steps: 106000
  micro_batch: 1
  micro_batches: 4608
  lr: 4.2e-4
  warmup_steps: 2000
  weight_decay: 0.1
  precision: bf16
  recompute: true
  shard_optimizer: true
  device: cuda
