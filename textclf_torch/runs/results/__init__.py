"""Score a model for train and evaluate, and write the predictions, metrics and report."""
