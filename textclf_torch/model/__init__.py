"""A fitted model, with no torch and no scikit-learn: features, scores, decisions and files."""
