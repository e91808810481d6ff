"""Paired significance tests of two systems, and the correction for multiple comparisons."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy import sparse

from textclf_torch.evaluation.bootstrap import draw_chunks
from textclf_torch.evaluation.intervals import Bootstrap, Interval
from textclf_torch.evaluation.ordinal import ORDINAL_METRICS
from textclf_torch.evaluation.outcomes import OutcomeCounts, differing_rows, mean_scores

# Score differences below this are floating-point error, and count as ties.
_ROUNDING = 1e-12


class McNemar(NamedTuple):
    """McNemar's test: the exact p-value, and the statistic and p-value of the chi-squared test."""

    exact_p: float
    chi2: float
    chi2_p: float


def sign_test(wins: int, losses: int) -> float:
    """Return P(X <= wins) for X ~ Binomial(wins + losses, 1/2). `losses` must be at least 1."""
    from scipy.special import betainc

    return float(betainc(losses, wins + 1, 0.5))


def mcnemar(only_a: int, only_b: int) -> McNemar:
    """Run McNemar's test on the numbers of rows that only system a, or only b, gets right.

    The test is two-sided, and its chi-squared form has no continuity correction.
    """
    if only_a == only_b:
        return McNemar(1.0, 0.0, 1.0)
    fewer, more = sorted((only_a, only_b))
    chi2 = (more - fewer) ** 2 / (more + fewer)
    return McNemar(min(1.0, 2 * sign_test(fewer, more)), chi2, math.erfc(math.sqrt(chi2 / 2)))


def bootstrap_p(observed: float, differences: np.ndarray, n_differing: int) -> float:
    """Return the two-sided bootstrap p-value of the `observed` difference of two scores.

    It is twice the share of the resampled `differences` that are zero or have the opposite sign. If
    the systems differ on `n_differing` rows, no exact paired test can give a p-value below 2 /
    2^n_differing, so the result is at least that.
    """
    against = int(np.count_nonzero(np.sign(observed) * differences <= _ROUNDING))
    return min(1.0, max(2 * (against + 1) / (len(differences) + 1), 2.0 ** (1 - n_differing)))


def permutation_p(
    a: sparse.csr_array, b: sparse.csr_array, metric: str, draws: Bootstrap, n_seeds: int = 1
) -> float:
    """Return the two-sided p-value of a paired permutation test of two systems' scores.

    `a` and `b` hold the systems' outcomes, with a row for each test row or group. The test swaps
    random rows between the systems, and counts how often the gap in `metric` is at least as large
    as the observed gap. If d rows differ and 2^d <= resamples, every possible swap is tried.

    With `n_seeds` above 1, a row holds that many runs' outcomes side by side, and the test compares
    the systems' mean scores.
    """
    return _permutation_p(a, b, metric, draws, n_seeds, np.abs, draws.resamples)


def permutation_p_of_loss(
    before: sparse.csr_array, after: sparse.csr_array, metric: str, draws: Bootstrap
) -> float:
    """Return the one-sided permutation p-value for `after` scoring lower than `before`.

    A large p-value need not be precise, so drawing stops as soon as 200 random swaps have shown a
    drop as large as the observed drop.
    """
    return _permutation_p(before, after, metric, draws, 1, np.positive, 200)


def _permutation_p(
    a: sparse.csr_array,
    b: sparse.csr_array,
    metric: str,
    draws: Bootstrap,
    n_seeds: int,
    size_of: np.ufunc,
    stop_at: int,
) -> float:
    """Return the share of swaps whose size_of(a's score - b's) is at least the observed one.

    `size_of` is np.abs for a two-sided test, and np.positive for a one-sided test. Random drawing
    ends early once `stop_at` such swaps have been found.
    """
    differing = differing_rows(a, b)
    if not len(differing):
        return 1.0
    total_a, total_b = a.sum(axis=0), b.sum(axis=0)
    exact = 2 ** len(differing) <= draws.resamples
    table = sparse.hstack([a, b], format="csr")[differing]
    sizes = np.ones_like(differing)
    if not exact:
        table, sizes = OutcomeCounts(draws.seed).add(table, sizes).table()
    change = (table[:, a.shape[1] :] - table[:, : a.shape[1]]).astype(np.float64)

    def gap(moved: np.ndarray) -> np.ndarray:
        score_a = mean_scores(total_a + moved, n_seeds, ordinal=metric in ORDINAL_METRICS)[metric]
        score_b = mean_scores(total_b - moved, n_seeds, ordinal=metric in ORDINAL_METRICS)[metric]
        return size_of(score_a - score_b)

    observed = gap(np.zeros(a.shape[1])) - _ROUNDING
    random = np.random.default_rng([draws.seed, 3])
    repeated = sizes > 1
    n_extreme = 0
    for chunk in draw_chunks(2 ** len(sizes) if exact else draws.resamples, change):
        if exact:
            swaps = chunk[:, None] >> np.arange(len(sizes)) & 1
        else:
            # Draw how many rows of each outcome are swapped. For an outcome that only one row has,
            # a coin flip is faster than a binomial draw.
            swaps = random.integers(2, size=(len(chunk), len(sizes)), dtype=bool).astype(float)
            swaps[:, repeated] = random.binomial(sizes[repeated], 0.5, (len(chunk), repeated.sum()))
        n_extreme += int(np.count_nonzero(gap(swaps @ change) >= observed))
        if n_extreme >= stop_at and not exact:
            return (n_extreme + 1) / (int(chunk[-1]) + 2)
    if exact:
        return n_extreme / 2 ** len(sizes)
    # The observed data counts as one more draw, so the p-value is never 0.
    return (n_extreme + 1) / (draws.resamples + 1)


def adjust_p_values(p_values: Sequence[float], correction: str) -> list[float]:
    """Return p-values corrected for multiple comparisons by "holm", "bonferroni" or "none"."""
    p = np.array(p_values, dtype=np.float64)
    if correction == "bonferroni":
        p *= len(p)
    elif correction == "holm":
        order = np.argsort(p)
        p[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(p, 1).tolist()


def agreeing_with_test(interval: Interval, difference: float, p: float, alpha: float) -> Interval:
    """Return a difference's interval, moved if need be so that it excludes 0 only if p < alpha.

    A bootstrap interval and an exact test can disagree when the difference is borderline. The test
    is the more reliable, so the end nearer to 0 is then taken from the normal distribution that has
    the test's p-value (Miettinen's test-based interval).
    """
    if (interval.low > 0 or interval.high < 0) == (p < alpha) or not difference:
        return interval
    # z_p would be infinite for p = 0, and 0 for p = 1, so p is clipped. A large p could still put
    # the new end far past 0, so the end goes at most one width of the old interval past 0.
    z_alpha, z_p = (NormalDist().inv_cdf(tail / 2) for tail in (alpha, min(max(p, 1e-300), 0.99)))
    end = difference * (1 - z_alpha / z_p)
    width = interval.high - interval.low
    if difference > 0:
        return Interval(max(end, -width), interval.high)
    return Interval(interval.low, min(end, width))
