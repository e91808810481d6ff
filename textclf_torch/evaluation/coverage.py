"""Count the rows that reach each confidence, and those among them that are right."""

from typing import NamedTuple

import numpy as np

from textclf_torch.evaluation.intervals import Interval, wilson

MIN_CONFIDENCES = (0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
# As a threshold or a least confidence, no probability reaches it.
NEVER = 2.0
# In place of a class index, where the model gives no answer.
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

    With several labels it is the lowest of theirs, and with none, one less the highest of all.
    """
    if predicted.ndim == 1:
        chosen = probabilities[np.arange(len(predicted)), predicted]
        return np.where(predicted == ABSTAINED, -1, chosen)
    lowest = np.where(predicted, probabilities, 1).min(1)
    return np.where(predicted.any(1), lowest, 1 - probabilities.max(1))


def answers(
    predicted: np.ndarray, probabilities: np.ndarray, min_confidence: float | None
) -> np.ndarray:
    """Return what is served. A row that the model abstains on is `ABSTAINED`, or has no labels."""
    if not min_confidence:
        return predicted
    sure = confidence_of(predicted, probabilities) >= min_confidence
    return (
        np.where(sure, predicted, ABSTAINED) if predicted.ndim == 1 else predicted * sure[:, None]
    )


def coverage_counts(
    gold: np.ndarray, predicted: np.ndarray, scores: np.ndarray, levels: list[float]
) -> np.ndarray:
    """Return, for each level, the rows that reach it and the right ones among them."""
    answered = confidence_of(predicted, scores)[:, None] >= levels
    right = (gold == predicted).reshape(len(gold), -1).all(1)
    return np.c_[answered.sum(0), answered[right].sum(0)]


def coverage_levels(
    counts: np.ndarray, total: int, levels: list[float], confidence: float
) -> list[Coverage]:
    return [
        Coverage(least, n, n / total, right / n if n else None, wilson(right, n, confidence))
        for least, (n, right) in zip(levels, counts.tolist(), strict=True)
    ]
