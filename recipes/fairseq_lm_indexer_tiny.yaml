# A byte-level MoE language model whose attention learns which blocks to read. fairseq trains it in seconds.
# yaml-language-server: $schema=recipe.schema.json
extends: fairseq_lm_tiny
out: runs/fairseq_lm_indexer_tiny

data:
  sequence_length: 256

attention:
  mode: topk
  block: 16
  num_blocks: 6
  scorer: indexer
  dense_steps: 5  # until then the attention is dense, and only the indexers learn

train:
  micro_batch: 1
