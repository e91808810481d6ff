"""The scikit-learn estimators. They are thin adapters around `training.fit` and `model.Model`."""
