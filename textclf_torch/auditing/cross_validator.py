"""The cross-validation that the audit's checks share, and scores with confidence intervals."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from textclf_torch._core.copies import first_copies
from textclf_torch.data.splits import Split
from textclf_torch.evaluation.intervals import Interval, wilson
from textclf_torch.model.model import Model
from textclf_torch.settings.fit import FitSettings
from textclf_torch.training.fit import fit
from textclf_torch.training.out_of_fold import Fold, out_of_fold, splits_of
from textclf_torch.training.rows import LabelledRows

# A class with fewer rows is too small to learn, or to judge.
FEW_ROWS = 10
# The checks need only one or two digits of each probability.
LOOSE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class CrossValidator:
    """Splits rows into folds, and fits a model on each. `confidence` is every interval's level."""

    settings: FitSettings
    n_folds: int = 5
    seed: int = 0
    stratified: bool = True
    confidence: float = 0.95

    def splits(self, rows: LabelledRows, shift: int = 0) -> list[Split]:
        """Return the folds. `shift` is added to the seed, to get different ones."""
        n_folds, seed = min(self.n_folds, len(rows)), self.seed + shift
        return splits_of(rows, self.settings, n_folds, seed, self.stratified)

    def covering_splits(self, rows: LabelledRows, shift: int = 0) -> list[Split]:
        """Return folds that hold every row out once.

        Splits by time never hold out the earliest rows, so those get folds that ignore time.
        Texts that several groups share get folds that ignore the groups too.
        """
        keys, left = rows.copy_keys(self.settings), np.ones(len(rows), bool)
        firsts = np.arange(len(rows)) if keys is None else first_copies(keys)
        splits, timeless = [], replace(rows, times=None)
        for variant in rows, timeless, replace(timeless, groups=None):
            for train, held in self.splits(variant, shift) if left.any() else ():
                covered = left & np.isin(firsts, firsts[held])
                covered[train] = False
                if covered.any():
                    splits.append(Split(train, np.flatnonzero(covered)))
                    left &= ~covered
        return splits

    def fit(self, rows: LabelledRows) -> Model:
        if self.settings.patience is None:
            return fit(self.settings, rows)
        # Early stopping uses a tenth of these rows, and never the fold that will be scored.
        train, held = splits_of(rows, self.settings, min(10, len(rows)), self.seed)[-1]
        return fit(self.settings, rows.take(train), rows.take(held))

    def folds(self, rows: LabelledRows, splits: list[Split], purpose: str) -> Iterator[Fold[Model]]:
        return out_of_fold(rows, splits, self.fit, purpose, self.settings.verbose)

    def probabilities(self, rows: LabelledRows, purpose: str) -> np.ndarray:
        """Return each row's out-of-fold probabilities, shape (rows, labels)."""
        probabilities, splits = np.zeros((len(rows), len(rows.labels))), self.covering_splits(rows)
        for fold in self.folds(rows, splits, purpose):
            probabilities[fold.split.held] = fold.fitted.probabilities(fold.held.inputs)
        return probabilities


class Estimate(NamedTuple):
    value: float
    interval: Interval


class Outcomes(NamedTuple):
    """Weighted totals for each row or group. sum(hits) / sum(sizes) is accuracy or micro-F1."""

    hits: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(
        cls,
        targets: np.ndarray,
        decided: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray | None = None,
    ) -> "Outcomes":
        if targets.ndim == 1:
            parts = targets == decided, np.ones(len(targets))
        else:
            given = decided > 0
            parts = (targets & given).sum(1), (targets.sum(1) + given.sum(1)) / 2
        if groups is None:
            return cls(*(weights * part for part in parts))
        units = np.unique(groups, return_inverse=True)[1]
        return cls(*(np.bincount(units, weights * part) for part in parts))

    @classmethod
    def of_rows(cls, rows: LabelledRows, decided: np.ndarray) -> "Outcomes":
        return cls.of(rows.targets, decided, rows.weights, rows.groups)

    @property
    def score(self) -> float:
        return float(self.hits.sum() / (self.sizes.sum() or 1))

    @property
    def influence(self) -> np.ndarray:
        """Each row's effect on the score. The squares sum to its variance (delta method)."""
        return (self.hits - self.score * self.sizes) / (self.sizes.sum() or 1)

    def estimate(self, confidence: float) -> Estimate:
        """Return the score, with Wilson's interval at the effective sample size."""
        score, variance = self.score, float((self.influence**2).sum())
        trials = round(score * (1 - score) / variance) if variance > 1e-15 else len(self.hits)
        low, high = wilson(round(score * trials), trials, confidence)
        return Estimate(score, Interval(min(low, score), max(high, score)))


def is_held_out(splits: Sequence[Split], n_rows: int) -> np.ndarray:
    """Return whether each row is held out in some split."""
    return np.bincount(np.concatenate([split.held for split in splits]), minlength=n_rows) > 0


def class_sizes(targets: np.ndarray, n_labels: int) -> np.ndarray:
    return targets.sum(0) if targets.ndim == 2 else np.bincount(targets, minlength=n_labels)


def break_even(targets: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the one threshold at which as many labels are predicted as the rows have."""
    n_labels = max(int(targets.sum()), 1)
    return float(np.partition(probabilities, -n_labels, axis=None)[-n_labels])


def likeliest(targets: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return each row's likeliest class or, for several labels, those that reach `break_even`."""
    if targets.ndim == 1:
        return probabilities.argmax(1)
    return probabilities >= break_even(targets, probabilities)
