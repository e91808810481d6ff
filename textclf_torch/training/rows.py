"""The two forms of training data that `fit` takes: `LabelledRows` in memory, and `Batches`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from textclf_torch._core.copies import hash_rows, unseen_mask
from textclf_torch._core.groups_and_times import group_numbers, time_numbers
from textclf_torch._core.labels import LabelSet, find_label, form_of, label_rows, label_values
from textclf_torch.data.copies import copy_keys, new_texts, split_by_cells
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.settings.fit import FitSettings


class WeakLabels(NamedTuple):
    """The votes of the sources of `weak_labels`, as class indices of shape (rows, sources).

    -1 is no vote. `is_weak` marks the rows that have no trusted label.
    """

    sources: list[str]
    votes: np.ndarray
    is_weak: np.ndarray

    @classmethod
    def of(cls, votes: Mapping[str, list[str]], is_weak: Any, names: list[str]) -> "WeakLabels":
        """Encode each source's votes, which are the `names` of classes or else empty."""
        indices = {name: index for index, name in enumerate(names)}
        columns = [[indices.get(vote, -1) for vote in column] for column in votes.values()]
        return cls(list(votes), np.array(columns).T, np.array(is_weak, bool))

    def take(self, rows: np.ndarray) -> "WeakLabels":
        return WeakLabels(self.sources, self.votes[rows], self.is_weak[rows])


@dataclass(frozen=True, eq=False)
class LabelledRows:
    """Labelled rows in memory: their inputs, their encoded labels (`targets`) and sample weights.

    `groups` and `times` have a number for each row. Splits keep each group together, and hold out
    later times. `descriptions` maps label names to descriptions, and `unlabelled` has texts with no
    label. Both are extra material to learn from, so every subset of the rows keeps them whole.
    `hard` marks rows that were labelled because a model found them difficult. Those rows help to
    train and tune, but are left out of reported scores, which they would bias. With `votes`,
    `shares` has each class's share of each row's votes, and the target is the class with the most.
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
    shares: np.ndarray | None = None
    weak: WeakLabels | None = None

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
        """Build rows from labels `y` that are classes, lists of labels or a 0/1 matrix.

        They are encoded by `labels` or, if that is None, by the labels that occur in `y`.
        """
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
        """Return the same rows with label descriptions and unlabelled texts attached."""
        if descriptions is not None:
            descriptions = {str(label): text for label, text in descriptions.items()}
        return replace(self, descriptions=descriptions, unlabelled=unlabelled)

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def support(self) -> np.ndarray:
        """The number of rows that have each label."""
        if self.targets.ndim == 1:
            return np.bincount(self.targets, minlength=len(self.labels))
        return self.targets.sum(0)

    @property
    def gold(self) -> np.ndarray:
        """The probabilities that a perfect model would give, shape (rows, outputs)."""
        if self.shares is None:
            return self.labels.by_output(self.targets)
        return np.ascontiguousarray(self.shares[:, -self.labels.n_outputs :])

    @property
    def relative_weights(self) -> np.ndarray:
        """The weights, scaled to a mean of 1."""
        return self.weights / self.weights.mean()

    def copy_keys(self, settings: FitSettings) -> np.ndarray | None:
        """Return row hashes that are equal for duplicates, so that splits keep those together.

        The result is None if `group_duplicates` is off.
        """
        if not settings.group_duplicates:
            return None
        inputs = self.inputs
        near = settings.group_near_duplicates
        counts = inputs.prepared.get("ngrams")
        if near and counts is not None and counts.copies is not None:
            return split_by_cells(counts.copies, inputs.columns.values())
        if inputs.texts or not len(self):
            return copy_keys(inputs.texts, inputs.columns.values(), near=near)
        return self._feature_keys()

    def _feature_keys(self) -> np.ndarray:
        """Hash each row's feature vector, to find duplicates among rows that have no texts."""
        counts = self.inputs.prepared.get("ngrams")
        matrix = self.inputs.prepared["matrix"] if counts is None else counts.matrix
        matrix = matrix.sorted_indices()
        return hash_rows(
            matrix.indices[start:end].astype(np.int32).tobytes() + matrix.data[start:end].tobytes()
            for start, end in pairwise(matrix.indptr.tolist())
        )

    def unseen_in(self, training: "LabelledRows", near: bool) -> "LabelledRows | None":
        """Drop the rows that duplicate a row of `training` or an earlier row of this set.

        With `near`, near-duplicates count too. The result is None if no row is left.
        """
        candidates = self.inputs
        other = training.inputs
        if candidates.texts and other.texts:
            columns = ([*cells, *other.columns[name]] for name, cells in candidates.columns.items())
            keys = np.split(
                copy_keys(candidates.texts + other.texts, columns, near=near), [len(self)]
            )
        elif candidates.texts or other.texts:
            return self  # Texts cannot be compared with counts, and an empty side has no copies.
        else:
            keys = [self._feature_keys(), training._feature_keys()]
        fresh = np.flatnonzero(unseen_mask(*keys))
        if len(fresh) == len(self):
            return self
        return self.take(fresh) if len(fresh) else None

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
        """Return the labelled texts, the labels' descriptions, and the unlabelled texts."""
        described = [f"{name} {text}" for name, text in (self.descriptions or {}).items()]
        return self.inputs.texts + described + (self.unlabelled.texts if self.unlabelled else [])

    def take(self, rows: np.ndarray) -> "LabelledRows":
        return replace(
            self,
            inputs=self.inputs.take(rows),
            targets=self.targets[rows],
            weights=self.weights[rows],
            groups=None if self.groups is None else self.groups[rows],
            times=None if self.times is None else self.times[rows],
            hard=None if self.hard is None else self.hard[rows],
            shares=None if self.shares is None else self.shares[rows],
            weak=None if self.weak is None else self.weak.take(rows),
        )

    def followed_by(self, inputs: Inputs, targets: np.ndarray, weights: Any) -> "LabelledRows":
        """Return these rows with extra rows appended, such as texts that a model has labelled.

        The new `weights` are relative: 1 means the mean weight of the existing rows. The result
        keeps only the texts, and the encoder's vectors if the new inputs have them. It has no
        groups or times, so it can be trained on but must not be split.
        """
        prepared = {}
        if "encoder" in inputs.prepared:
            parts = [part for part in (self.inputs, inputs) if len(part)]
            prepared["encoder"] = np.concatenate([part.prepared["encoder"] for part in parts])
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
            raise InputError(
                "`sample_weight` leaves only one class with a weight above 0. Training needs two "
                "or more."
            )
        return rows


