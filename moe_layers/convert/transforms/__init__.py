"""New weights from old: upcycling a dense model, and averaging checkpoints."""
