"""Computes weights from a matrix, targets and a list of fits. The entry point is `solve.py`."""
