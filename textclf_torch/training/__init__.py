"""From settings and rows to a `Model`. `fit.py` is the one route."""
