"""Choose a threshold for a target precision or recall, with a margin for sampling error.

A threshold that only just reaches a target on held-out rows usually does so by luck, and misses it
on new rows. So we say that a threshold supports a target only if the lower end of the Wilson
interval of its precision or recall reaches the target. The interval uses the effective sample size,
which is smaller than the number of rows if their weights differ or they come in correlated groups.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

# The margin in standard errors. A single threshold then misses its target 16% of the time.
_Z = 1.0
# No threshold falls between rows that are closer in log-odds, since rounding could swap them.
_MIN_GAP = 1e-4


class ThresholdChoice(NamedTuple):
    """A threshold, and the highest target (`best`) that any threshold could have supported.

    `threshold` is None if the requested target is above `best`.
    """

    threshold: float | None
    best: float


def for_precision(
    probabilities: np.ndarray,
    right: np.ndarray,
    weights: np.ndarray,
    target: float,
    groups: np.ndarray | None = None,
) -> ThresholdChoice:
    """Choose the threshold with the highest recall among those that support a target precision.

    All arrays are (n,). `right` marks the rows for which a positive prediction would be correct.
    """
    order = np.argsort(-probabilities, kind="stable")
    order = order[weights[order] > 0]
    thresholds, ends = _cuts(probabilities[order])
    right = right[order]
    weights = weights[order]
    hits, totals, squares = np.stack([right * weights, weights, weights**2]).cumsum(1)[:, ends]
    if groups is not None:
        # The correlation is measured on the rows that would be accepted without a margin.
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
    """Choose the highest threshold that supports a target recall. `gold` marks the positives."""
    if not (positives := weights[gold]).any():
        return ThresholdChoice(None, 0.0)
    order = np.argsort(-probabilities, kind="stable")
    thresholds, ends = _cuts(probabilities[order])
    hits = (gold * weights)[order].cumsum()[ends]
    recalls = hits / hits[-1]
    squares = np.square(positives).sum()
    if groups is not None:
        recalled = probabilities[gold] >= thresholds[np.argmax(recalls >= target)]
        correlation = _correlation(recalled, positives, groups[gold])
        squares += correlation * _paired_weights(positives, groups[gold]).sum()
    bounds = _lower_bound(recalls, positives.sum() ** 2 / squares)
    return _choice(thresholds, bounds, target, np.argmax(bounds >= target))


def _paired_weights(weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return, for each row, twice its weight times the total weight of its group's earlier rows.

    Their total is P, the sum of w_i * w_j over all i != j in the same group. With a correlation rho
    within groups, the variance of a weighted sum is proportional to sum(w^2) + rho * P.
    """
    order = np.argsort(groups, kind="stable")
    before = weights[order].cumsum() - weights[order]
    paired = np.empty(len(weights))
    paired[order] = before - before[np.searchsorted(groups[order], groups[order])]
    return 2 * weights * paired


def _correlation(right: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> float:
    """Estimate the intraclass correlation of `right` among rows of the same group, from 0 to 1.

    If the rows allow no estimate, the result is 1, so that each group counts as a single row.
    """
    share = np.average(right, weights=weights)
    pairs = _paired_weights(weights, groups).sum()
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
    """Return the candidate thresholds for probabilities that are sorted in descending order.

    Each lies halfway between two neighbours. The second result has, for each threshold, the index
    of the last row above it.
    """
    gaps = -np.diff(logit(ranked.clip(1e-300, 1 - 1e-12)))
    ends = np.flatnonzero(np.append(gaps > _MIN_GAP, True))
    return (ranked + np.append(ranked[1:], 0))[ends] / 2, ends


def _lower_bound(shares: np.ndarray, n_rows: np.ndarray) -> np.ndarray:
    """Return the lower end of Wilson's interval. `n_rows` is the effective sample size."""
    spread = _Z * np.sqrt((shares * (1 - shares)).clip(0) / n_rows + _Z**2 / (4 * n_rows**2))
    return ((shares + _Z**2 / (2 * n_rows) - spread) / (1 + _Z**2 / n_rows)).clip(0)
