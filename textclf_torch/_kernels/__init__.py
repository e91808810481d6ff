"""Threads, vector instructions and sparse products."""
