"""Translating: BLEU for each language pair in validation, and beam search with split experts."""
