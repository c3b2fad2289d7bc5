# The 15B MoE language model of Artetxe et al. (2021). Never trained by us at full size.
# The sizes and the routing are the paper's (arXiv 2112.10684); the schedule is a starting point.
# yaml-language-server: $schema=recipe.schema.json
host: fairseq
out: runs/fairseq_lm_15b

data:
  text: corpus  # your files
  tokenizer: openai-community/gpt2
  sequence_length: 2048

model:
  layers: 12
  dim: 768
  heads: 12
  ffn_dim: 3072
  vocab_size: 50264  # GPT-2's tokens and fairseq's own four, rounded up
  tie_embeddings: true
  moe_every: 2
  dropout: 0.1

moe:
  preset: fairseq
  num_experts: 512
  top_k: 2
  hidden_dim: 3072
  activation: gelu
  bias: true
  noise:
    second_expert: best
  losses:
    balance: 0.01

parallel:
  expert: 32
  nodes: 4

train:
  steps: 572000  # 300 billion tokens
  micro_batch: 4
  micro_batches: 64
  lr: 5e-4
  warmup_steps: 750
  precision: bf16
  device: cuda
