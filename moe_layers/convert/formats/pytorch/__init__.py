"""The formats of plain PyTorch, which belong to no training framework."""
