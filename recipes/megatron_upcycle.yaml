# A pretrained dense model becomes an MoE and trains on. Give train.init_from and data.text.
# Never trained by us at full size: docs/upcycling.md has ten steps of a small model on CPUs.
# yaml-language-server: $schema=recipe.schema.json
host: megatron
out: runs/megatron_upcycle

data:
  text: null  # files, folders or globs; null is Python's own reference manual
  sequence_length: 512

model:
  from_checkpoint: true  # the sizes and the tokenizer are those of train.init_from

moe:  # for a model that has experts already, set moe=null
  num_experts: 4
  top_k: 2
  hidden_dim: null  # each expert is a copy of the dense layer; a divisor of its width gives slices

# For learned sparse attention:
# attention: {mode: topk, scorer: indexer, block: 32, num_blocks: 8, dense_steps: 20}

train:
  init_from: null  # a Hugging Face name, a folder of transformers, or a checkpoint of Megatron
  steps: 200
  eval_every: 50
  micro_batch: 1
  micro_batches: 8
  lr: 1e-4
  warmup_steps: 10
