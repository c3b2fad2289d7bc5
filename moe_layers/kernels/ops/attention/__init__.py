"""Sparse attention as custom ops: the attention itself, the choice of blocks, and the indexer's loss."""
