"""What the trainer reads beside the task's own batches: blends, and held-out data."""
