"""scikit-learn's classes, as adapters round `training.fit` and `inference.Model`."""
