"""Draw texts to label as a test set, before any model has had a say in the choice."""

import numpy as np

# The most texts in a sample. They give an accuracy to about 7 points.
_MOST_ROWS = 200


def random_sample(rows: np.ndarray, seed: int) -> np.ndarray:
    """Return a fifth of the rows, or 200 if that is fewer, in random order."""
    return np.random.default_rng(seed).choice(rows, min(_MOST_ROWS, len(rows) // 5), replace=False)
