"""Logits -> choices -> capacity -> plan, and the losses that balance them."""
