"""From a matrix, targets and a list of fits to weights. The entry point is `solve.py`."""
