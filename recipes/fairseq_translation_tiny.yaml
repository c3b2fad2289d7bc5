# An MoE translation model that fairseq trains in a minute on a laptop.
# yaml-language-server: $schema=recipe.schema.json
host: fairseq
out: runs/fairseq_translation_tiny

data:
  source: null  # a sentence per line; null is digits, from English to German
  target: null
  sequence_length: 128

model:
  encoder_layers: 2
  layers: 2
  dim: 64
  heads: 4
  ffn_dim: 128
  moe_every: 2

moe:
  num_experts: 4
  top_k: 2
  hidden_dim: 64

train:
  steps: 400
  micro_batch: 16
  micro_batches: 2
  lr: 5e-3
  warmup_steps: 40
  label_smoothing: 0.1
