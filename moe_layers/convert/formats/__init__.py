"""The built-in formats, one to a file: how each becomes `Weights`, and how it is written."""
