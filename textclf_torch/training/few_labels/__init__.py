"""Learn from label names and unlabelled texts, and teach the result to an n-gram model."""
