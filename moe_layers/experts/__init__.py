"""The experts: their weights, and the call into a back end."""
