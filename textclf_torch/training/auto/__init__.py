"""`model="auto"`: a blend of linear models, chosen on out-of-fold scores. See docs/accuracy.md."""
