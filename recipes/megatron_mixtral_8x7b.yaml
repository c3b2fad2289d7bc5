# Mixtral 8x7B. Never trained by us at full size.
# The sizes are those of mistralai/Mixtral-8x7B-v0.1; the schedule is a starting point.
# yaml-language-server: $schema=recipe.schema.json
host: megatron
out: runs/megatron_mixtral_8x7b

data:
  text: corpus  # your files
  tokenizer: tokenizer.model  # from the model's page, which asks for a login
  sequence_length: 4096

model:
  layers: 32
  dim: 4096
  heads: 32
  kv_heads: 8
  ffn_dim: 14336
  activation: swiglu
  norm: rms
  rope_base: 1000000
  vocab_size: 32000
  tie_embeddings: false

moe:
  preset: mixtral
  num_experts: 8
  top_k: 2
  hidden_dim: 14336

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
