"""`Units`: which test rows are independent, and the intervals and paired tests that follow.

A unit is what a bootstrap resamples and what a permutation test swaps. It is a single row, a group
of rows such as one author's, or all the copies of one text. Only this module chooses between the
methods for independent rows and the methods for groups.

With few groups, or a few large ones, a percentile interval is too narrow. So we take more extreme
percentiles, which widens the interval as Student's t widens a normal one. A score near 0 or 1 may
also depend on unusual groups that the test set lacks, which no resample can show. So we extend the
interval to contain a normal interval of logit(score), mapped back to scores.

`scipy.special` is slow to import and only groups need it, so it is imported inside the functions.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy import sparse

from textclf_torch._core.copies import draws_by_key, first_copies
from textclf_torch._core.formatting import count_of
from textclf_torch._core.groups_and_times import group_numbers
from textclf_torch.evaluation.bootstrap import (
    bootstrap_totals,
    f_interval_from_hits,
    independent_counts,
    interval_over_rows,
    label_f_intervals,
    resampled_scores,
)
from textclf_torch.evaluation.coverage import apply_min_confidence, confidence_levels, confidence_of
from textclf_torch.evaluation.encoding import Encoded, pad_unseen
from textclf_torch.evaluation.intervals import Bootstrap, Interval, wilson
from textclf_torch.evaluation.outcomes import (
    RIGHT_COLUMN,
    ROWS_COLUMN,
    OutcomeCounts,
    as_counts,
    indicators,
    label_columns,
    row_outcomes,
)
from textclf_torch.evaluation.probabilities import RejectionScores, hits_at_k
from textclf_torch.evaluation.results import ClassScores, Evaluation
from textclf_torch.evaluation.scores import ConfusionCounts, f_score
from textclf_torch.evaluation.significance import McNemar, mcnemar, permutation_p

# Intervals from fewer groups than this get a warning.
_FEW_GROUPS = 10
# The design effect is the factor by which correlated rows raise the variance of a score. Most test
# sets have a few copies. Up to this design effect, a 95% interval that ignores them still covers
# 94.4%, so we treat the rows as independent and keep the exact tests.
_NEGLIGIBLE_DESIGN_EFFECT = 1.05
_STREAM_BUCKETS = 16_384


@dataclass(frozen=True, eq=False)
class Units:
    """Divides test rows into independent units. `numbers[i]` is the unit of row i, from 0.

    `n_seeds` is above 1 if the scores are means over that many runs. A unit then stands for its
    rows in all of the runs.
    """

    numbers: np.ndarray
    kind: Literal["rows", "groups", "copies"]
    n_seeds: int = 1

    @classmethod
    def of(cls, n_rows: int, groups: Any = None, copies: np.ndarray | None = None) -> "Units":
        """Return the units of `n_rows` test rows. By default, each row is its own unit.

        `groups` has a value for each row, such as its author, or is a `Units` to return as it is.
        `copies` has a key for each row, which the copies of a text share. Sets of copies become the
        units only if that lowers `effective_number` by a factor of over 1.05. We never link rows by
        both group and text, because a text such as "thanks" would join all authors into one unit.
        """
        if isinstance(groups, Units):
            return groups
        units = cls(np.arange(n_rows), "rows")
        if groups is not None:
            units = cls(group_numbers(groups, n_rows), "groups")
        if copies is not None:
            by_text = cls(_renumbered(first_copies(copies)), "copies")
            if units.effective_number > _NEGLIGIBLE_DESIGN_EFFECT * by_text.effective_number:
                return by_text
        return units

    @classmethod
    def of_numbers(cls, n_rows: int, groups: np.ndarray | None) -> "Units":
        """Return the units of rows whose groups are given as integers, or None for no groups."""
        return cls.of(n_rows) if groups is None else cls(_renumbered(groups), "groups")

    @classmethod
    def over_seeds(cls, sizes: np.ndarray, n_seeds: int) -> "Units":
        """Return the units of a mean over seeds. Unit i has at most `sizes[i]` rows in any run."""
        numbers = np.repeat(np.arange(len(sizes)), sizes)
        return cls(numbers, "groups" if sizes.max() > 1 else "rows", n_seeds)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def are_rows(self) -> bool:
        return self.kind == "rows"

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of rows in each unit."""
        return np.bincount(self.numbers)

    @property
    def effective_number(self) -> float:
        """The number of equally large units that would give as much evidence as these do."""
        return _effective_number(self.sizes)

    @property
    def n_groups(self) -> int | None:
        """The number of units, or None if they are single rows tested under a single seed."""
        return None if self._are_single_predictions else len(self)

    @property
    def notes(self) -> list[str]:
        """The sentences that tell the user what was resampled, if that was not single rows."""
        if self.kind == "groups":
            groups = count_of(len(self), "group")
            note = f"Intervals and tests treat each group as one unit: {groups}."
            return [note + _too_few_note(self.sizes)]
        return [_copies_note(self.sizes)] if self.kind == "copies" else []

    def take(self, rows: np.ndarray) -> "Units":
        """Return the units of some of the rows, which are given by indices or by a mask."""
        return replace(self, numbers=_renumbered(self.numbers[rows]))

    def first_of_each(self, rows: np.ndarray) -> np.ndarray:
        """Return the row indices in `rows`, in order, keeping only the first of each unit."""
        firsts = np.unique(self.numbers[rows], return_index=True)[1]
        return rows[np.sort(firsts)]

    def sum(self, values: Any, rows: Any = slice(None)) -> Any:
        """Sum an array or a sparse matrix over the rows of each unit, along its first axis.

        If `values` covers only some of the test rows, `rows` gives their indices.
        """
        return values if self.are_rows else self._members[:, rows] @ values

    def percentile_level(self, confidence: float) -> float:
        """Return the level at which a percentile interval really has the coverage `confidence`.

        For groups it is above `confidence`: see `_widened_level`.
        """
        return confidence if self.are_rows else _widened_level(confidence, self.sizes)

    def proportion_interval(
        self, hits: np.ndarray, trials: np.ndarray, confidence: float, repeats: np.ndarray | int = 1
    ) -> Interval:
        """Return the interval of sum(hits) / sum(trials).

        There are `repeats[i]` units that each have `hits[i]` hits in `trials[i]` trials.
        """
        if self.are_rows:
            return wilson(int((hits * repeats).sum()), int((trials * repeats).sum()), confidence)
        return _grouped_proportion_interval(
            hits.repeat(repeats), trials.repeat(repeats), confidence
        )

    def score_interval(
        self,
        key: str,
        score: float,
        resampled: np.ndarray,
        counts: ConfusionCounts,
        confidence: float,
        sizes: np.ndarray | None = None,
        repeats: np.ndarray | int = 1,
    ) -> Interval:
        """Return the interval of the score named `key`, from its values in resamples of the units.

        `counts` come from `independent_counts`. If the score covers only some rows, such as a
        slice's, `sizes` gives each unit's number of those rows, with `repeats` as in
        `proportion_interval`.
        """
        if self.are_rows:
            return interval_over_rows(key, score, resampled, counts, confidence)
        sizes = self.sizes if sizes is None else sizes.repeat(repeats)
        return _grouped_score_interval(key, score, resampled, counts, sizes, confidence)

    def label_f1_interval(
        self, label: int, outcomes: sparse.csr_array, resampled: np.ndarray, bootstrap: Bootstrap
    ) -> Interval:
        """Return the interval of one label's F1, given the summed `outcomes` of each unit.

        `resampled` has the F1 of each resample, and only groups use it. Independent rows are
        resampled by `label_f_intervals`, so that their interval equals the one from `evaluate`.
        """
        counts = as_counts(outcomes.sum(axis=0))
        if self.are_rows:
            return label_f_intervals(counts, 1.0, bootstrap)[label]["f1"]
        hits, predicted, support = outcomes[:, label_columns(label)].toarray().T
        f1 = float(f_score(hits.sum(), predicted.sum(), support.sum(), 1.0))
        sizes = predicted + support
        return _grouped_score_interval("f1", f1, resampled, counts, sizes, bootstrap.confidence)

    def row_resamples(self, bootstrap: Bootstrap) -> int:
        """Return the number of resamples for an evaluation that treats the rows as independent.

        It is 0 if the rows are grouped, because `with_intervals` will replace those intervals.
        """
        return bootstrap.resamples if self.are_rows else 0

    def with_intervals(
        self,
        by_row: Evaluation,
        encoded: Encoded,
        probabilities: np.ndarray | None,
        min_confidence: float | None,
        bootstrap: Bootstrap,
    ) -> Evaluation:
        """Recompute the intervals of `by_row`, which assumed independent rows, over these units."""
        if self.are_rows:
            return by_row
        totals = _GroupTotals(len(self), min_confidence)
        totals.add(self.numbers, encoded, probabilities)
        return totals.with_intervals(by_row, bootstrap, self.notes)

    def has_exact_test(self, metric: str) -> bool:
        """Return whether McNemar's exact test decides `metric`, so no random swaps are needed."""
        return metric == "accuracy" and self._are_single_predictions

    def test_name(self, metric: str) -> str:
        if self.n_seeds > 1:
            return "paired permutation test of the means over seeds"
        if not self.are_rows:
            return "paired permutation test of whole groups"
        return "McNemar's exact test" if metric == "accuracy" else "paired permutation test"

    def mcnemar(self, only_a: int, only_b: int) -> McNemar | None:
        """Return McNemar's test of two systems, or None if the rows are not independent."""
        return mcnemar(only_a, only_b) if self._are_single_predictions else None

    def paired_p(
        self, a: sparse.csr_array, b: sparse.csr_array, metric: str, bootstrap: Bootstrap
    ) -> float:
        """Return the two-sided p-value of a difference in `metric`. `test_name` names the test.

        `a` and `b` hold the two systems' summed outcomes for each unit.
        """
        if not self.has_exact_test(metric):
            return permutation_p(a, b, metric, bootstrap, self.n_seeds)
        gains = (a[:, [RIGHT_COLUMN]] - b[:, [RIGHT_COLUMN]]).data
        return mcnemar(int((gains > 0).sum()), int((gains < 0).sum())).exact_p

    @property
    def _are_single_predictions(self) -> bool:
        return self.are_rows and self.n_seeds == 1

    @cached_property
    def _members(self) -> sparse.csc_array:
        """A 0/1 matrix of shape (units, rows) that says which rows belong to each unit."""
        return indicators(self.numbers, len(self)).T


