"""Accuracy, precision, recall and F scores from counts."""

from typing import NamedTuple

import numpy as np

from textclf_torch.evaluation.encoding import check_arrays


class Counts(NamedTuple):
    """What the scores depend on. Leading axes, if any, run over resamples."""

    rows: np.ndarray  # (...)
    correct: np.ndarray  # (...), rows that are entirely right
    hits: np.ndarray  # (..., n_labels), true positives
    predicted: np.ndarray  # (..., n_labels)
    support: np.ndarray  # (..., n_labels)


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, with 0 for 0 / 0, as scikit-learn's zero_division=0 does."""
    return numerator / np.where(denominator == 0, 1, denominator)


def f_score(
    hits: np.ndarray, predicted: np.ndarray, support: np.ndarray, beta: float
) -> np.ndarray:
    """Return (1 + beta^2) * hits / (beta^2 * support + predicted)."""
    return ratio((1 + beta**2) * hits, beta**2 * support + predicted)


def label_scores(
    hits: np.ndarray, predicted: np.ndarray, support: np.ndarray, beta: float
) -> dict[str, np.ndarray]:
    return {
        "precision": ratio(hits, predicted),
        "recall": ratio(hits, support),
        "f1": f_score(hits, predicted, support, 1.0),
        "fbeta": f_score(hits, predicted, support, beta),
    }


def overall_scores(counts: Counts, beta: float = 1.0) -> dict[str, np.ndarray]:
    """Return accuracy and the macro and micro averages.

    A macro average covers the labels that occur in the gold labels or the predictions.
    """
    per_label = (counts.hits, counts.predicted, counts.support)
    covered = np.count_nonzero(counts.predicted + counts.support, axis=-1)
    hits, predicted, support = (column.sum(axis=-1) for column in per_label)
    scores = {"accuracy": ratio(counts.correct, counts.rows)}
    for name, values in label_scores(*per_label, beta).items():
        scores[f"macro_{name}"] = ratio(values.sum(axis=-1), covered)
    for name, values in label_scores(hits, predicted, support, beta).items():
        scores[f"micro_{name}"] = values
    return scores


def quick_scores(gold: np.ndarray, predicted: np.ndarray, n_labels: int) -> dict[str, float]:
    """Return accuracy, micro_f1 and macro_f1, cheaply enough for every epoch and fold."""
    gold, predicted = np.asarray(gold), np.asarray(predicted)
    check_arrays(gold, predicted, n_labels)
    if gold.ndim == 1:
        right = gold == predicted
        columns = [np.bincount(v, minlength=n_labels) for v in (gold[right], predicted, gold)]
    else:
        right = (gold == predicted).all(axis=1)
        both = np.logical_and(gold, predicted)
        columns = [np.count_nonzero(v, axis=0) for v in (both, predicted, gold)]
    scores = overall_scores(Counts(np.array(len(gold)), right.sum(), *columns))
    return {name: float(scores[name]) for name in ("accuracy", "micro_f1", "macro_f1")}
