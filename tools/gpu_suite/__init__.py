"""The parts of `tools/gpu_check.py`. Those that it imports need the standard library alone."""
