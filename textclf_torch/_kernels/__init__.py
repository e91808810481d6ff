"""Provides threads, vector instructions and sparse matrix products."""
