"""What a model has learnt, and why it gives a text its label."""
