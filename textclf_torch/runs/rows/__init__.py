"""The rows that a command works on: where they come from, and how they are read and split."""
