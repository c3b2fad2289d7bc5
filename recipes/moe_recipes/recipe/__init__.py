"""A recipe's keys, and how YAML becomes one."""
