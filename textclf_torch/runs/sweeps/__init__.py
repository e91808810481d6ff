"""Sweeps: several training runs, ranked by their held-out scores."""