class StreamedCopies:
    """Treats the copies of a text as one unit, for a test set that is streamed in batches.

    To keep memory constant, each row is assigned to one of 16,384 buckets by a hash of its text.
    All copies of a text share a bucket, so the buckets can be resampled as independent groups.
    """

    def __init__(self, min_confidence: float | None) -> None:
        self._totals = _GroupTotals(_STREAM_BUCKETS, min_confidence)
        self._random = np.random.default_rng(0)

    def add(self, keys: np.ndarray, encoded: Encoded, probabilities: np.ndarray) -> np.ndarray:
        """Add a batch of rows, and return each row's bucket. Copies of a text have equal `keys`."""
        draws = draws_by_key(keys, 0, self._random.random(len(keys)))
        buckets = (draws * _STREAM_BUCKETS).astype(np.int64)
        self._totals.add(buckets, encoded, probabilities)
        return buckets

    def with_intervals(self, by_row: Evaluation, bootstrap: Bootstrap) -> Evaluation:
        """Recompute the intervals of `by_row` over the buckets, unless copies are negligible."""
        sizes = self._totals.sizes
        # The design effect is the mean size of a row's bucket, minus the number of unrelated rows
        # that share the bucket by chance.
        mean_size = np.square(sizes, dtype=float).sum() / by_row.rows
        if mean_size - by_row.rows / _STREAM_BUCKETS <= _NEGLIGIBLE_DESIGN_EFFECT:
            return by_row
        return self._totals.with_intervals(by_row, bootstrap, [_copies_note(sizes)])


