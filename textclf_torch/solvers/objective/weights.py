"""The row weights s_i of the objective: sample weights, class weights and resampling."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from textclf_torch._core.labels import LabelSet, indicator
from textclf_torch.errors import InputError


@dataclass(frozen=True, eq=False)
class ClassWeights:
    """A weight for the rows with each label and, one versus the rest, for those without; (k,)."""

    inside: np.ndarray
    outside: np.ndarray | None
    # S: the sum of all row weights, which is the same for every label.
    total: float
    # The sample weight of each label's rows.
    support: np.ndarray

    @classmethod
    def of(
        cls,
        setting: str | Mapping[Any, float] | None,
        labels: LabelSet,
        support: np.ndarray,
        total: float,
        *,
        one_vs_rest: bool,
    ) -> "ClassWeights":
        """`support` is the sample weight of each label's rows, and `total` that of all rows."""
        inside = np.ones(len(labels))
        if setting is None:
            return cls(inside, None, total, support)
        if isinstance(setting, Mapping):
            for label, weight in setting.items():
                inside[labels.index(label, "`class_weight`")] = weight
        else:
            rest = total - support if one_vs_rest else total / np.count_nonzero(support)
            np.divide(rest, support, out=inside, where=(support > 0) & (rest > 0))
        if not one_vs_rest:
            return cls(inside, None, float(inside @ support), support)
        outside = total / (inside * support + total - support)
        return cls(inside * outside, outside, total, support)

    @property
    def label_shares(self) -> np.ndarray:
        """The share of S that lies on each label's rows."""
        return self.inside * self.support / self.total

    def rows(self, targets: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
        """Return s_i: (n, 1), or (n, k) where each label has weights of its own."""
        if self.outside is not None:
            members = indicator(targets, len(self.inside))
            return np.where(members, self.inside, self.outside) * sample_weight[:, None]
        return (sample_weight if targets.ndim == 2 else self.inside[targets] * sample_weight)[
            :, None
        ]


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
