"""Training: turn settings and labelled rows into a `Model`. The entry point is in `fit.py`."""
