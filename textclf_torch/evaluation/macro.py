"""Intervals for macro averages, which the percentile bootstrap gets wrong in two ways.

A label's score is a ratio of small counts, so it is biased, and a resample's is biased again. The
mean over many labels keeps that bias while its spread shrinks. And a label whose few rows are all
right, or all wrong, is the same in every resample, though new rows would move it.
"""

from statistics import NormalDist

import numpy as np

from textclf_torch.evaluation.intervals import Interval
from textclf_torch.evaluation.scores import ConfusionCounts, ratio


def is_macro(key: str) -> bool:
    return key.startswith("macro_")


def hidden_variance(key: str, counts: ConfusionCounts) -> float:
    """Return the variance of a macro score that its resamples lack, averaged over any runs."""
    return float(_hidden_by_label(key, counts).sum(axis=-1).mean())


def hidden_in_difference(key: str, a: ConfusionCounts, b: ConfusionCounts) -> float:
    """Return the same for a paired difference, from the labels on which two systems differ.

    Few rows may differ, so one more row's worth is added, as in Agresti and Min's interval.
    """
    differ = (a.hits != b.hits) | (a.predicted != b.predicted)
    larger = np.maximum(_hidden_by_label(key, a), _hidden_by_label(key, b))
    return float(larger[differ].sum() + 1 / float(a.rows) ** 2)


def interval(
    value: float, resampled: np.ndarray, hidden: float, confidence: float, least: float = 0.0
) -> Interval:
    """Return an interval that holds the score both as it stands and less the bootstrap's bias."""
    tail, mean = (1 - confidence) / 2, resampled.mean()
    spread = np.quantile(resampled, [tail, 1 - tail]) - mean
    down, up = np.sqrt(spread**2 + hidden * NormalDist().inv_cdf(tail) ** 2)
    low, high = sorted([value, 2 * value - mean])
    return Interval(float(max(low - down, least)), float(min(high + up, 1.0)))


def _hidden_by_label(key: str, counts: ConfusionCounts) -> np.ndarray:
    """Return by how much each share's variance under Jeffreys' prior exceeds its resampled one."""
    hits, covered = counts.hits, counts.predicted + counts.support > 0
    shares = {"macro_precision": counts.predicted, "macro_recall": counts.support}
    trials = shares.get(key, counts.predicted + counts.support - hits).astype(np.float64)
    seen, smoothed = ratio(hits, trials), (hits + 0.5) / (trials + 1)
    extra = smoothed * (1 - smoothed) / (trials + 2) - ratio(seen * (1 - seen), trials)
    if key not in shares:
        # F1 is 2 J / (1 + J), where J is the share of hits among the label's hits and errors.
        extra *= (2 / (1 + smoothed) ** 2) ** 2
    return ratio(extra.clip(0) * covered, covered.sum(axis=-1, keepdims=True) ** 2)
