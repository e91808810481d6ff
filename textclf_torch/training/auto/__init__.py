"""`model=auto`: cross-validate several linear models, and blend them into one linear layer."""
