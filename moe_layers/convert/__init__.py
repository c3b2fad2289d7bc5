"""Convert, inspect and upcycle checkpoints of any registered format."""
