"""Convert labels to the arrays that the scores take."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from textclf_torch._core.labels import COLLECTIONS, as_python, is_matrix, label_rows
from textclf_torch.errors import InputError
from textclf_torch.evaluation.columns import InferredNames, column_names, order_columns
from textclf_torch.evaluation.coverage import ABSTAINED, is_abstention


class Encoded(NamedTuple):
    """Indices into `names`, shape (n,), or for multilabel boolean matrices (n, len(names))."""

    gold: np.ndarray
    predicted: np.ndarray
    names: list[str]


class LabelRows(NamedTuple):
    """Each row's labels as a collection. `columns` names the columns if a 0/1 matrix was given.

    `abstained` marks the rows with no answer, whose entry in `predicted` is empty.
    """

    gold: list[Any]
    predicted: list[Any]
    multilabel: bool
    columns: Sequence[Any]
    abstained: np.ndarray


def encode(
    gold_labels: Iterable[Any], predicted_labels: Iterable[Any], names: Iterable[Any] | None = None
) -> Encoded:
    """Convert labels to the arrays and names that `evaluate` takes.

    Parameters
    ----------
    gold_labels, predicted_labels
        One label per row, a list of labels per row, or a 0/1 matrix. Rows are matched by position.
        A prediction that is None or "" means no answer. It becomes -1, or a matrix row of -1.
    names
        The model's `classes_`. Any other labels are appended, sorted the way `classes_` is.

    Examples
    --------
    >>> encode([10, 2], [10, 10]).names
    ['2', '10']
    """
    known = [] if names is None else [spellings(name)[0] for name in names]
    rows = read_labels(gold_labels, predicted_labels, known)
    index, known = number_labels([rows], known)
    both = rows.gold + rows.predicted
    codes = np.array([index[label] for row in both for label in row], dtype=np.int64)
    row_of = np.repeat(np.arange(len(both)), [len(row) for row in both])
    encoded: np.ndarray
    if rows.multilabel:
        encoded = np.zeros((len(both), len(known)), dtype=bool)
        encoded[row_of, codes] = True
    else:
        encoded = np.full(len(both), ABSTAINED)
        encoded[row_of] = codes
    inferred = (names is None and not rows.columns) or isinstance(names, InferredNames)
    gold, predicted = np.split(encoded, 2)
    if rows.multilabel and rows.abstained.any():
        predicted = np.where(rows.abstained[:, None], np.int8(ABSTAINED), predicted)
    return Encoded(gold, predicted, InferredNames(known) if inferred else known)


def read_labels(gold_labels: Any, predicted_labels: Any, names: Sequence[str] = ()) -> LabelRows:
    """Read labels in any form: one per row, a list per row, or a 0/1 matrix."""
    order = names or column_names(gold_labels)
    sides = [_rows(order_columns(labels, order)) for labels in (gold_labels, predicted_labels)]
    if len(sides[0]) != len(sides[1]):
        counts = f"There are {len(sides[0]):,} labels but {len(sides[1]):,} predictions."
        raise InputError(f"{counts} Give one prediction for each test row.")
    widths = {len(side[0]) if len(side) and is_matrix(side) else 0 for side in sides}
    # As in training, nested lists of 0 and 1 are a matrix, if all the widths agree.
    if len(widths) == 1 and 0 not in widths and (not names or len(names) in widths):
        sides = [np.asarray(side) for side in sides]
    widths = {side.shape[1] for side in sides if isinstance(side, np.ndarray)}
    columns = (names or range(max(widths))) if widths else ()
    if widths - {len(columns)}:
        raise InputError(f"A 0/1 matrix must have one column per label: {len(columns):,} in all.")
    multilabel = bool(widths) or any(isinstance(row, COLLECTIONS) for row in chain(*sides))
    gold, predicted = (
        [[columns[label] for label in row.nonzero()[0].tolist()] for row in side]
        if isinstance(side, np.ndarray)
        else [row if isinstance(row, COLLECTIONS) else (row,) for row in side]
        for side in sides
    )
    abstained = np.array([len(row) == 1 and _is_no_answer(*row) for row in predicted], bool)
    if isinstance(predicted_labels, np.ndarray) and isinstance(sides[1], np.ndarray):
        abstained = is_abstention(predicted_labels)
    predicted = [() if none else row for row, none in zip(predicted, abstained, strict=True)]
    return LabelRows(gold, predicted, multilabel, columns, abstained)


def number_labels(
    tables: Sequence[LabelRows], known: Sequence[str] = ()
) -> tuple[dict[Any, int], list[str]]:
    """Return each label's index, and the names: `known`, then the rest in the order of `classes_`.

    Predictions have the type of the model's classes, so they decide whether 10 sorts before 2.
    """
    gold = dict.fromkeys(x for one in tables for row in (one.columns, *one.gold) for x in row)
    predicted = dict.fromkeys(x for one in tables for row in one.predicted for x in row)
    taken, name_of = set(known), {}
    # Strings go first, since the number 1 can join the label "1.0", but a string keeps its name.
    for label in sorted(gold | predicted, key=lambda label: not isinstance(label, str)):
        options = spellings(label)
        name_of[label] = next((name for name in options if name in taken), options[0])
        taken.add(name_of[label])
    numeric = any(isinstance(as_python(label), Real) for label in predicted or gold)
    names = [*known, *sorted(taken.difference(known), key=_by_value if numeric else None)]
    positions = {name: position for position, name in enumerate(names)}
    return {label: positions[name] for label, name in name_of.items()}, names


def spellings(label: Any) -> list[str]:
    """Return the names that can mean this label, its own first: 1, 1.0 and True are one class."""
    label = as_python(label)
    whole = isinstance(label, Real) and label % 1 == 0
    equal = [kind(label) for kind in (int, float, bool) if whole and kind(label) == label]
    return [str(one) for one in (label, *equal)]


def _is_no_answer(label: Any) -> bool:
    return label is None or (isinstance(label, str) and not label)


def _by_value(name: str) -> tuple[float, str]:
    try:
        value = float({"False": "0", "True": "1"}.get(name, name))
    except ValueError:
        value = math.nan
    return math.inf if math.isnan(value) else value, name


def _rows(labels: Any) -> list[Any] | np.ndarray:
    if isinstance(labels, np.ndarray) and labels.ndim == 2 and labels.shape[1] > 1:
        # An estimator marks a row on which it abstains with -1 in every column.
        valid = np.isin(labels, (0, 1)).all(1) | (labels == ABSTAINED).all(1)
        return labels == 1 if valid.all() else labels.tolist()
    return label_rows(labels)
