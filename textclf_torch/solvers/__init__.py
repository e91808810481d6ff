"""Compute a model's weights from features and labels. The entry point is `solve.py`."""
