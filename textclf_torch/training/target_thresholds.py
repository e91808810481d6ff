"""Choose a threshold for a target precision or recall, with a margin for sampling error.

The loosest threshold that reaches a target on held-out rows usually does so by luck, and misses it
on new rows. So a threshold qualifies only if the lower end of its Wilson interval reaches it.

That interval is for the effective number of rows, which unequal weights and groups both lower.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

# The margin in standard errors. A single threshold then misses its target 16% of the time.
_Z = 1.0
# No threshold falls between rows that are closer in log-odds, since rounding could swap them.
_MIN_GAP = 1e-4


class ThresholdChoice(NamedTuple):
    """`best` is the highest target that the rows support. Above it, `threshold` is None."""

    threshold: float | None
    best: float


def for_precision(
    probabilities: np.ndarray,
    right: np.ndarray,
    weights: np.ndarray,
    target: float,
    groups: np.ndarray | None = None,
) -> ThresholdChoice:
    """Return the threshold that accepts the most `right` rows at the target. Arrays are (n,)."""
    order = np.argsort(-probabilities, kind="stable")
    order = order[weights[order] > 0]
    thresholds, ends = _cuts(probabilities[order])
    right, weights = right[order], weights[order]
    hits, totals, squares = np.stack([right * weights, weights, weights**2]).cumsum(1)[:, ends]
    if groups is not None:
        # The rows that matter are those that the target would accept if it had no margin.
        accepted = ends[hits >= target * totals].max(initial=0) + 1
        correlation = _correlation(right[:accepted], weights[:accepted], groups[order][:accepted])
        squares += correlation * _paired_weights(weights, groups[order]).cumsum()[ends]
    # The few most confident rows may all be right by luck, so one extra wrong row is counted.
    n_rows = totals**2 / squares
    bounds = _lower_bound(hits / totals * n_rows / (n_rows + 1), n_rows + 1)
    # Of the thresholds that find the same examples, the highest makes the fewest false alarms.
    return _choice(thresholds, bounds, target, np.argmax(np.where(bounds >= target, hits, -1)))


def for_recall(
    probabilities: np.ndarray,
    gold: np.ndarray,
    weights: np.ndarray,
    target: float,
    groups: np.ndarray | None = None,
) -> ThresholdChoice:
    """Return the highest threshold whose recall of the `gold` rows supports the target."""
    if not (positives := weights[gold]).any():
        return ThresholdChoice(None, 0.0)
    order = np.argsort(-probabilities, kind="stable")
    thresholds, ends = _cuts(probabilities[order])
    hits = (gold * weights)[order].cumsum()[ends]
    recalls, squares = hits / hits[-1], np.square(positives).sum()
    if groups is not None:
        found = probabilities[gold] >= thresholds[np.argmax(recalls >= target)]
        correlation = _correlation(found, positives, groups[gold])
        squares += correlation * _paired_weights(positives, groups[gold]).sum()
    bounds = _lower_bound(recalls, positives.sum() ** 2 / squares)
    return _choice(thresholds, bounds, target, np.argmax(bounds >= target))


def _paired_weights(weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return, for each row, twice its weight times the weight of its group's earlier rows."""
    order = np.argsort(groups, kind="stable")
    before = weights[order].cumsum() - weights[order]
    paired = np.empty(len(weights))
    paired[order] = before - before[np.searchsorted(groups[order], groups[order])]
    return 2 * weights * paired


def _correlation(right: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> float:
    """Estimate the correlation between two rows of one group being right, from 0 to 1.

    If the rows cannot show it, the result is 1, so that each group counts as a single row.
    """
    share, pairs = np.average(right, weights=weights), _paired_weights(weights, groups).sum()
    if right.all() or not right.any() or not pairs:
        return 1.0
    residuals = weights * (right - share)
    products = np.square(np.bincount(groups, residuals)).sum() - np.square(residuals).sum()
    return float(np.clip(products / (pairs * share * (1 - share)), 0, 1))


def _choice(
    thresholds: np.ndarray, bounds: np.ndarray, target: float, index: np.intp
) -> ThresholdChoice:
    best = float(bounds.max())
    return ThresholdChoice(float(thresholds[index]) if best >= target else None, best)


def _cuts(ranked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return thresholds halfway between descending probabilities, and the last row above each."""
    gaps = -np.diff(logit(ranked.clip(1e-300, 1 - 1e-12)))
    ends = np.flatnonzero(np.append(gaps > _MIN_GAP, True))
    return (ranked + np.append(ranked[1:], 0))[ends] / 2, ends


def _lower_bound(shares: np.ndarray, n_rows: np.ndarray) -> np.ndarray:
    """Return the lower end of Wilson's interval. `n_rows` is the effective sample size."""
    spread = _Z * np.sqrt((shares * (1 - shares)).clip(0) / n_rows + _Z**2 / (4 * n_rows**2))
    return ((shares + _Z**2 / (2 * n_rows) - spread) / (1 + _Z**2 / n_rows)).clip(0)
