"""Accuracy, precision, recall and F scores from counts."""

from typing import Any, NamedTuple

import numpy as np

from textclf_torch.errors import InputError
from textclf_torch.evaluation.coverage import ABSTAINED

METRICS = ("accuracy", "macro_f1", "micro_f1")


class ConfusionCounts(NamedTuple):
    """The counts behind every score. Leading axes, if any, run over resamples."""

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


def overall_scores(counts: ConfusionCounts, beta: float = 1.0) -> dict[str, np.ndarray]:
    """Return accuracy and the averages. Macro averages skip labels that never occur."""
    per_label = (counts.hits, counts.predicted, counts.support)
    covered = np.count_nonzero(counts.predicted + counts.support, axis=-1)
    hits, predicted, support = (column.sum(axis=-1) for column in per_label)
    each, pooled = label_scores(*per_label, beta), label_scores(hits, predicted, support, beta)
    macro = {f"macro_{name}": ratio(values.sum(axis=-1), covered) for name, values in each.items()}
    micro = {f"micro_{name}": values for name, values in pooled.items()}
    return {"accuracy": ratio(counts.correct, counts.rows)} | macro | micro


def quick_scores(
    gold: np.ndarray, predicted: np.ndarray, n_labels: int, sample_weight: Any = None
) -> dict[str, float]:
    """Return accuracy, micro_f1 and macro_f1 with no intervals. Weight 2 counts a row twice."""
    gold, predicted = np.asarray(gold), np.asarray(predicted)
    check_arrays(gold, predicted, n_labels)
    weights = np.ones(len(gold)) if sample_weight is None else np.asarray(sample_weight, float)
    if weights.shape != (len(gold),) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError(f"`sample_weight` must be {len(gold):,} finite numbers, none negative.")
    if gold.ndim == 1:
        right = gold == predicted
        parts = (
            (gold, weights * right),
            (predicted.clip(0), weights * (predicted >= 0)),
            (gold, weights),
        )
        columns = [np.bincount(labels, each, n_labels) for labels, each in parts]
    else:
        right = (gold == predicted).all(axis=1)
        given = predicted > 0
        cells = (np.flatnonzero(v) for v in (np.logical_and(gold, given), given, gold))
        columns = [np.bincount(v % n_labels, weights[v // n_labels], n_labels) for v in cells]
    counts = ConfusionCounts(np.asarray(weights.sum()), weights[right].sum(), *columns)
    scores = overall_scores(counts)
    return {name: float(scores[name]) for name in ("accuracy", "micro_f1", "macro_f1")}


def check_arrays(gold: np.ndarray, predicted: np.ndarray, n_labels: int) -> None:
    """Refuse arrays that are not what `encode` returns for this many labels."""
    if gold.shape != predicted.shape:
        shapes = f"The labels have shape {gold.shape} but the predictions {predicted.shape}."
        raise InputError(f"{shapes} Give one prediction for each test row.")
    if gold.ndim == 1:
        sides = (gold, 0), (predicted, ABSTAINED)
        valid = all(v.dtype.kind in "iu" and ((v >= lo) & (v < n_labels)).all() for v, lo in sides)
    else:
        answers = (
            predicted if predicted.dtype == bool else predicted[(predicted != ABSTAINED).any(-1)]
        )
        bits = all(v.dtype == bool or ((v == 0) | (v == 1)).all() for v in (gold, answers))
        valid = bits and gold.shape[1:] == (n_labels,)
    if gold.size and not valid:
        raise InputError(
            f"Labels and predictions must be indices below {n_labels}, or 0/1 matrices with "
            f"{n_labels} columns. encode() makes them from label names."
        )
