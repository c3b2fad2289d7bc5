"""What a training loop calls: gradient sync, clipping and the balance update."""
