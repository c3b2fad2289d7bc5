"""The index tables that the kernels consume: rows sorted by expert, and attention schedules."""
