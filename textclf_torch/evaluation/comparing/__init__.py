"""Compare systems: line up their test rows, and test the differences between their scores."""
