"""Logits -> scores -> choices -> capacity -> plan, and what balances them."""
