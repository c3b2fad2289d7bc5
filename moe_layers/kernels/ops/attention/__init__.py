"""Sparse attention as custom ops: the attention, the choice of blocks, and the indexer's loss."""
