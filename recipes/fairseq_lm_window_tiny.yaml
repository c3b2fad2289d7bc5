# A byte-level MoE language model with a sliding window. fairseq trains it in seconds.
# yaml-language-server: $schema=recipe.schema.json
extends: fairseq_lm_tiny
out: runs/fairseq_lm_window_tiny

data:
  sequence_length: 256

attention:
  mode: window
  size: 48
  first_tokens: 4

train:
  micro_batch: 1
