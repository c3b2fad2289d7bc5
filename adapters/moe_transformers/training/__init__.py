"""What the indexers need in training: their loss, and their stages under `Trainer`."""
