"""Mixtral and Qwen3-MoE as transformers saves them, to and from Megatron's GPT model."""
