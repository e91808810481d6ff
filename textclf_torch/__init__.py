"""Fast linear text classification in PyTorch, with honest uncertainty."""
