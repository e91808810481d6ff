import numpy as np
import pytest
from scipy.special import expit, softmax


@pytest.fixture
def predictions():
    """Return a maker of (gold, predicted, names, probabilities) from a noisy classifier."""

    def make(n_rows, n_labels, multilabel=False, seed=0):
        random = np.random.default_rng(seed)
        names = [f"label{index}" for index in range(n_labels)]
        shares = 1 / np.arange(2, n_labels + 2)
        # Rounded, so that scores tie.
        noise = random.normal(size=(n_rows, n_labels)).round(1)
        if multilabel:
            gold = random.random((n_rows, n_labels)) < shares
            probabilities = expit(noise + 3 * gold - 2)
            return gold, probabilities > 0.5, names, probabilities
        gold = random.choice(n_labels, n_rows, p=shares / shares.sum())
        probabilities = softmax(noise + 1.5 * np.eye(n_labels)[gold], axis=1)
        return gold, probabilities.argmax(axis=1), names, probabilities

    return make
