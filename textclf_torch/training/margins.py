"""The threshold at which held-out rows support a target, with a margin for how few they are.

The most generous point that reaches a target on some rows is mostly a lucky one, and misses it on
new rows. So a point counts only if the lower end of its Wilson interval reaches the target.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

# The margin in standard errors. At one point, it leaves a 16% chance of missing the target.
_Z = 1.0
# In log-odds. Another runtime may round two rows that are closer than this into the other order.
_LEAST_GAP = 1e-4


class Choice(NamedTuple):
    """`threshold` is None where the rows cannot support the target. `best` is what they can."""

    threshold: float | None
    best: float


def for_precision(
    probabilities: np.ndarray, right: np.ndarray, weights: np.ndarray, target: float
) -> Choice:
    """Return the threshold that takes most right rows, while their share supports the target.

    The arrays are (n,).
    """
    probabilities, right, weights = (one[weights > 0] for one in (probabilities, right, weights))
    thresholds, sums = _cuts(probabilities, np.stack([right * weights, weights, weights**2]))
    hits, totals, squares = sums
    # Some run of the surest rows is right by luck alone, so one more wrong row is counted.
    n_rows = totals**2 / squares
    bounds = _lower_bound(hits / totals * n_rows / (n_rows + 1), n_rows + 1)
    # Of the thresholds that find the same examples, the highest makes the fewest false alarms.
    return _choice(thresholds, bounds, target, np.argmax(np.where(bounds >= target, hits, -1)))


def for_recall(
    probabilities: np.ndarray, gold: np.ndarray, weights: np.ndarray, target: float
) -> Choice:
    """Return the highest threshold whose share of the `gold` rows supports the target."""
    if not (own := weights[gold]).any():
        return Choice(None, 0.0)
    thresholds, (hits,) = _cuts(probabilities, (gold * weights)[None])
    bounds = _lower_bound(hits / hits[-1], own.sum() ** 2 / np.square(own).sum())
    return _choice(thresholds, bounds, target, np.argmax(bounds >= target))


def _choice(thresholds: np.ndarray, bounds: np.ndarray, target: float, place: np.intp) -> Choice:
    best = float(bounds.max())
    return Choice(float(thresholds[place]) if best >= target else None, best)


def _cuts(probabilities: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return falling thresholds halfway between rows, and the sums of the values above each."""
    order = np.argsort(-probabilities, kind="stable")
    ranked = probabilities[order]
    gaps = -np.diff(logit(ranked.clip(1e-300, 1 - 1e-12)))
    ends = np.flatnonzero(np.append(gaps > _LEAST_GAP, True))
    return (ranked + np.append(ranked[1:], 0))[ends] / 2, values[:, order].cumsum(1)[:, ends]


def _lower_bound(shares: np.ndarray, n_rows: np.ndarray) -> np.ndarray:
    """Return the lower end of Wilson's interval. Rows of unequal weight count as fewer."""
    spread = _Z * np.sqrt((shares * (1 - shares)).clip(0) / n_rows + _Z**2 / (4 * n_rows**2))
    return ((shares + _Z**2 / (2 * n_rows) - spread) / (1 + _Z**2 / n_rows)).clip(0)
