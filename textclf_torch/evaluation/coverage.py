"""What abstaining buys: how many rows reach each confidence, and how many of those are right."""

from typing import NamedTuple

import numpy as np

from textclf_torch.evaluation.intervals import Interval, wilson

MIN_CONFIDENCES = (0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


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
        return probabilities[np.arange(len(predicted)), predicted]
    lowest = np.where(predicted, probabilities, 1).min(1)
    return np.where(predicted.any(1), lowest, 1 - probabilities.max(1))


class CoverageTally:
    def __init__(self) -> None:
        self._answered, self._right = np.zeros((2, len(MIN_CONFIDENCES)), dtype=np.int64)

    def add(self, gold: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray) -> None:
        answered = confidence_of(predicted, probabilities)[:, None] >= MIN_CONFIDENCES
        right = (gold == predicted).reshape(len(gold), -1).all(1)
        self._answered += answered.sum(0)
        self._right += answered[right].sum(0)

    def result(self, confidence: float) -> list[Coverage]:
        answered = self._answered.tolist()
        return [
            Coverage(
                least,
                rows,
                rows / answered[0],
                right / rows if rows else None,
                wilson(right, rows, confidence),
            )
            for least, rows, right in zip(
                MIN_CONFIDENCES, answered, self._right.tolist(), strict=True
            )
        ]
