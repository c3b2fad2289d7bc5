"""The formats that a corpus may be saved in, and which one a file has."""
