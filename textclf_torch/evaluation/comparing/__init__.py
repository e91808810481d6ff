"""Compare systems: pair their rows, test the differences, and correct for their number."""