class _GroupTotals:
    """Sums the test rows' outcomes by group, batch by batch, to compute intervals over groups."""

    def __init__(self, n_groups: int, min_confidence: float | None) -> None:
        self.sizes = np.zeros(n_groups, np.int64)
        self._min_confidence = min_confidence
        self._outcomes = sparse.csr_array((n_groups, 0), dtype=np.int64)
        # Each group's hits and trials, shape (groups, 2), for scores that need probabilities.
        # A key is a name such as "precision_at_3", or a level of confidence in the coverage table.
        self._proportions: dict[str | float, np.ndarray] = {}

    def add(self, groups: np.ndarray, encoded: Encoded, probabilities: np.ndarray | None) -> None:
        """Add a batch of rows. `groups` has the number of each row's group."""
        gold, predicted, names = encoded
        members = indicators(groups, len(self.sizes)).T.tocsr()
        self.sizes += np.diff(members.indptr)

        def count(key: str | float, hits: np.ndarray, trials: np.ndarray) -> None:
            sums = members @ np.c_[hits, trials].astype(np.int64)
            self._proportions[key] = self._proportions.get(key, 0) + sums

        if probabilities is not None:
            if gold.ndim == 2:
                for key, (hits, k) in hits_at_k(gold, probabilities).items():
                    count(key, hits, np.full(len(hits), k))
            padded = pad_unseen(probabilities, len(names)).astype(np.float64)
            confidences = confidence_of(predicted, padded)
            right = (gold == predicted).reshape(len(gold), -1).all(1)
            for level in confidence_levels(self._min_confidence):
                count(level, right & (confidences >= level), confidences >= level)
            predicted = apply_min_confidence(predicted, padded, self._min_confidence)
        sums = members @ row_outcomes(gold, predicted, len(names))
        self._outcomes.resize(sums.shape)  # A batch may bring new labels.
        self._outcomes = self._outcomes + sums

    def with_intervals(
        self, by_row: Evaluation, bootstrap: Bootstrap, notes: list[str]
    ) -> Evaluation:
        """Return `by_row` with every interval recomputed over the groups, and `notes` added."""
        filled = np.flatnonzero(self.sizes)
        level = bootstrap.confidence
        sums = self._outcomes[filled]
        columns = sums.tocsc()
        counts = independent_counts(sums)
        proportions = {
            key: _grouped_proportion_interval(totals[filled, 0], totals[filled, 1], level)
            for key, totals in self._proportions.items()
        }

        intervals = {}
        if bootstrap.resamples:
            resampled = resampled_scores(_counted(sums, bootstrap), bootstrap, by_row.beta)
            for key, score in by_row.scores.items():
                if key in proportions:
                    intervals[key] = proportions[key]
                else:
                    intervals[key] = _grouped_score_interval(
                        key, score, resampled[key], counts, self.sizes[filled], level, by_row.beta
                    )

        per_class = []
        n_rare = 0
        for label, scores in enumerate(by_row.per_class):
            table = columns[:, label_columns(label)].toarray()
            per_class.append(_with_label_intervals(scores, table, counts, by_row.beta, bootstrap))
            if 0 < np.count_nonzero(table[:, 2]) < _FEW_GROUPS:
                n_rare += 1
        notes = [*by_row.notes, *notes]
        if n_rare:
            notes.append(
                f"Labels in fewer than {_FEW_GROUPS} test groups: {n_rare:,}. "
                "The intervals of their F scores are only approximate."
            )

        areas = by_row.probabilities
        if areas:
            coverage = {
                entry.min_confidence: entry._replace(interval=proportions[entry.min_confidence])
                for entry in areas.coverage
            }
            answered = areas.answered and coverage[areas.answered.min_confidence]
            areas = replace(areas, coverage=list(coverage.values()), answered=answered)
        rejection = by_row.out_of_scope
        if rejection:
            label = by_row.names.index(rejection.label)
            rejection = _with_rejection_intervals(rejection, label, columns, level)
        return replace(
            by_row,
            out_of_scope=rejection,
            bootstrap=bootstrap,
            intervals=intervals,
            per_class=per_class,
            probabilities=areas,
            notes=notes,
            groups=len(filled),
        )


