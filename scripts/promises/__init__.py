"""The simulations of promise_statistics.py. Each yields a header, then rows of cells."""
