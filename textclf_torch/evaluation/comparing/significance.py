"""McNemar's test, and the correction of p-values for several comparisons."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class McNemar(NamedTuple):
    exact_p: float
    chi2: float
    chi2_p: float


def sign_test(wins: int, losses: int) -> float:
    """Return P(X <= wins) for X ~ Binomial(wins + losses, 1/2). There must be some losses."""
    from scipy.special import betainc

    return float(betainc(losses, wins + 1, 0.5))


def mcnemar(only_a: int, only_b: int) -> McNemar:
    """Test the counts of rows that only one system gets right, with no continuity correction."""
    if only_a == only_b:
        return McNemar(1.0, 0.0, 1.0)
    fewer, more = sorted((only_a, only_b))
    chi2 = (more - fewer) ** 2 / (more + fewer)
    return McNemar(min(1.0, 2 * sign_test(fewer, more)), chi2, math.erfc(math.sqrt(chi2 / 2)))


def adjust_p_values(p_values: Sequence[float], correction: str) -> list[float]:
    """Return p-values adjusted by "holm", "bonferroni" or "none"."""
    p = np.array(p_values, dtype=np.float64)
    if correction == "bonferroni":
        p *= len(p)
    elif correction == "holm":
        order = np.argsort(p)
        p[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(p, 1).tolist()
