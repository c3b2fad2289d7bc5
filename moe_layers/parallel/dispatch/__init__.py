"""Send tokens to the ranks that hold their experts, and combine what returns."""
