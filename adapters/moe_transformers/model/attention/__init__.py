"""`attn_implementation="moe_layers"`, and our attention layouts in a model's layers."""