def _with_label_intervals(
    scores: ClassScores, table: np.ndarray, counts: ConfusionCounts, beta: float, draws: Bootstrap
) -> ClassScores:
    """Return one label's scores with intervals over groups.

    `table` has a row for each group, with the label's true positives, predictions and support.
    """
    hits, predicted, support = table.T
    level = draws.confidence
    intervals = {
        "precision": _grouped_proportion_interval(hits, predicted, level),
        "recall": _grouped_proportion_interval(hits, support, level),
    }
    if draws.resamples:
        totals = np.concatenate(list(bootstrap_totals(_counted(table, draws), draws))).T
        for key, score, weight in ("f1", scores.f1, 1.0), ("fbeta", scores.fbeta, beta):
            resampled = f_score(totals[0], totals[1], totals[2], weight)
            interval = _grouped_score_interval(
                key, score, resampled, counts, predicted + support, level
            )
            if score in (0, 1):
                # For such a score, `interval` is Wilson's interval of the label's Jaccard index.
                extra, missed = scores.predicted - scores.hits, scores.support - scores.hits
                interval = f_interval_from_hits(interval, extra, missed, weight)
            intervals[key] = interval
    return replace(scores, intervals=intervals)


def _with_rejection_intervals(
    scores: RejectionScores, label: int, outcomes: sparse.csc_array, confidence: float
) -> RejectionScores:
    """Return the scores of the out-of-scope `label` with intervals, from each group's outcomes."""
    wanted = [ROWS_COLUMN, RIGHT_COLUMN, *label_columns(label)]
    rows, right, rejected, _, outside = outcomes[:, wanted].toarray().T
    rates = {"in_scope_accuracy": (right - rejected, rows - outside), "recall": (rejected, outside)}
    intervals = {
        key: _grouped_proportion_interval(*rates[key], confidence) for key in scores.intervals
    }
    return scores._replace(intervals=intervals)


