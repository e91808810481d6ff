"""The scikit-learn estimators, which are adapters around `training.fit` and `model.Model`."""
