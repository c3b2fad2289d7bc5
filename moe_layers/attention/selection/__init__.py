"""Selection by content: the blocks that `TopK` chooses, and the indexer that learns to."""
