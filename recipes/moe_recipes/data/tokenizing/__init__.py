"""Training a tokenizer, and running one over a corpus."""
