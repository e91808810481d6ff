"""Intervals for test rows that come in groups, which are then the independent units.

With few groups, or a few large ones, a percentile interval is too narrow. So its level is raised
until it is as wide as Student's t would make it, for the effective number of groups. Near 0 or 1,
percentiles also ignore rare groups that the test set lacks, so a log-odds interval is added.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import betaincinv, expit, logit, ndtr, ndtri, stdtrit

from textclf_torch._core.formatting import count_of
from textclf_torch._core.groups import group_numbers
from textclf_torch.evaluation import macro, resampling
from textclf_torch.evaluation.coverage import Coverage, apply_min_confidence, confidence_of
from textclf_torch.evaluation.intervals import Bootstrap, Interval, wilson
from textclf_torch.evaluation.outcomes import OutcomeCounts, as_counts, indicators, outcomes
from textclf_torch.evaluation.results import ClassScores, Evaluation
from textclf_torch.evaluation.scores import ConfusionCounts, f_score, overall_scores

_FEW_GROUPS = 10


class RowGroups:
    """The groups of the test rows. `members` is a (groups, rows) 0/1 matrix."""

    def __init__(self, groups: Any, n_rows: int) -> None:
        numbers = group_numbers(groups, n_rows)
        self.sizes = np.bincount(numbers)
        self.members = indicators(numbers, len(self.sizes)).T.tocsr()

    def __len__(self) -> int:
        return len(self.sizes)

    def note(self) -> str:
        note = f"Intervals and tests treat each group as one unit: {count_of(len(self), 'group')}."
        if (effective := effective_groups(self.sizes)) < _FEW_GROUPS:
            note += f" They amount to {effective:.1f} groups of equal size, which is too few "
            note += "to trust the intervals."
        return note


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
) -> Interval:
    """Return the span of the bootstrap interval and a normal interval of log-odds, both widened."""
    if not 0 < score < 1:
        # Every resample has this score too, so percentiles would give an interval of no width.
        n = effective_groups(sizes)
        return Interval(*map(float, wilson(score * n, n, level)))
    level = widened_level(level, sizes)
    low, high = resampling.interval(key, score, resampled, counts, level)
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


def with_group_intervals(
    plain: Evaluation,
    gold: np.ndarray,
    predicted: np.ndarray,
    probabilities: np.ndarray | None,
    groups: Any,
    bootstrap: Bootstrap,
) -> Evaluation:
    """Return `plain` with every interval made from groups. `probabilities` is (n, n_labels)."""
    grouped, n_labels = RowGroups(groups, plain.rows), len(plain.per_class)
    areas, served = plain.probabilities, predicted
    if areas and areas.answered and probabilities is not None:
        served = apply_min_confidence(
            predicted, probabilities.astype(np.float64), areas.answered.min_confidence
        )
    sums = grouped.members @ outcomes(indicators(gold, n_labels), indicators(served, n_labels))
    chunks = [overall_scores(as_counts(part), plain.beta) for part in _resampled(sums, bootstrap)]
    values = {key: np.concatenate([one[key] for one in chunks]) for key in (chunks or [{}])[0]}
    level, columns, counts = bootstrap.confidence, sums.tocsc(), macro.independent_counts(sums)
    tables = [columns[:, 2 + 3 * label : 5 + 3 * label].toarray() for label in range(n_labels)]
    per_class = [
        _label_intervals(one, table, counts, plain.beta, bootstrap)
        for one, table in zip(plain.per_class, tables, strict=True)
    ]
    notes = [*plain.notes, grouped.note()]
    if rare := sum(0 < np.count_nonzero(table[:, 2]) < _FEW_GROUPS for table in tables):
        notes.append(
            f"Labels in fewer than {_FEW_GROUPS} test groups: {rare:,}. "
            "Their F intervals are rough."
        )
    if areas and probabilities is not None:
        confidences = confidence_of(predicted, probabilities).astype(np.float64)
        right = (gold == predicted).reshape(len(gold), -1).all(1)

        def regrouped(one: Coverage) -> Coverage:
            answered = (confidences >= one.min_confidence).astype(np.int64)
            counts = grouped.members @ (answered * right), grouped.members @ answered
            return one._replace(interval=proportion_interval(*counts, bootstrap.confidence))

        areas = replace(areas, coverage=list(map(regrouped, areas.coverage)))
    if rejection := plain.out_of_scope:
        outside = gold == plain.names.index(rejection.label)
        rates = {"in_scope_accuracy": ~outside, "recall": outside}
        hits, trials = grouped.members.multiply(gold == served), grouped.members
        intervals = {
            key: proportion_interval(hits @ rates[key], trials @ rates[key], level)
            for key in rejection.intervals
        }
        rejection = rejection._replace(intervals=intervals)
    return replace(
        plain,
        out_of_scope=rejection,
        bootstrap=bootstrap,
        intervals={
            key: score_interval(key, plain.scores[key], values[key], counts, grouped.sizes, level)
            for key in values
        },
        per_class=per_class,
        probabilities=areas,
        notes=notes,
        groups=len(grouped),
    )


def _resampled(sums: Any, bootstrap: Bootstrap) -> Any:
    counted = OutcomeCounts(bootstrap.seed).add(sparse.csr_array(sums))
    return resampling.bootstrap_totals(counted, bootstrap)


def _label_intervals(
    scores: ClassScores, table: np.ndarray, counts: ConfusionCounts, beta: float, draws: Bootstrap
) -> ClassScores:
    """Replace one label's intervals. `table` has each group's hits, predictions and support."""
    hits, predicted, support = table.T
    intervals = {
        "precision": proportion_interval(hits, predicted, draws.confidence),
        "recall": proportion_interval(hits, support, draws.confidence),
    }
    if draws.resamples:
        totals = np.concatenate(list(_resampled(table, draws))).T
        sizes = predicted + support
        for key, weight in ("f1", 1.0), ("fbeta", beta):
            score, values = getattr(scores, key), f_score(totals[0], totals[1], totals[2], weight)
            intervals[key] = score_interval(key, score, values, counts, sizes, draws.confidence)
    return replace(scores, intervals=intervals)
