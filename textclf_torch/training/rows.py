"""Labelled rows as `fit` takes them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from textclf_torch._core.copies import hash_rows, unseen_mask
from textclf_torch._core.groups import group_numbers
from textclf_torch._core.labels import LabelSet, find_label, form_of, label_rows, label_values
from textclf_torch._core.times import time_numbers
from textclf_torch.data.copies import copy_keys, new_texts, split_by_cells
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.settings.fit import FitSettings


@dataclass(frozen=True, eq=False)
class LabelledRows:
    """Inputs, their targets as `labels` encodes them, and a weight for each row.

    `groups` and `times` are numbers. Splits keep each group together, and hold out later times.
    `descriptions` maps label names to text, and `unlabelled` has texts with no label. Every subset
    of the rows keeps both, and no split ever holds them out. `hard` marks the rows that a model
    chose for being hard. They help to tune a model, but no reported score uses them.
    """

    inputs: Inputs
    labels: LabelSet
    targets: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    descriptions: Mapping[str, str] | None = None
    unlabelled: Inputs | None = None
    hard: np.ndarray | None = None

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

    def with_texts(
        self, descriptions: Mapping[Any, str] | None, unlabelled: Inputs | None
    ) -> "LabelledRows":
        by_name = descriptions and {str(label): text for label, text in descriptions.items()}
        return replace(self, descriptions=by_name, unlabelled=unlabelled)

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def support(self) -> np.ndarray:
        """The number of rows that have each label."""
        single = self.targets.ndim == 1
        return np.bincount(self.targets, None, len(self.labels)) if single else self.targets.sum(0)

    @property
    def relative_weights(self) -> np.ndarray:
        """The weights, scaled to a mean of 1."""
        return self.weights / self.weights.mean()

    def copy_keys(self, settings: FitSettings) -> np.ndarray | None:
        """Return the keys by which splits keep copies together, or None if that is turned off."""
        if not settings.group_duplicates:
            return None
        inputs, near = self.inputs, settings.group_near_duplicates
        counts = inputs.prepared.get("ngrams")
        if near and counts is not None and counts.copies is not None:
            return split_by_cells(counts.copies, inputs.columns.values())
        if inputs.texts or not len(self):
            return copy_keys(inputs.texts, inputs.columns.values(), near=near)
        return self._feature_keys()

    def _feature_keys(self) -> np.ndarray:
        """Return keys that rows with equal features share, for rows that come without texts."""
        counts = self.inputs.prepared.get("ngrams")
        matrix = self.inputs.prepared["matrix"] if counts is None else counts.matrix
        matrix = matrix.sorted_indices()
        return hash_rows(
            matrix.indices[start:end].astype(np.int32).tobytes() + matrix.data[start:end].tobytes()
            for start, end in pairwise(matrix.indptr.tolist())
        )

    def unseen_in(self, training: "LabelledRows", near: bool) -> "LabelledRows | None":
        """Drop copies of training rows, and repeats. Return None if no row is left."""
        own, other = self.inputs, training.inputs
        if own.texts and other.texts:
            columns = ([*cells, *other.columns[name]] for name, cells in own.columns.items())
            keys = np.split(copy_keys(own.texts + other.texts, columns, near=near), [len(self)])
        elif own.texts or other.texts:
            return self  # Texts cannot be compared with counts, and an empty side has no copies.
        else:
            keys = [self._feature_keys(), training._feature_keys()]
        fresh = np.flatnonzero(unseen_mask(*keys))
        return self if len(fresh) == len(self) else self.take(fresh) if len(fresh) else None

    def without_labelled_texts(
        self, validation: "LabelledRows | None", near: bool
    ) -> "LabelledRows":
        """Drop the unlabelled texts that are empty, repeated, or copies of a labelled row."""
        if self.unlabelled is None:
            return self
        labelled = self.inputs.texts + (validation.inputs.texts if validation else [])
        kept = new_texts(self.unlabelled.texts, labelled, near=near)
        complete = len(kept) == len(self.unlabelled)
        return self if complete else replace(self, unlabelled=self.unlabelled.take(kept))

    def all_texts(self) -> list[str]:
        """Return every text that a model may have learnt from, with or without a label."""
        described = [f"{name} {text}" for name, text in (self.descriptions or {}).items()]
        return self.inputs.texts + described + (self.unlabelled.texts if self.unlabelled else [])

    def take(self, rows: np.ndarray) -> "LabelledRows":
        inputs, targets, weights = self.inputs.take(rows), self.targets[rows], self.weights[rows]
        optional = {"groups": self.groups, "times": self.times, "hard": self.hard}
        taken: Any = {name: None if part is None else part[rows] for name, part in optional.items()}
        return replace(self, inputs=inputs, targets=targets, weights=weights, **taken)

    def followed_by(self, inputs: Inputs, targets: np.ndarray, weights: Any) -> "LabelledRows":
        """Return rows to fit on, and never to split. A new weight of 1 equals the average row's.

        Only the texts are kept, with the encoder's vectors if the new inputs have them.
        """
        parts = [one for one in (self.inputs, inputs) if len(one)]
        kinds = {"encoder"} & inputs.prepared.keys()
        prepared = {kind: np.concatenate([one.prepared[kind] for one in parts]) for kind in kinds}
        return LabelledRows(
            Inputs(self.inputs.texts + inputs.texts, prepared),
            self.labels,
            np.concatenate([self.targets, targets]),
            np.concatenate([self.weights, weights * (self.weights.mean() if len(self) else 1)]),
        )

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
    So is `spellings`, which maps this process's labels to the spellings that all processes use.
    """

    batches: Iterable[tuple[Any, Any]]
    scratch: Path | None
    validation: Callable[[LabelSet], LabelledRows | None]
    spellings: Callable[[], Mapping[Any, Any]] = dict


def labels_with(y: Any, named: Iterable[Any], out_of_scope: Any, validation_y: Any) -> LabelSet:
    """Return the labels of `y`, those that are `named`, and `out_of_scope` if validation has it."""
    y, more = label_rows(y), list(named)
    if (form := form_of(y)) == "matrix":
        labels = LabelSet.of(y)
        for label in more:
            labels.index(label, "`label_names`")
        return labels
    if out_of_scope is not None and validation_y is not None and form == "single":
        held_out = {str(label): label for label in label_rows(validation_y)}
        if (position := find_label(out_of_scope, list(held_out))) is not None:
            more.append(list(held_out.values())[position])
    return LabelSet.from_values(chain(label_values(y, form), more), form)


def validation_rows(
    inputs: Inputs, y: Any, weights: Any, labels: LabelSet, groups: Any = None
) -> LabelledRows:
    """Encode validation rows by the training labels, and refuse them if none has such a label."""
    if len(y := label_rows(y)):
        rows = LabelledRows.of(inputs, y, weights, labels, groups=groups)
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
