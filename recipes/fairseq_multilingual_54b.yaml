# Many languages in one model like NLLB-200's MoE, 54.5B. Never trained by us at full size.
# The sizes are those of facebook/nllb-moe-54b; the pairs and the schedule are a starting point.
# yaml-language-server: $schema=recipe.schema.json
extends: fairseq_translation_54b
out: runs/fairseq_multilingual_54b

data:
  languages:
    pairs:  # yours; model.vocab_size has room for 202 languages
      - eng_Latn-deu_Latn
      - deu_Latn-eng_Latn
      - eng_Latn-swh_Latn
      - swh_Latn-eng_Latn
      - eng_Latn-zho_Hans
      - zho_Hans-eng_Latn
    files: corpus/train.{pair}.{language}
    valid: corpus/dev.{language}
    temperature: 1.5
  train_tokenizer: 256000
  source: null
  target: null
  tokenizer: null

train:
  micro_batch: null
  max_tokens: 4096
  micro_batches: 256
  save_every: 5000
