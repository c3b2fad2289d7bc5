# DeepSeek-V3, with latent attention and multi-token prediction. Never trained by us at full size.
# The sizes are those of deepseek-ai/DeepSeek-V3-Base, and the parallel layout is its report's.
# It computes in bf16 where the report has fp8, and the schedule is a starting point.
# yaml-language-server: $schema=recipe.schema.json
host: megatron
out: runs/megatron_deepseek_v3

data:
  text: corpus  # your files
  tokenizer: deepseek-ai/DeepSeek-V3-Base
  sequence_length: 4096

model:
  layers: 61
  dense_layers: 3
  mtp_layers: 1
  dim: 7168
  heads: 128
  head_dim: 128
  kv_lora_rank: 512
  q_lora_rank: 1536
  qk_rope_head_dim: 64
  v_head_dim: 128
  qk_norm: true
  ffn_dim: 18432
  activation: swiglu
  norm: rms
  norm_epsilon: 1e-6
  rope_base: 10000
  vocab_size: 129280
  tie_embeddings: false

moe:
  preset: deepseek_v3  # sigmoid scores, 4 of 8 groups, a shared expert, and balancing by a bias
  num_experts: 256
  top_k: 8
  hidden_dim: 2048

parallel:
  pipeline: 16
  expert: 64
  data: 128
  nodes: 256

train:
  steps: 235000
  micro_batch: 1
  micro_batches: 15360
  lr: 2.2e-4
  warmup_steps: 2000
  weight_decay: 0.1
  mtp_loss_weight: 0.3
  precision: bf16
  recompute: true
  shard_optimizer: true
  device: cuda
