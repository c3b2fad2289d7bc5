"""Compatibility patches of torch, and the registry that the adapters' patches share."""
