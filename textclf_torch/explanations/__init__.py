"""Explanations: the terms that most favour each label, and why a text gets its label."""
