"""Match each column of probabilities to its label."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch.errors import InputError

_ADVICE = "Give encode() the model's labels in column order: `names=model.classes_`."


class InferredNames(list[str]):
    """Label names collected from the test rows, which may differ from the model's classes."""


def column_names(table: Any) -> list[str]:
    """Return a DataFrame's column names, unless they are pandas' default positions."""
    columns = getattr(table, "columns", ())
    return [] if hasattr(columns, "step") or len(columns) < 2 else [str(one) for one in columns]


def order_columns(table: Any, names: Sequence[str]) -> Any:
    """Put a DataFrame's columns in the order of `names`, if they are named after labels."""
    columns = column_names(table)
    if set(columns).isdisjoint(names):
        return table
    wanted = names[: len(columns)]
    if set(columns) != set(wanted):
        raise InputError(
            f"The columns ({listing(columns, 10)}) are not the labels ({listing(wanted, 10)}). "
            + _ADVICE
        )
    return np.asarray(table)[:, [columns.index(name) for name in wanted]]


def pad_unseen(probabilities: np.ndarray, n_labels: int) -> np.ndarray:
    """Append a column of zeros for each label that was not seen in training."""
    return np.pad(probabilities, ((0, 0), (0, n_labels - probabilities.shape[1])))


class ColumnCheck:
    """Checks that inferred names match the columns of probabilities, over all batches.

    A column is confirmed if it is at least average in the rows that predict its label.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._rows = 0
        self._sums = np.zeros((3, len(names)))

    def add(self, predicted: np.ndarray, probabilities: np.ndarray) -> None:
        if probabilities.shape[1] != len(self._names):
            raise InputError(
                f"The probabilities have {probabilities.shape[1]:,} columns, but the test rows "
                f"have {len(self._names):,} labels. {_ADVICE}"
            )
        labels = np.arange(len(self._names))
        chosen = predicted[:, labels] if predicted.ndim == 2 else predicted[:, None] == labels
        self._rows += len(chosen)
        self._sums += [chosen.sum(0), (probabilities * chosen).sum(0), probabilities.sum(0)]

    def notes(self) -> list[str]:
        """Warn of the columns that are not confirmed, and return a note for the result."""
        rows, in_rows, total = self._sums
        doubtful = np.flatnonzero((rows == 0) | (in_rows * self._rows < 0.9999 * total * rows))
        if not doubtful.size:
            return []
        examples = listing([f'"{shorten(self._names[label])}"' for label in doubtful.tolist()], 5)
        note = (
            "The columns of the probabilities were assumed to be the sorted test labels. "
            f"The predictions do not confirm that for {examples}, so the areas, log loss and "
            "calibration may be wrong."
        )
        warn(f"{note} {_ADVICE}")
        return [note]
