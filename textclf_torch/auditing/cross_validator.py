"""Cross-validate for the audit: out-of-fold probabilities, scores and the learning curve.

The audit's checks need a prediction for each training row from a model that was not trained on it.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean
from typing import Literal, NamedTuple

import numpy as np

from textclf_torch._core.copies import first_copies
from textclf_torch.data.splits import Split
from textclf_torch.errors import InputError
from textclf_torch.evaluation.intervals import Interval, wilson
from textclf_torch.evaluation.units import Units
from textclf_torch.model.model import Model
from textclf_torch.settings.fit import FitSettings
from textclf_torch.training.fit import fit
from textclf_torch.training.out_of_fold import Fold, out_of_fold, scored_splits, splits_of
from textclf_torch.training.rows import LabelledRows

# A class with fewer rows than this is too small to learn, so its labels cannot be checked.
FEW_ROWS = 10
# The solver's tolerance in the audit's fits. The checks need only two digits of each probability.
LOOSE_TOLERANCE = 1e-3
# The learning curve trains on 1/8, 1/4, 1/2 and all of the rows, but never on under _MIN_ROWS.
_DIVISORS = (8, 4, 2, 1)
_MIN_ROWS = 10
# The curve uses only as many folds as it takes to hold out this many rows. Further folds would cost
# more fits, and hardly narrow the intervals.
_ENOUGH_HELD = 4000
# A gain in the score of at least this much makes more labels worth having.
_WORTH_HAVING = 0.01

Verdict = Literal["likely", "unlikely", "unclear"]


@dataclass(frozen=True)
class CrossValidator:
    """Splits rows into folds, and fits a model with `settings` on the training part of each.

    `confidence` is the level of all the audit's intervals.
    """

    settings: FitSettings
    n_folds: int = 5
    seed: int = 0
    stratified: bool = True
    confidence: float = 0.95

    def splits(self, rows: LabelledRows, shift: int = 0) -> list[Split]:
        """Return the folds' splits. `shift` is added to the seed, to get different folds."""
        n_folds = min(self.n_folds, len(rows))
        return splits_of(rows, self.settings, n_folds, self.seed + shift, self.stratified)

    def covering_splits(self, rows: LabelledRows, shift: int = 0) -> list[Split]:
        """Return splits in which every row is held out exactly once.

        The folds of `splits` may miss two kinds of row. Folds by time never hold out the earliest
        rows, so we add folds that ignore `rows.times`. Folds by group never hold out a text that
        has copies in several groups, so we then add folds that ignore `rows.groups` too.
        """
        keys = rows.copy_keys(self.settings)
        left = np.ones(len(rows), bool)
        firsts = np.arange(len(rows)) if keys is None else first_copies(keys)
        splits = []
        timeless = replace(rows, times=None)
        for variant in rows, timeless, replace(timeless, groups=None):
            if not left.any():
                break
            for train, held in self.splits(variant, shift):
                covered = left & np.isin(firsts, firsts[held])
                covered[train] = False
                if covered.any():
                    splits.append(Split(train, np.flatnonzero(covered)))
                    left &= ~covered
        return splits

    def fit(self, rows: LabelledRows) -> Model:
        if self.settings.patience is None:
            return fit(self.settings, rows)
        # Early stopping validates on a tenth of these training rows, never on the scored fold.
        train, held = splits_of(rows, self.settings, min(10, len(rows)), self.seed)[-1]
        return fit(self.settings, rows.take(train), rows.take(held))

    def folds(self, rows: LabelledRows, splits: list[Split], purpose: str) -> Iterator[Fold[Model]]:
        """Fit a model on each split in turn. `purpose` names the work in progress messages."""
        return out_of_fold(rows, splits, self.fit, purpose, self.settings.verbose)

    def probabilities(self, rows: LabelledRows, purpose: str) -> np.ndarray:
        """Return each row's out-of-fold probabilities, shape (rows, labels)."""
        probabilities = np.zeros((len(rows), len(rows.labels)))
        for fold in self.folds(rows, self.covering_splits(rows), purpose):
            probabilities[fold.split.held] = fold.fitted.probabilities(fold.held.inputs)
        return probabilities


class Estimate(NamedTuple):
    """An estimated `value` and its confidence interval."""

    value: float
    interval: Interval


