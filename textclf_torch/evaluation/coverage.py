"""Compute each prediction's confidence, and abstain on the rows below a minimum."""

from typing import NamedTuple

import numpy as np

from textclf_torch.evaluation.intervals import Interval

MIN_CONFIDENCES = (0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
# A threshold or `min_confidence` that no probability reaches.
NEVER = 2.0
# The class index of a row on which the model gives no answer.
ABSTAINED = -1


class Coverage(NamedTuple):
    """The rows that reach `min_confidence`, their share, and their accuracy with its interval."""

    min_confidence: float
    rows: int
    coverage: float
    accuracy: float | None
    interval: Interval


def confidence_of(predicted: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the probability of each row's predicted label, shape (n,).

    A multilabel row gets the lowest probability among its predicted labels. If it has none, it
    gets 1 minus its highest probability.
    """
    if predicted.ndim == 1:
        chosen = probabilities[np.arange(len(predicted)), predicted]
        return np.where(predicted == ABSTAINED, -1, chosen)
    lowest = np.where(predicted, probabilities, 1).min(1)
    return np.where(predicted.any(1), lowest, 1 - probabilities.max(1))


def apply_min_confidence(
    predicted: np.ndarray, probabilities: np.ndarray, min_confidence: float | None
) -> np.ndarray:
    """Return the predictions, with each row below `min_confidence` set to `ABSTAINED` or empty."""
    if not min_confidence:
        return predicted
    sure = confidence_of(predicted, probabilities) >= min_confidence
    if predicted.ndim == 1:
        return np.where(sure, predicted, ABSTAINED)
    return predicted * sure[:, None]
