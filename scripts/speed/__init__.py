"""The parts of scripts/benchmark.py. Each takes a `Bench` and yields rows of the table."""
