"""Labelled rows as `fit` takes them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from textclf_torch._core import copies
from textclf_torch._core.groups import group_numbers
from textclf_torch._core.labels import LabelSet, label_rows
from textclf_torch._core.times import time_numbers
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs


@dataclass(frozen=True, eq=False)
class LabelledRows:
    """Inputs, their targets as `labels` encodes them, and a weight for each row.

    `groups` and `times` are numbers. Splits keep each group together, and hold out later times.
    """

    inputs: Inputs
    labels: LabelSet
    targets: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None
    times: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        y: Any,
        sample_weight: Any = None,
        labels: LabelSet | None = None,
        *,
        groups: Any = None,
        times: Any = None,
    ) -> "LabelledRows":
        """Encode labels in any form, with `labels` or else with the classes found in `y`."""
        y = label_rows(y)
        labels = labels or LabelSet.of(y)
        if len(inputs) != len(y):
            raise InputError(f"There are {len(inputs):,} rows but {len(y):,} labels.")
        groups = None if groups is None else group_numbers(groups, len(y))
        times = None if times is None else time_numbers(times, len(y))
        weights = _as_weights(sample_weight, len(y))
        return cls(inputs, labels, labels.encode(y), weights, groups, times)

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def copy_keys(self) -> np.ndarray:
        """A key for each row, which its copies share. With no texts, features are compared."""
        inputs = self.inputs
        if inputs.texts:
            return copies.copy_keys(inputs.texts, inputs.columns.values())
        counts = inputs.prepared.get("ngrams")
        matrix = (inputs.prepared["matrix"] if counts is None else counts.matrix).sorted_indices()
        return copies.hash_rows(
            matrix.indices[start:end].astype(np.int32).tobytes() + matrix.data[start:end].tobytes()
            for start, end in pairwise(matrix.indptr.tolist())
        )

    def unseen_in(self, training: "LabelledRows") -> "LabelledRows | None":
        """Drop copies of training rows, and repeats. Return None if no row is left."""
        fresh = np.flatnonzero(copies.unseen_mask(self.copy_keys, training.copy_keys))
        return self if len(fresh) == len(self) else self.take(fresh) if len(fresh) else None

    def take(self, rows: np.ndarray) -> "LabelledRows":
        inputs, targets, weights = self.inputs.take(rows), self.targets[rows], self.weights[rows]
        groups, times = (None if one is None else one[rows] for one in (self.groups, self.times))
        return LabelledRows(inputs, self.labels, targets, weights, groups, times)

    def without_zero_weights(self) -> "LabelledRows":
        """Drop the rows of weight 0, which would still shape the features, folds and thresholds."""
        if self.weights.all():
            return self
        rows = self.take(np.flatnonzero(self.weights))
        if rows.targets.ndim == 1 and (rows.targets == rows.targets[0]).all():
            raise InputError("`sample_weight` leaves only one class. Training needs two or more.")
        return rows


class Batches(NamedTuple):
    """This process's share of a stream of (texts, labels), and a folder to keep its counts in.

    `validation` is called after the pass over the batches, since that pass may collect its rows.
    """

    batches: Iterable[tuple[Any, Any]]
    scratch: Path | None
    validation: Callable[[LabelSet], LabelledRows | None]


def validation_rows(inputs: Inputs, y: Any, weights: Any, labels: LabelSet) -> LabelledRows:
    """Encode validation rows by the training labels, and refuse them if none has such a label."""
    if len(y := label_rows(y)):
        rows = LabelledRows.of(inputs, y, weights, labels)
        if (rows.targets if labels.multilabel else rows.targets >= 0).any():
            return rows
    raise InputError("No validation row has a label of the training rows. Give some that do.")


def _as_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n_rows)
    weights = np.asarray(sample_weight, dtype=np.float64)
    if weights.shape != (n_rows,):
        raise InputError(f"`sample_weight` has shape {weights.shape}, for {n_rows} rows.")
    if not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
        raise InputError("`sample_weight` must be finite, never negative, and not all zero.")
    return weights
