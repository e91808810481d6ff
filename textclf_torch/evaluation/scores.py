"""Compute accuracy, precision, recall and F scores from confusion counts.

To add a score from 0 to 1, write a function of `ConfusionCounts`, and list it in `SCORE_FUNCTIONS`.
Every evaluation then has the score and its bootstrap interval.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from textclf_torch.errors import InputError
from textclf_torch.evaluation.coverage import ABSTAINED

# The scores that can rank models, and that `compare` tests.
METRICS = ("accuracy", "macro_f1", "micro_f1")


class ConfusionCounts(NamedTuple):
    """The counts that every score is computed from.

    The arrays may have leading axes, such as one for bootstrap resamples. Scores keep those axes.
    """

    rows: np.ndarray  # (...)
    correct: np.ndarray  # (...), rows that are entirely right
    hits: np.ndarray  # (..., n_labels), true positives
    predicted: np.ndarray  # (..., n_labels), rows where the label was predicted
    support: np.ndarray  # (..., n_labels), rows where the label is true


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide elementwise, with 0 for 0 / 0, as scikit-learn's zero_division=0 does."""
    return numerator / np.where(denominator == 0, 1, denominator)


def f_score(
    hits: np.ndarray, predicted: np.ndarray, support: np.ndarray, beta: float
) -> np.ndarray:
    """Return the F-beta score, (1 + beta^2) * hits / (beta^2 * support + predicted)."""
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


def accuracy(counts: ConfusionCounts) -> np.ndarray:
    return ratio(counts.correct, counts.rows)


# The scores other than the macro and micro averages, by their keys in metrics.json.
SCORE_FUNCTIONS: dict[str, Callable[[ConfusionCounts], np.ndarray]] = {"accuracy": accuracy}


def overall_scores(counts: ConfusionCounts, beta: float = 1.0) -> dict[str, np.ndarray]:
    """Return the `SCORE_FUNCTIONS`, and the macro and micro averages of the labels' scores.

    Macro averages leave out the labels that are never true and never predicted.
    """
    scores = {key: function(counts) for key, function in SCORE_FUNCTIONS.items()}
    n_occurring = np.count_nonzero(counts.predicted + counts.support, axis=-1)
    for name, values in label_scores(counts.hits, counts.predicted, counts.support, beta).items():
        scores[f"macro_{name}"] = ratio(values.sum(axis=-1), n_occurring)
    pooled = label_scores(
        counts.hits.sum(-1), counts.predicted.sum(-1), counts.support.sum(-1), beta
    )
    for name, values in pooled.items():
        scores[f"micro_{name}"] = values
    return scores


def quick_scores(
    gold: np.ndarray, predicted: np.ndarray, n_labels: int, sample_weight: Any = None
) -> dict[str, float]:
    """Return accuracy, micro_f1 and macro_f1 without intervals, from the arrays of `encode`.

    A row whose `sample_weight` is 2 counts as two rows.
    """
    gold, predicted = np.asarray(gold), np.asarray(predicted)
    check_arrays(gold, predicted, n_labels)
    weights = np.ones(len(gold)) if sample_weight is None else np.asarray(sample_weight, float)
    if weights.shape != (len(gold),) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError(
            f"`sample_weight` must have a finite weight of 0 or more for each of the {len(gold):,} "
            "rows."
        )
    if gold.ndim == 1:
        right = gold == predicted
        hits = np.bincount(gold, weights * right, n_labels)
        n_predicted = np.bincount(predicted.clip(0), weights * (predicted >= 0), n_labels)
        support = np.bincount(gold, weights, n_labels)
    else:
        right = (gold == predicted).all(axis=1)
        given = predicted > 0
        hits = _weighted_column_sums(np.logical_and(gold, given), weights)
        n_predicted = _weighted_column_sums(given, weights)
        support = _weighted_column_sums(gold, weights)
    n_rows = np.asarray(weights.sum())
    counts = ConfusionCounts(n_rows, weights[right].sum(), hits, n_predicted, support)
    scores = overall_scores(counts)
    return {name: float(scores[name]) for name in ("accuracy", "micro_f1", "macro_f1")}


def check_arrays(gold: np.ndarray, predicted: np.ndarray, n_labels: int) -> None:
    """Raise InputError unless both arrays are label indices, or both are 0/1 label matrices."""
    if gold.shape != predicted.shape:
        shapes = f"The labels have shape {gold.shape} but the predictions {predicted.shape}."
        raise InputError(f"{shapes} Give one prediction for each test row.")
    if gold.ndim == 1:
        valid = _are_indices(gold, 0, n_labels) and _are_indices(predicted, ABSTAINED, n_labels)
    else:
        answers = predicted
        if predicted.dtype != bool:
            answers = predicted[(predicted != ABSTAINED).any(-1)]
        valid = _are_bits(gold) and _are_bits(answers) and gold.shape[1:] == (n_labels,)
    if gold.size and not valid:
        raise InputError(
            f"Labels and predictions must be indices below {n_labels}, or 0/1 matrices with "
            f"{n_labels} columns. encode() makes them from label names."
        )


def _weighted_column_sums(matrix: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return weights @ matrix for a 0/1 matrix, without converting the whole matrix to floats."""
    n_labels = matrix.shape[1]
    cells = np.flatnonzero(matrix)
    return np.bincount(cells % n_labels, weights[cells // n_labels], n_labels)


def _are_indices(values: np.ndarray, lowest: int, n_labels: int) -> bool:
    return values.dtype.kind in "iu" and bool(((values >= lowest) & (values < n_labels)).all())


def _are_bits(values: np.ndarray) -> bool:
    return values.dtype == bool or bool(((values == 0) | (values == 1)).all())
