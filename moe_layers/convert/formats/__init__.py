"""One file for each kind of checkpoint: how it becomes `Weights`, and how those become it."""
