"""Learn from label names and unlabelled texts, and distil the result into an n-gram model."""