def _grouped_score_interval(
    key: str,
    score: float,
    resampled: np.ndarray,
    counts: ConfusionCounts,
    sizes: np.ndarray,
    confidence: float,
    beta: float = 1.0,
) -> Interval:
    """Return the interval of a score, from its `resampled` values over groups of these `sizes`.

    The result covers both the bootstrap interval and a normal interval of the score's log-odds.
    Both are widened to allow for a small number of groups.
    """
    from scipy.special import expit, logit, ndtri

    if not 0 < score < 1:
        # Every resample has this score too, so percentiles would give an interval of no width.
        n = _effective_number(sizes)
        return Interval(*map(float, wilson(score * n, n, confidence)))
    level = _widened_level(confidence, sizes)
    low, high = interval_over_rows(key, score, resampled, counts, level, beta)
    half = ndtri((1 + level) / 2) * max(resampled.std(), 1e-300) / (score * (1 - score))
    lower, upper = expit(logit(score) + np.array([-half, half])).tolist()
    return Interval(min(low, lower), max(high, upper))


def _grouped_proportion_interval(
    hits: np.ndarray, trials: np.ndarray, confidence: float
) -> Interval:
    """Return the interval of sum(hits) / sum(trials), where the arrays have each group's counts.

    It is the Clopper-Pearson interval for the number of independent trials that would give the
    proportion the same variance as these groups do.
    """
    from scipy.special import betaincinv, ndtri, stdtrit

    total = int(trials.sum())
    if not total:
        return Interval(0.0, 1.0)
    share = hits.sum() / total
    n_trials = n_groups = _effective_number(trials)
    if 0 < share < 1 and n_groups >= 2:
        variance = np.square(hits - share * trials).sum() / total**2 * n_groups / (n_groups - 1)
        top = (1 + confidence) / 2
        n_trials = min(total, share * (1 - share) / max(variance, 1e-300))
        n_trials = max(n_groups, n_trials * (ndtri(top) / stdtrit(n_groups - 1, top)) ** 2)
    right, wrong = share * n_trials, (1 - share) * n_trials
    tail = (1 - confidence) / 2
    low = betaincinv(right, wrong + 1, tail) if right else 0
    high = betaincinv(right + 1, wrong, 1 - tail) if wrong else 1
    return Interval(float(low), float(high))


def _widened_level(confidence: float, sizes: np.ndarray) -> float:
    """Return the confidence level that makes a normal interval as wide as Student's t interval.

    For G effective groups, the normal quantile of that level is sqrt(G / (G - 1)) * t(G - 1).
    """
    from scipy.special import ndtr, stdtrit

    n = max(_effective_number(sizes), 2)
    level = 2 * ndtr(np.sqrt(n / (n - 1)) * stdtrit(n - 1, (1 + confidence) / 2)) - 1
    return min(float(level), 1 - 1e-15)  # With two groups it rounds to 1, which has no quantile.


def _effective_number(sizes: np.ndarray) -> float:
    """Return Kish's (sum n)^2 / sum n^2: the equivalent number of groups of equal size."""
    return float(sizes.sum()) ** 2 / float(np.square(sizes, dtype=np.float64).sum() or 1)


def _renumbered(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _counted(sums: np.ndarray | sparse.csr_array, bootstrap: Bootstrap) -> OutcomeCounts:
    return OutcomeCounts(bootstrap.seed).add(sparse.csr_array(sums))


def _copies_note(sizes: np.ndarray) -> str:
    return (
        "Many test rows are copies or near-copies of each other, so intervals and tests treat the "
        f"copies of a text as one unit.{_too_few_note(sizes)}"
    )


def _too_few_note(sizes: np.ndarray) -> str:
    effective = _effective_number(sizes)
    if effective >= _FEW_GROUPS:
        return ""
    return (
        f" These units give only as much evidence as {effective:.1f} groups of equal size, which "
        "is too few to trust the intervals."
    )
