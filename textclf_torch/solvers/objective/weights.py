"""Computes the objective's row weights s_i from sample weights, class weights and resampling."""

from dataclasses import dataclass

import numpy as np

from textclf_torch._core.labels import indicator
from textclf_torch.errors import InputError


@dataclass(frozen=True, eq=False)
class ClassWeights:
    """Per label, the weight of rows that have it and, under one-vs-rest, of rows that lack it."""

    positive: np.ndarray
    negative: np.ndarray | None
    # S: the sum of all row weights, which is the same for every label.
    total: float
    # The summed sample weight of each label's rows, (k,) like the other arrays.
    support: np.ndarray

    @property
    def label_shares(self) -> np.ndarray:
        """The fraction of S that belongs to each label's rows."""
        return self.positive * self.support / self.total

    def rows(self, targets: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
        """Return s_i: (n, 1), or (n, k) where each label has weights of its own."""
        if self.negative is not None:
            has_label = indicator(targets, len(self.positive))
            return np.where(has_label, self.positive, self.negative) * sample_weight[:, None]
        weights = sample_weight if targets.ndim == 2 else self.positive[targets] * sample_weight
        return weights[:, None]


def label_support(targets: np.ndarray, sample_weight: np.ndarray, n_labels: int) -> np.ndarray:
    """Return the summed sample weight of each label's rows, (k,)."""
    if targets.ndim == 2:
        rows, targets = targets.nonzero()
        sample_weight = sample_weight[rows]
    return np.bincount(targets, sample_weight, n_labels)


def resampling_counts(targets: np.ndarray, how: str, seed: int) -> np.ndarray:
    """Return how often each row is drawn, (n,), so that all classes end up the same size.

    `over` adds repeats up to the largest class; `under` draws down to the smallest. Used as row
    weights, the counts give the objective of the resampled set without copying a row.
    """
    if targets.ndim == 2:
        raise InputError('`resample` needs one label a row. Try `class_weight="balanced"`.')
    random = np.random.default_rng(seed)
    classes = [np.flatnonzero(targets == label) for label in np.unique(targets)]
    size = (max if how == "over" else min)(len(rows) for rows in classes)
    drawn = [np.resize(random.permutation(rows), size) for rows in classes]
    return np.bincount(np.concatenate(drawn), minlength=len(targets))