class Batches(NamedTuple):
    """Streamed training data: this process's `batches` of (texts, labels), which are read once.

    `scratch` is a folder for the term counts, or None to keep them in memory. `validation` and
    `spellings` are functions because their results may be known only after the last batch.
    `validation(labels)` returns any validation rows, encoded by `labels`. `spellings()` maps each
    label as this process spelled it, such as "Spam.", to the spelling that all processes have
    agreed on.
    """

    batches: Iterable[tuple[Any, Any]]
    scratch: Path | None
    validation: Callable[[LabelSet], LabelledRows | None]
    spellings: Callable[[], Mapping[Any, Any]] = dict


def labels_with(y: Any, named: Iterable[Any], out_of_scope: Any, validation_y: Any) -> LabelSet:
    """Return the set of labels to train: those in `y`, plus some that have no training rows.

    The extra labels are those `named` in `label_names`, and the `out_of_scope` label if it occurs
    in the validation labels, `validation_y`.
    """
    y = label_rows(y)
    extra = list(named)
    if (form := form_of(y)) == "matrix":
        labels = LabelSet.of(y)
        for label in extra:
            labels.index(label, "`label_names`")
        return labels
    if out_of_scope is not None and validation_y is not None and form == "single":
        held_out = {str(label): label for label in label_rows(validation_y)}
        if (position := find_label(out_of_scope, list(held_out))) is not None:
            extra.append(list(held_out.values())[position])
    return LabelSet.from_values(chain(label_values(y, form), extra), form)


def validation_rows(
    inputs: Inputs, y: Any, weights: Any, labels: LabelSet, groups: Any = None
) -> LabelledRows:
    """Build validation rows whose labels `y` are encoded by the training set's `labels`.

    InputError is raised if no row has any of the training labels.
    """
    if len(y := label_rows(y)):
        rows = LabelledRows.of(inputs, y, weights, labels, groups=groups)
        if (rows.targets if labels.multilabel else rows.targets >= 0).any():
            return rows
    raise InputError(
        "No validation row has a label that occurs in the training rows. Give validation rows "
        "that use the same labels."
    )


def _as_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n_rows)
    weights = np.asarray(sample_weight, dtype=np.float64)
    if weights.shape != (n_rows,):
        raise InputError(
            f"`sample_weight` has shape {weights.shape}, but there are {n_rows} rows. Give one "
            "weight for each row."
        )
    if not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
        raise InputError("`sample_weight` must be finite, never negative, and not all zero.")
    return weights