class HitCounts(NamedTuple):
    """The numerator and denominator of a score, for each independent row or group of rows.

    The score is sum(hits) / sum(sizes), where a hit is a correctly predicted label. A single-label
    row has size 1, which gives accuracy. A multilabel row has size (true labels + predicted labels)
    / 2, which gives micro F1. Both counts are multiplied by the row's weight.
    """

    hits: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(
        cls, targets: np.ndarray, decided: np.ndarray, weights: np.ndarray, units: Units
    ) -> "HitCounts":
        """Count the hits of the `decided` labels, given as class indices or as a 0/1 matrix."""
        if targets.ndim == 1:
            hits = targets == decided
            sizes = np.ones(len(targets))
        else:
            given = decided > 0
            hits = (targets & given).sum(1)
            sizes = (targets.sum(1) + given.sum(1)) / 2
        return cls(units.sum(weights * hits), units.sum(weights * sizes))

    @classmethod
    def of_rows(cls, rows: LabelledRows, decided: np.ndarray) -> "HitCounts":
        return cls.of(rows.targets, decided, rows.weights, Units.of_numbers(len(rows), rows.groups))

    @property
    def score(self) -> float:
        return float(self.hits.sum() / (self.sizes.sum() or 1))

    @property
    def influence(self) -> np.ndarray:
        """Each unit's influence. By the delta method, sum(influence^2) is the score's variance."""
        return (self.hits - self.score * self.sizes) / (self.sizes.sum() or 1)

    def estimate(self, confidence: float) -> Estimate:
        """Return the score, with Wilson's interval at the effective sample size."""
        score = self.score
        variance = float((self.influence**2).sum())
        trials = round(score * (1 - score) / variance) if variance > 1e-15 else len(self.hits)
        low, high = wilson(round(score * trials), trials, confidence)
        return Estimate(score, Interval(min(low, score), max(high, score)))


def is_held_out(splits: Sequence[Split], n_rows: int) -> np.ndarray:
    """Return whether each row is held out in some split."""
    return np.bincount(np.concatenate([split.held for split in splits]), minlength=n_rows) > 0


def class_sizes(targets: np.ndarray, n_labels: int) -> np.ndarray:
    return targets.sum(0) if targets.ndim == 2 else np.bincount(targets, minlength=n_labels)


def break_even(targets: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the multilabel threshold that predicts as many 1s in all as `targets` holds.

    Micro precision equals micro recall at that threshold.
    """
    n_labels = max(int(targets.sum()), 1)
    return float(np.partition(probabilities, -n_labels, axis=None)[-n_labels])


def likeliest(targets: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return each row's likeliest class or, if multilabel, the labels that reach `break_even`."""
    if targets.ndim == 1:
        return probabilities.argmax(1)
    return probabilities >= break_even(targets, probabilities)


@dataclass(frozen=True)
class LearningCurve:
    """The held-out score against the number of training rows.

    Each of `points` is (training rows, score). `gain` is the score with all of the rows minus the
    score with half of them.
    """

    points: list[tuple[int, Estimate]]
    gain: Estimate

    @property
    def more_labels_pay(self) -> Verdict:
        """Whether labelling more rows is likely to raise the score, judging by `gain`."""
        if self.gain.interval.low > 0 and self.gain.value >= _WORTH_HAVING:
            return "likely"
        return "unlikely" if self.gain.interval.high < 2 * _WORTH_HAVING else "unclear"


def learning_curve(rows: LabelledRows, validator: CrossValidator) -> LearningCurve | None:
    """Score models that are fitted on 1/8, 1/4, 1/2 and all of each fold's training rows.

    Return None if there are too few rows to fit on half of them.
    """
    if len(rows) < 4 * _MIN_ROWS:
        return None
    splits = scored_splits(rows, validator.splits(rows))
    if rows.times is not None:
        splits = splits[::-1]  # The last split by time has the most training rows.
    if not splits:
        return None
    n_held = np.cumsum([len(split.held) for split in splits])
    splits = splits[: np.searchsorted(n_held, _ENOUGH_HELD) + 1]
    random = np.random.default_rng(validator.seed)
    shuffled = [Split(train[random.permutation(len(train))], held) for train, held in splits]
    sizes, by_divisor = {}, {}
    for divisor in _DIVISORS:
        parts = [Split(np.sort(train[: len(train) // divisor]), held) for train, held in shuffled]
        if min(len(part.train) for part in parts) < _MIN_ROWS:
            continue
        # On a small subset, `min_df` may leave no vocabulary. That point of the curve is skipped.
        with suppress(InputError):
            each = map(_hit_counts, validator.folds(rows, parts, "the learning curve"))
            by_divisor[divisor] = HitCounts(*map(np.concatenate, zip(*each, strict=True)))
            sizes[divisor] = round(fmean(len(part.train) for part in parts))
    if not by_divisor.keys() >= {1, 2}:
        return None
    points = [
        (sizes[divisor], hits.estimate(validator.confidence))
        for divisor, hits in by_divisor.items()
    ]
    return LearningCurve(points, _gain(by_divisor[2], by_divisor[1], validator.confidence))


def _hit_counts(fold: Fold[Model]) -> HitCounts:
    probabilities = fold.fitted.probabilities(fold.held.inputs)
    return HitCounts.of_rows(fold.held, likeliest(fold.held.targets, probabilities))


def _gain(before: HitCounts, after: HitCounts, confidence: float) -> Estimate:
    """Return the rise in the score from `before` to `after`, with a paired normal interval.

    The variance includes one imaginary row that improved and one that got worse. Without them, two
    models that agree on every row would get an interval of no width.
    """
    variance = ((after.influence - before.influence) ** 2).sum() + 2 / len(after.hits) ** 2
    gain = after.score - before.score
    half = NormalDist().inv_cdf((1 + confidence) / 2) * float(variance) ** 0.5
    return Estimate(gain, Interval(gain - half, gain + half))
