"""Estimate each class's share of a corpus, from a model and a labelled random sample.

The estimate is the prediction-powered one (Angelopoulos et al. 2023):

    share = slope * corpus_mean(probability) + sample_mean(truth - slope * probability)

The second term measures the model's bias on this very corpus. So a poor model makes the interval
wider, but does not move it away from the truth. With a slope of 0, the model is ignored.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

# Every output that shows a share with no labelled sample behind it also says this.
CAUTION = (
    "These shares only count the model's answers, and can be far off. For example, a class that "
    "is 5% of the texts may be counted as 25%. They have no interval, because an honest one needs "
    "a labelled sample."
)
# A slope above 1 stretches probabilities that are too timid. The limit stops a few rows of a rare
# class from stretching them wildly.
_MAX_SLOPE = 1.5
# With fewer labelled rows than this, a fitted slope would be mostly noise, so the slope is 0.
_MIN_ROWS_FOR_SLOPE = 20
# A sample may contain none of a good model's rare mistakes. So the skew of the residuals is
# measured as if this many complete mistakes had been seen besides, in the direction of each bound.
_UNSEEN_MISTAKES = 0.5


def best_slope(probabilities: np.ndarray, truth: np.ndarray) -> float:
    """Return the least-squares slope of the 0/1 `truth` on `probabilities`, both (rows, classes).

    All classes share one slope, so that the shares of exclusive classes add up to 1.
    """
    centred = probabilities - probabilities.mean(0)
    spread = float(np.square(centred).sum())
    if len(truth) < _MIN_ROWS_FOR_SLOPE or spread < 1e-12:
        return 0.0
    return min(max(float((centred * truth).sum()) / spread, 0.0), _MAX_SLOPE)


@dataclass(frozen=True)
class ShareEstimates:
    """The estimated `shares` of a corpus, with what their intervals need. Arrays are (classes,).

    The interval is a score interval, like Wilson's. It has each share s for which
    |s - estimate| <= z * sqrt(variance(s) * `scale`), where the residuals' variance is taken to
    grow in step with the distance from the estimate: by `rise` above it, and by `fall` below it. A
    normal interval keeps the variance fixed, and is too narrow for a rare class. `least` and `most`
    are the shares that the labelled rows alone make certain.
    """

    shares: np.ndarray
    variance: np.ndarray
    n_rows: int
    scale: float
    rise: np.ndarray
    fall: np.ndarray
    least: np.ndarray
    most: np.ndarray

    @classmethod
    def of(
        cls,
        corpus_means: np.ndarray,
        corpus_rows: int,
        probabilities: np.ndarray,
        truth: np.ndarray,
        slope: float,
    ) -> Self:
        """Estimate from the corpus's mean probabilities, and a sample as in `best_slope`."""
        n_rows = len(truth)
        residuals = truth - slope * probabilities
        shares = slope * corpus_means + residuals.mean(0)
        residuals = residuals - residuals.mean(0)
        squares, cubes = (residuals**2).sum(0), (residuals**3).sum(0)
        n_unlabelled = max(corpus_rows - n_rows, 0)
        least = truth.sum(0) / (n_rows + n_unlabelled)
        most = least + n_unlabelled / (n_rows + n_unlabelled)
        return cls(
            shares=shares.clip(least, most),
            variance=squares / max(n_rows - 1 - bool(slope), 1),
            n_rows=n_rows,
            scale=n_unlabelled / corpus_rows / n_rows,
            rise=(_UNSEEN_MISTAKES + cubes) / (_UNSEEN_MISTAKES + squares),
            fall=(_UNSEEN_MISTAKES - cubes) / (_UNSEEN_MISTAKES + squares),
            least=least,
            most=most,
        )

    def reach(self, z: float | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how far the intervals reach below and above the shares, at normal quantile z."""
        # The variance is itself estimated, so z is widened to about Student's t.
        step = z**2 * (1 + (z**2 + 1) / (2 * self.n_rows)) * self.scale

        def distance(growth: np.ndarray) -> np.ndarray:
            half = step * growth / 2
            return half + np.sqrt(half**2 + step * self.variance)

        below = np.minimum(distance(self.fall), self.shares - self.least)
        return below, np.minimum(distance(self.rise), self.most - self.shares)

    def intervals(self, confidence: float) -> np.ndarray:
        """Return each share's lower and upper bound, shape (classes, 2)."""
        below, above = self.reach(_quantile(confidence))
        return np.c_[self.shares - below, self.shares + above].clip(0, 1)


def differences(
    first: ShareEstimates, second: ShareEstimates, confidence: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the intervals and two-sided p-values of `first.shares - second.shares`.

    The two samples must be independent. The interval joins the two shares' intervals by Newcombe's
    method, and the p-value is the level at which that interval just reaches 0.
    """
    gap = first.shares - second.shares

    def bounds(z: float | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (first_below, first_above), (second_below, second_above) = first.reach(z), second.reach(z)
        return gap - np.hypot(first_below, second_above), gap + np.hypot(first_above, second_below)

    excluding, including = np.zeros(len(gap)), np.full(len(gap), 10.0)
    for _ in range(30):
        middle = (excluding + including) / 2
        low, high = bounds(middle)
        has_zero = (low <= 0) & (high >= 0)
        including = np.where(has_zero, middle, including)
        excluding = np.where(has_zero, excluding, middle)
    p_values = np.array([math.erfc(z / math.sqrt(2)) for z in excluding])
    return np.column_stack(bounds(_quantile(confidence))), p_values


def labels_to_halve(n_labelled: int, corpus_rows: int) -> int:
    """Return how many more labelled rows would halve the intervals' width.

    The variance is proportional to 1 / n_labelled - 1 / corpus_rows, which must fall to a quarter.
    """
    needed = 4 / (1 / n_labelled + 3 / corpus_rows)
    return max(math.ceil(needed - 1e-9) - n_labelled, 0)


def _quantile(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)
