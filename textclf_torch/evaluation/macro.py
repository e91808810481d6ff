"""Intervals for macro averages, which the percentile bootstrap gets wrong in three ways.

First, a label's score is a ratio of small counts, so it is biased, and resampling adds that bias
again. Averaging over many labels shrinks the spread but not the bias. Second, a label whose few
rows are all right, or all wrong, scores the same in every resample, though new rows would move it.
Third, a small test set lacks the rarest labels, which tend to score worst.
"""

from statistics import NormalDist

import numpy as np
from scipy import sparse

from textclf_torch.evaluation.intervals import Interval
from textclf_torch.evaluation.outcomes import as_counts
from textclf_torch.evaluation.scores import ConfusionCounts, ratio


def independent_counts(
    units: sparse.csr_array, n_labels: int = 0, repeats: np.ndarray | None = None
) -> ConfusionCounts:
    """Sum the outcomes of rows or groups, each `repeats` times, for at least `n_labels` labels.

    Each label's counts are scaled down to its effective number of groups. Rows are not scaled.
    """
    repeats = np.ones(units.shape[0]) if repeats is None else repeats
    trials = units[:, 3::3] + units[:, 4::3] - units[:, 2::3]
    scale = ratio(repeats @ trials, repeats @ (trials * trials))
    rows, correct, *by_label = as_counts(repeats @ units)
    padding = 0, max(n_labels - len(scale), 0)
    return ConfusionCounts(rows, correct, *(np.pad(one * scale, padding) for one in by_label))


def seen_share(counts: ConfusionCounts) -> float:
    """Estimate the share of the labels that the test set has. Several runs are averaged.

    By the jackknife, it lacks about as many labels as it has just once. It cannot lack more than
    the model knows of, and a set that leaves labels out on purpose has few that occur just once.
    """
    trials = counts.predicted + counts.support - counts.hits
    seen, once = np.count_nonzero(trials, axis=-1), np.isclose(trials, 1).sum(axis=-1)
    return float(ratio(seen, np.minimum(seen + once, trials.shape[-1])).mean())


def missing_variance(key: str, counts: ConfusionCounts, beta: float = 1.0) -> float:
    """Return the variance of a macro score that resampling misses. Several runs are averaged."""
    return float(_missing_by_label(key, counts, beta).sum(axis=-1).mean())


def missing_variance_of_difference(key: str, a: ConfusionCounts, b: ConfusionCounts) -> float:
    """Return the missing variance of a paired difference, over the labels where a and b differ.

    Few rows may differ, so the variance of one more row is added, as in Agresti and Min's interval.
    """
    differ = (a.hits != b.hits) | (a.predicted != b.predicted)
    larger = np.maximum(_missing_by_label(key, a), _missing_by_label(key, b))
    return float(larger[differ].sum() + 1 / float(a.rows) ** 2)


def interval(
    value: float,
    over_all_labels: float,
    resampled: np.ndarray,
    missing: float,
    confidence: float,
    floor: float = 0.0,
) -> Interval:
    """Return an interval that spans the observed score and the bias-corrected score.

    It also spans `over_all_labels`, the score if the labels that the test set lacks scored 0.
    """
    tail, mean = (1 - confidence) / 2, resampled.mean()
    spread = np.quantile(resampled, [tail, 1 - tail]) - mean
    down, up = np.sqrt(spread**2 + missing * NormalDist().inv_cdf(tail) ** 2)
    low, _, high = sorted([value, 2 * value - mean, over_all_labels])
    return Interval(float(max(low - down, floor)), float(min(high + up, 1.0)))


def _missing_by_label(key: str, counts: ConfusionCounts, beta: float = 1.0) -> np.ndarray:
    """Return each label's part: its variance under Jeffreys' prior, less its resampled variance."""
    hits, covered = counts.hits, counts.predicted + counts.support > 0
    denominators = {"macro_precision": counts.predicted, "macro_recall": counts.support}
    trials = denominators.get(key, counts.predicted + counts.support - hits).astype(np.float64)
    seen, smoothed = ratio(hits, trials), (hits + 0.5) / (trials + 1)
    extra = smoothed * (1 - smoothed) / (trials + 2) - ratio(seen * (1 - seen), trials)
    if key not in denominators:
        # This is the slope of the formula in `resampling.f_interval_from_hits`. The cost of an
        # error is smoothed with half an error of each kind.
        weight = beta**2 if key == "macro_fbeta" else 1.0
        wrong, missed = counts.predicted - hits + 0.5, counts.support - hits + 0.5
        cost = (wrong + weight * missed) / (wrong + missed)
        extra *= ((1 + weight) * cost / ((1 + weight) * smoothed + cost * (1 - smoothed)) ** 2) ** 2
    return ratio(extra.clip(0) * covered, covered.sum(axis=-1, keepdims=True) ** 2)
