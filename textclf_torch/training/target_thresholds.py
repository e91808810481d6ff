"""Choose a threshold for a target precision or recall, with a margin for sampling error.

The loosest threshold that reaches a target on held-out rows usually does so by luck, and misses it
on new rows. So a threshold qualifies only if the lower end of its Wilson interval reaches it.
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
    probabilities: np.ndarray, right: np.ndarray, weights: np.ndarray, target: float
) -> ThresholdChoice:
    """Return the threshold that accepts the most `right` rows at the target. Arrays are (n,)."""
    probabilities, right, weights = (one[weights > 0] for one in (probabilities, right, weights))
    thresholds, sums = _cuts(probabilities, np.stack([right * weights, weights, weights**2]))
    hits, totals, squares = sums
    # The few most confident rows may all be right by luck, so one extra wrong row is counted.
    n_rows = totals**2 / squares
    bounds = _lower_bound(hits / totals * n_rows / (n_rows + 1), n_rows + 1)
    # Of the thresholds that find the same examples, the highest makes the fewest false alarms.
    return _choice(thresholds, bounds, target, np.argmax(np.where(bounds >= target, hits, -1)))


def for_recall(
    probabilities: np.ndarray, gold: np.ndarray, weights: np.ndarray, target: float
) -> ThresholdChoice:
    """Return the highest threshold whose recall of the `gold` rows supports the target."""
    if not (positives := weights[gold]).any():
        return ThresholdChoice(None, 0.0)
    thresholds, (hits,) = _cuts(probabilities, (gold * weights)[None])
    bounds = _lower_bound(hits / hits[-1], positives.sum() ** 2 / np.square(positives).sum())
    return _choice(thresholds, bounds, target, np.argmax(bounds >= target))


def _choice(
    thresholds: np.ndarray, bounds: np.ndarray, target: float, index: np.intp
) -> ThresholdChoice:
    best = float(bounds.max())
    return ThresholdChoice(float(thresholds[index]) if best >= target else None, best)


def _cuts(probabilities: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return descending thresholds halfway between rows, and the sums of the values above each."""
    order = np.argsort(-probabilities, kind="stable")
    ranked = probabilities[order]
    gaps = -np.diff(logit(ranked.clip(1e-300, 1 - 1e-12)))
    ends = np.flatnonzero(np.append(gaps > _MIN_GAP, True))
    return (ranked + np.append(ranked[1:], 0))[ends] / 2, values[:, order].cumsum(1)[:, ends]


def _lower_bound(shares: np.ndarray, n_rows: np.ndarray) -> np.ndarray:
    """Return the lower end of Wilson's interval. `n_rows` is the effective sample size."""
    spread = _Z * np.sqrt((shares * (1 - shares)).clip(0) / n_rows + _Z**2 / (4 * n_rows**2))
    return ((shares + _Z**2 / (2 * n_rows) - spread) / (1 + _Z**2 / n_rows)).clip(0)
