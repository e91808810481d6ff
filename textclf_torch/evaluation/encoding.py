"""Labels as the arrays that the scores take."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from textclf_torch.errors import InputError

_SEVERAL = (list, tuple, set, frozenset, np.ndarray)


class Encoded(NamedTuple):
    """Indices into `names`, shape (n,), or for multilabel boolean matrices (n, len(names))."""

    gold: np.ndarray
    predicted: np.ndarray
    names: list[str]


def label_set(row: Any) -> tuple[str, ...]:
    """Return a row's one or several labels, sorted and without repeats."""
    return tuple(sorted({str(label) for label in row})) if is_several(row) else (str(row),)


def is_several(row: Any) -> bool:
    return isinstance(row, _SEVERAL)


def encode(
    gold_labels: Iterable[Any], predicted_labels: Iterable[Any], names: Iterable[Any] | None = None
) -> Encoded:
    """Number the labels. Those missing from `names` are appended to it in sorted order."""
    gold = list(gold_labels)
    predicted = list(predicted_labels)
    if len(gold) != len(predicted):
        raise InputError(
            f"There are {len(gold):,} labels but {len(predicted):,} predictions. "
            "Give one prediction for each test row."
        )
    rows = gold + predicted
    multilabel = any(map(is_several, rows))
    sets = [label_set(row) for row in rows]
    known = [] if names is None else [str(name) for name in names]
    known += sorted({label for row in sets for label in row}.difference(known))
    index = {name: position for position, name in enumerate(known)}
    codes = np.array([index[label] for row in sets for label in row], dtype=np.int64)
    if multilabel:
        matrix = np.zeros((len(rows), len(known)), dtype=bool)
        matrix[np.repeat(np.arange(len(rows)), [len(row) for row in sets]), codes] = True
        codes = matrix
    return Encoded(codes[: len(gold)], codes[len(gold) :], known)


def check_arrays(gold: np.ndarray, predicted: np.ndarray, n_labels: int) -> None:
    """Refuse arrays that are not what `encode` returns for this many labels."""
    if gold.shape != predicted.shape:
        raise InputError(
            f"The labels have shape {gold.shape} but the predictions {predicted.shape}. "
            "Give one prediction for each test row."
        )
    if gold.ndim == 1:
        valid = all(
            codes.dtype.kind in "iu" and codes.min() >= 0 and codes.max() < n_labels
            for codes in (gold, predicted)
            if codes.size
        )
    else:
        valid = gold.shape[1:] == (n_labels,) and all(
            matrix.dtype == bool or ((matrix == 0) | (matrix == 1)).all()
            for matrix in (gold, predicted)
        )
    if not valid:
        raise InputError(
            f"Labels and predictions must be indices below {n_labels}, or 0/1 matrices with "
            f"{n_labels} columns. encode() makes them from label names."
        )
