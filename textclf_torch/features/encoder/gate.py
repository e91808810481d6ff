"""The gate that lets a model run its encoder only on the rows that it is unsure of."""

import numpy as np

# A gate closes gradually, over this last share of the margins below its limit. So two nearly equal
# margins, such as those of a model and of its export, give nearly equal scores.
GATE_RAMP = 0.25


def margins_of(scores: np.ndarray) -> np.ndarray:
    """Return the gap between each row's two highest scores, or a single score's distance from 0."""
    if scores.shape[1] == 1:
        return np.abs(scores[:, 0])
    second, first = np.partition(scores, -2, axis=1)[:, -2:].T
    return first - second


def gate_openness(scores: np.ndarray, limit: float) -> np.ndarray:
    """Return how much of the encoder's features each row gets, from 0 to 1, shape (rows,).

    `scores` come from the model's bias and its other features. A row gets none of the encoder if
    its margin is `limit` or more.
    """
    if not limit:
        return np.zeros(len(scores), np.float32)
    return ((1 - margins_of(scores) / limit) / GATE_RAMP).clip(0, 1).astype(np.float32)
