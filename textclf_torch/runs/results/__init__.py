"""What train and evaluate write: scores, predictions, the report and the summary."""
