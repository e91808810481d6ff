"""Explanations: each label's strongest terms, and why a text gets its label."""
