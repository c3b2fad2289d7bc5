"""What a saved layer holds beside its weights."""
