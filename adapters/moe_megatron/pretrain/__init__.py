"""`python -m moe_megatron.pretrain`: a short GPT pretrain script on megatron-core alone."""
