"""Logits -> scores -> choices -> capacity, and what balances them."""
