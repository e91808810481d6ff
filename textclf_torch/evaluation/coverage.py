"""Compute each prediction's confidence, and abstain on the rows below a minimum confidence.

To abstain is to give no answer for a row. Coverage is the share of rows that do get an answer.
"""

from typing import NamedTuple

import numpy as np

from textclf_torch.evaluation.intervals import Interval

MIN_CONFIDENCES = (0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
# No probability reaches this value. As a label's threshold it means that the label is never
# predicted, and as `min_confidence` it means that the model always abstains.
NEVER = 2.0
# Marks a row on which the model gives no answer: as its class index or, in a multilabel matrix, in
# every column. That differs from a row of zeros, which is the answer "none of these labels".
ABSTAINED = -1


class Coverage(NamedTuple):
    """How a model does if it answers only when its confidence is at least `min_confidence`.

    `rows` counts the answered rows, and `coverage` is their share of all rows. `accuracy` and its
    `interval` are measured on the answered rows only.
    """

    min_confidence: float
    rows: int
    coverage: float
    accuracy: float | None
    interval: Interval


def confidence_levels(min_confidence: float | None) -> list[float]:
    """Return the levels at which to report coverage: a fixed list, plus the model's own level."""
    return sorted({*MIN_CONFIDENCES, min_confidence or 0.0})


def is_abstention(predicted: np.ndarray) -> np.ndarray:
    """Return a mask of the rows with no answer, given class indices or a multilabel matrix."""
    return predicted == ABSTAINED if predicted.ndim == 1 else (predicted[:, :1] == ABSTAINED).any(1)


def confidence_of(predicted: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the probability of each row's predicted label, shape (n,), or -1 with no answer.

    A multilabel row gets the lowest probability among its predicted labels. If no label was
    predicted for the row, its confidence is 1 minus its highest probability.
    """
    if predicted.ndim == 1:
        chosen = probabilities[np.arange(len(predicted)), predicted]
        return np.where(predicted == ABSTAINED, -1, chosen)
    lowest = np.where(predicted, probabilities, 1).min(1)
    confidence = np.where(predicted.any(1), lowest, 1 - probabilities.max(1))
    return np.where(is_abstention(predicted), -1, confidence)


def apply_min_confidence(
    predicted: np.ndarray, probabilities: np.ndarray, min_confidence: float | None
) -> np.ndarray:
    """Return the predictions, with each row below `min_confidence` set to `ABSTAINED`."""
    if not min_confidence:
        return predicted
    sure = confidence_of(predicted, probabilities) >= min_confidence
    if predicted.ndim == 1:
        return np.where(sure, predicted, ABSTAINED)
    return np.where(sure[:, None], predicted, np.int8(ABSTAINED))
