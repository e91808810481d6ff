"""Make sure that each column of probabilities is read for the label that it belongs to."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch.errors import InputError

GIVE_NAMES = "Give encode() the model's labels in column order: `names=model.classes_`."


class InferredNames(list[str]):
    """Names gathered from the test rows, which may differ from the model's classes."""


def column_names(table: Any) -> list[str]:
    """Return a DataFrame's column names, unless they are pandas' default positions."""
    columns = getattr(table, "columns", ())
    return [] if hasattr(columns, "step") or len(columns) < 2 else [str(one) for one in columns]


def in_order(table: Any, names: Sequence[str]) -> Any:
    """Return a DataFrame whose columns are labels as an array in the order of `names`."""
    found = column_names(table)
    if set(found).isdisjoint(names):
        return table
    wanted = names[: len(found)]
    if set(found) != set(wanted):
        raise InputError(
            f"The columns ({listing(found, 10)}) are not the labels ({listing(wanted, 10)}). "
            + GIVE_NAMES
        )
    return np.asarray(table)[:, [found.index(name) for name in wanted]]


class ColumnCheck:
    """Checks inferred names against the predictions, over all batches.

    A column is confirmed if its mean is highest in the rows that predict its label.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._rows = 0
        self._sums = np.zeros((3, len(names)))

    def add(self, predicted: np.ndarray, probabilities: np.ndarray) -> None:
        if probabilities.shape[1] != len(self._names):
            raise InputError(
                f"The probabilities have {probabilities.shape[1]:,} columns, but the test rows "
                f"have {len(self._names):,} labels. {GIVE_NAMES}"
            )
        labels = np.arange(len(self._names))
        chosen = predicted[:, labels] if predicted.ndim == 2 else predicted[:, None] == labels
        self._rows += len(chosen)
        self._sums += [chosen.sum(0), (probabilities * chosen).sum(0), probabilities.sum(0)]

    def notes(self) -> list[str]:
        """Warn of the columns that are not confirmed, and return a note for the result."""
        rows, own, total = self._sums
        doubtful = np.flatnonzero((rows == 0) | (own * self._rows < 0.9999 * total * rows))
        if not doubtful.size:
            return []
        examples = listing([f'"{shorten(self._names[label])}"' for label in doubtful.tolist()], 5)
        note = (
            "The columns of the probabilities were taken to be the test rows' labels, sorted. "
            f"The predictions do not confirm that for {examples}, so the areas, log loss and "
            "calibration may be wrong."
        )
        warn(f"{note} {GIVE_NAMES}")
        return [note]
