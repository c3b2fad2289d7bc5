"""Save and load a run on any parallel layout."""
