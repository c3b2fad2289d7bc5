# One MoE model for English, German and French, which fairseq trains in a minute on a laptop.
# yaml-language-server: $schema=recipe.schema.json
host: fairseq
out: runs/fairseq_multilingual_tiny

data:
  languages:
    pairs: [en-de, de-en, en-fr, fr-en, de-fr, fr-de]
    files: null  # such as corpus/train.{pair}.{language}; null is digits, spelt out
    valid: null
    temperature: 1.5
  train_tokenizer: 400
  sequence_length: 16  # raise it for real sentences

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
  steps: 200
  max_tokens: 256
  micro_batches: 2
  lr: 5e-3
  warmup_steps: 40
  label_smoothing: 0.1
  save_every: 100
