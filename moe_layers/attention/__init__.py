"""Block-sparse attention: layouts, the module, and the schedule of its work."""
