"""From a matrix, targets and a list of fits to weights. `solve.py` is the way in."""
