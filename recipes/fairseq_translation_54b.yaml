# One language pair at the size of NLLB-200's MoE, 54.5B. Never trained by us at full size.
# The sizes are those of facebook/nllb-moe-54b; the schedule is a starting point.
# yaml-language-server: $schema=recipe.schema.json
host: fairseq
out: runs/fairseq_translation_54b

data:
  source: corpus/*.source  # your files; fairseq_multilingual_54b takes many pairs
  target: corpus/*.target
  tokenizer: sentencepiece.model
  sequence_length: 512

model:
  encoder_layers: 24
  layers: 24
  dim: 2048
  heads: 16
  ffn_dim: 8192
  activation: relu
  vocab_size: 256206
  moe_every: 4
  dropout: 0.3

moe:
  preset: fairseq
  num_experts: 128
  top_k: 2
  hidden_dim: 8192
  activation: relu
  bias: true
  noise:
    second_expert: best
    output_masking: 0.2
  capacity:
    eval_fraction: 1.0
  losses:
    balance: 0.01

parallel:
  expert: 128
  nodes: 16

train:
  steps: 200000
  micro_batch: 8
  micro_batches: 4096
  lr: 1e-3
  warmup_steps: 8000
  label_smoothing: 0.1
  precision: bf16
  recompute: true
  device: cuda
