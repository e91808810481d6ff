"""Labels as the user gave them, and as the arrays that models train on.

Targets are class indices, (n,) int64, or for a multilabel task a (n, k) bool matrix.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp

from textclf_torch.errors import InputError

Form = Literal["single", "lists", "matrix"]
_COLLECTIONS = (list, tuple, set, frozenset, np.ndarray)


@dataclass(frozen=True, eq=False)
class LabelSet:
    """The sorted classes, and the form that labels came in and are given back in."""

    classes: np.ndarray
    form: Form

    @classmethod
    def of(cls, labels: Any) -> "LabelSet":
        rows = _rows(labels)
        if isinstance(rows, np.ndarray):
            return cls(np.arange(rows.shape[1]), "matrix")
        if any(isinstance(row, _COLLECTIONS) for row in rows[:1]):
            return cls.from_values((label for row in rows for label in _listed(row)), "lists")
        return cls.from_values(rows, "single")

    @classmethod
    def from_values(cls, values: Iterable[Any], form: Form) -> "LabelSet":
        try:
            distinct = set(values)
            if any(value is None or value != value for value in distinct):
                raise InputError("Some labels are missing (None or NaN). Drop those rows.")
            ordered = sorted(distinct)
        except TypeError:
            raise InputError(
                "The labels are missing in places or of mixed types. "
                "Give all as text, all as numbers, or all as lists."
            ) from None
        if len(ordered) < (2 if form == "single" else 1):
            found = f"only one class, {ordered[0]!r}" if ordered else "no labels"
            raise InputError(f"The training rows have {found}. A classifier needs two or more.")
        if isinstance(ordered[0], str):
            return cls(np.array([str(value) for value in ordered], dtype=object), form)
        return cls(np.array(ordered), form)

    def __len__(self) -> int:
        return len(self.classes)

    @property
    def multilabel(self) -> bool:
        return self.form != "single"

    @property
    def names(self) -> list[str]:
        return [str(value) for value in self.classes.tolist()]

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {value: position for position, value in enumerate(self.classes.tolist())}

    def index(self, label: Any, setting: str) -> int:
        """Return the position of a label that `setting` names; 1 and "1" are the same."""
        if label in self._positions:
            return self._positions[label]
        if str(label) in self.names:
            return self.names.index(str(label))
        found = ", ".join(self.names[:20]) + (", ..." if len(self) > 20 else "")
        raise InputError(f'{setting} names "{label}", which is not a label (found: {found}).')

    def encode(self, labels: Any) -> np.ndarray:
        """Return targets. An unknown class is -1, and an unknown label in a list is left out."""
        rows = _rows(labels)
        if isinstance(rows, np.ndarray):
            return rows
        if not self.multilabel:
            return np.array([self._positions.get(row, -1) for row in rows], dtype=np.int64)
        targets = np.zeros((len(rows), len(self)), dtype=bool)
        for position, row in enumerate(rows):
            known = [self._positions[label] for label in _listed(row) if label in self._positions]
            targets[position, known] = True
        return targets

    def decode(self, targets: np.ndarray) -> Any:
        if self.form == "single":
            return self.classes[targets]
        if self.form == "matrix":
            return targets.astype(np.int64)
        return [self.classes[row].tolist() for row in targets]


def indicator(targets: np.ndarray, n_labels: int) -> np.ndarray:
    """Return targets as a (n, k) bool matrix, whichever shape they have."""
    return targets if targets.ndim == 2 else targets[:, None] == np.arange(n_labels)


def _rows(labels: Any) -> list[Any] | np.ndarray:
    """Return a bool matrix for a table of zeros and ones, else a list with an item per row."""
    if labels is None or isinstance(labels, str | bytes):
        raise InputError("Give a list of labels, one for each row.")
    if sp.issparse(labels):
        labels = labels.toarray()
    if getattr(labels, "ndim", 1) == 2:
        table = np.asarray(labels)
        if table.shape[1] == 1:
            return table[:, 0].tolist()
        if not np.isin(table, (0, 1)).all():
            raise InputError("A table of labels must hold only 0 and 1, with a column per label.")
        return table.astype(bool)
    return labels.tolist() if hasattr(labels, "tolist") else list(labels)


def _listed(row: Any) -> Any:
    if not isinstance(row, _COLLECTIONS):
        raise InputError(f"Some rows have a list of labels and some do not, such as {row!r}.")
    return row
