"""Reads the commands of a shell script, and runs none of them."""
