"""A fitted model: how it scores texts, chooses labels and is saved. Nothing here needs PyTorch."""
