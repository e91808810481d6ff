"""`Units`: which test rows are independent of each other, and the intervals that follow from that.

A unit is a single row, a group of rows such as one author's, or all the copies of one text. Units
are what a bootstrap resamples and what a permutation test swaps.

With few units, or a few large ones, a percentile interval is too narrow. So its level is raised
until it is as wide as Student's t would make it, for the effective number of units. Near 0 or 1,
percentiles also ignore rare units that the test set lacks, so a log-odds interval is added.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy import sparse
from scipy.special import betaincinv, expit, logit, ndtr, ndtri, stdtrit

from textclf_torch._core.copies import first_copies
from textclf_torch._core.formatting import count_of
from textclf_torch._core.groups import group_numbers
from textclf_torch.evaluation import resampling
from textclf_torch.evaluation.intervals import Interval, wilson
from textclf_torch.evaluation.outcomes import indicators
from textclf_torch.evaluation.scores import ConfusionCounts

FEW_UNITS = 10
# Most test sets have a few copies. Until those could raise the variance of a score by this factor,
# a 95% interval over rows still covers 94.4%, and the exact tests of independent rows are kept.
NEGLIGIBLE_DESIGN_EFFECT = 1.05


@dataclass(frozen=True, eq=False)
class Units:
    """`numbers` has the unit of each row, counting from 0."""

    numbers: np.ndarray
    kind: Literal["rows", "groups", "copies"]

    @classmethod
    def of(cls, n_rows: int, groups: Any = None, copies: np.ndarray | None = None) -> "Units":
        """Return the units of rows that may have a cell of `groups` and a key of `copies` each.

        With both, the one that leaves fewer effective units is used. Joining the two could make one
        unit of everything, since a text such as "thanks" links all authors.
        """
        if isinstance(groups, Units):
            return groups
        units = cls(np.arange(n_rows), "rows")
        if groups is not None:
            units = cls(group_numbers(groups, n_rows), "groups")
        if copies is not None:
            by_text = cls(np.unique(first_copies(copies), return_inverse=True)[1], "copies")
            if units.effective_number > NEGLIGIBLE_DESIGN_EFFECT * by_text.effective_number:
                return by_text
        return units

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def are_rows(self) -> bool:
        return self.kind == "rows"

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.numbers)

    @property
    def effective_number(self) -> float:
        return effective_groups(self.sizes)

    def sum(self, values: Any, rows: Any = slice(None)) -> Any:
        """Sum the values of each unit's rows. `values` has one item for each of `rows`."""
        return values if self.are_rows else self._members[:, rows] @ values

    def level(self, confidence: float) -> float:
        """Return the level at which a percentile interval has this confidence."""
        return confidence if self.are_rows else widened_level(confidence, self.sizes)

    def proportion_interval(
        self, hits: np.ndarray, trials: np.ndarray, confidence: float
    ) -> Interval:
        """Return the interval of sum(hits) / sum(trials), from each unit's counts."""
        if self.are_rows:
            return wilson(int(hits.sum()), int(trials.sum()), confidence)
        return proportion_interval(hits, trials, confidence)

    def score_interval(
        self,
        key: str,
        score: float,
        resampled: np.ndarray,
        counts: ConfusionCounts,
        confidence: float,
        sizes: np.ndarray | None = None,
    ) -> Interval:
        """Return a score's interval. `sizes` are the units' trials, if those are not their rows."""
        if self.are_rows:
            return resampling.interval(key, score, resampled, counts, confidence)
        sizes = self.sizes if sizes is None else sizes
        return score_interval(key, score, resampled, counts, sizes, confidence)

    def note(self) -> str:
        if self.kind == "copies":
            return copies_note(self.sizes)
        note = f"Intervals and tests treat each group as one unit: {count_of(len(self), 'group')}."
        return note + _too_few_note(self.sizes)

    @cached_property
    def _members(self) -> sparse.csc_array:
        """A 0/1 matrix of shape (units, rows)."""
        return indicators(self.numbers, len(self)).T


def copies_note(sizes: np.ndarray) -> str:
    return (
        "Many test rows are copies or near-copies of each other, so intervals and tests treat the "
        f"copies of a text as one unit.{_too_few_note(sizes)}"
    )


def _too_few_note(sizes: np.ndarray) -> str:
    if (effective := effective_groups(sizes)) >= FEW_UNITS:
        return ""
    return (
        f" They amount to {effective:.1f} groups of equal size, which is too few to trust the "
        "intervals."
    )


def effective_groups(sizes: np.ndarray) -> float:
    """Return Kish's (sum n)^2 / sum n^2: the equivalent number of groups of equal size."""
    return float(sizes.sum()) ** 2 / float(np.square(sizes, dtype=np.float64).sum() or 1)


def widened_level(confidence: float, sizes: np.ndarray) -> float:
    """Return the normal level whose quantile is sqrt(G / (G - 1)) t(G - 1), for G groups."""
    n = max(effective_groups(sizes), 2)
    level = 2 * ndtr(np.sqrt(n / (n - 1)) * stdtrit(n - 1, (1 + confidence) / 2)) - 1
    return min(float(level), 1 - 1e-15)  # With two groups it rounds to 1, which has no quantile.


def score_interval(
    key: str,
    score: float,
    resampled: np.ndarray,
    counts: ConfusionCounts,
    sizes: np.ndarray,
    level: float,
    beta: float = 1.0,
) -> Interval:
    """Return the span of the bootstrap interval and a normal interval of log-odds, both widened."""
    if not 0 < score < 1:
        # Every resample has this score too, so percentiles would give an interval of no width.
        n = effective_groups(sizes)
        return Interval(*map(float, wilson(score * n, n, level)))
    level = widened_level(level, sizes)
    low, high = resampling.interval(key, score, resampled, counts, level, beta)
    half = ndtri((1 + level) / 2) * max(resampled.std(), 1e-300) / (score * (1 - score))
    lower, upper = expit(logit(score) + np.array([-half, half])).tolist()
    return Interval(min(low, lower), max(high, upper))


def proportion_interval(hits: np.ndarray, trials: np.ndarray, confidence: float) -> Interval:
    """Return the Clopper-Pearson interval from each group's counts, for the effective trials."""
    if not (total := int(trials.sum())):
        return Interval(0.0, 1.0)
    share, n = hits.sum() / total, effective_groups(trials)
    n_trials = n  # The number of independent trials that would give the same variance.
    if 0 < share < 1 and n >= 2:
        variance = np.square(hits - share * trials).sum() / total**2 * n / (n - 1)
        top = (1 + confidence) / 2
        n_trials = min(total, share * (1 - share) / max(variance, 1e-300))
        n_trials = max(n, n_trials * (ndtri(top) / stdtrit(n - 1, top)) ** 2)
    right, wrong, tail = share * n_trials, (1 - share) * n_trials, (1 - confidence) / 2
    low = betaincinv(right, wrong + 1, tail) if right else 0
    return Interval(float(low), float(betaincinv(right + 1, wrong, 1 - tail) if wrong else 1))
