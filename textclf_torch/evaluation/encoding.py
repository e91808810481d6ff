"""Convert labels to the arrays that `evaluate` takes, and match table columns to the labels."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch._core.labels import COLLECTIONS, as_python, is_matrix, label_rows
from textclf_torch.errors import InputError
from textclf_torch.evaluation.coverage import ABSTAINED, is_abstention

_ADVICE = "Give encode() the model's labels in column order: `names=model.classes_`."


class InferredNames(list[str]):
    """Label names that `encode` collected from the test rows, because it was given no `names`.

    The model's classes may differ from these. So when `evaluate` gets names of this type, and not a
    plain list, it checks that the columns of the probabilities match them.
    """


class Encoded(NamedTuple):
    """True and predicted labels as arrays, with the names of the labels.

    Single-label arrays hold indices into `names`, shape (n,). Multilabel arrays are boolean
    matrices, shape (n, len(names)).
    """

    gold: np.ndarray
    predicted: np.ndarray
    names: list[str]


class LabelRows(NamedTuple):
    """Each row's true labels and predicted labels. A single label is held as a collection of one.

    If the labels came as a 0/1 matrix, `columns` names its columns. `abstained` marks the rows on
    which the system gave no answer. Their entries in `predicted` are empty.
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
    """Read true and predicted labels, given as one per row, a list per row, or a 0/1 matrix."""
    order = names or column_names(gold_labels)
    sides = [_rows(order_columns(labels, order)) for labels in (gold_labels, predicted_labels)]
    if len(sides[0]) != len(sides[1]):
        counts = f"There are {len(sides[0]):,} labels but {len(sides[1]):,} predictions."
        raise InputError(f"{counts} Give one prediction for each test row.")
    widths = {len(side[0]) if len(side) and is_matrix(side) else 0 for side in sides}
    # As in training, nested lists of 0 and 1 are read as a matrix if all rows have one length.
    if len(widths) == 1 and 0 not in widths and (not names or len(names) in widths):
        sides = [np.asarray(side) for side in sides]
    widths = {side.shape[1] for side in sides if isinstance(side, np.ndarray)}
    columns: Sequence[Any] = ()
    if widths:
        columns = names or range(max(widths))
    if widths - {len(columns)}:
        raise InputError(f"A 0/1 matrix must have one column per label: {len(columns):,} in all.")
    multilabel = bool(widths) or any(isinstance(row, COLLECTIONS) for row in chain(*sides))
    gold = _as_collections(sides[0], columns)
    predicted = _as_collections(sides[1], columns)
    abstained = np.array([len(row) == 1 and _is_no_answer(*row) for row in predicted], bool)
    if isinstance(predicted_labels, np.ndarray) and isinstance(sides[1], np.ndarray):
        abstained = is_abstention(predicted_labels)
    predicted = [
        () if unanswered else row for row, unanswered in zip(predicted, abstained, strict=True)
    ]
    return LabelRows(gold, predicted, multilabel, columns, abstained)


def number_labels(
    tables: Sequence[LabelRows], known: Sequence[str] = ()
) -> tuple[dict[Any, int], list[str]]:
    """Return a map from each label in `tables` to its index, and the label names in that order.

    The `known` names come first. The others are sorted as an estimator's `classes_` would be: by
    value if the predictions are numbers (2 before 10), and otherwise as text ("10" before "2").
    """
    gold = dict.fromkeys(
        label for table in tables for row in (table.columns, *table.gold) for label in row
    )
    predicted = dict.fromkeys(label for table in tables for row in table.predicted for label in row)
    taken, name_of = set(known), {}
    # A string always keeps its own name, while the number 1 can take the name "1.0" if a string
    # has it. So the strings are named first.
    for label in sorted(gold | predicted, key=lambda label: not isinstance(label, str)):
        options = spellings(label)
        name_of[label] = next((name for name in options if name in taken), options[0])
        taken.add(name_of[label])
    numeric = any(isinstance(as_python(label), Real) for label in predicted or gold)
    names = [*known, *sorted(taken.difference(known), key=_by_value if numeric else None)]
    positions = {name: position for position, name in enumerate(names)}
    return {label: positions[name] for label, name in name_of.items()}, names


def spellings(label: Any) -> list[str]:
    """Return the strings that can stand for a label, starting with `str(label)`.

    The labels 1, 1.0 and True are one class, so 1 can be spelt "1", "1.0" or "True".
    """
    label = as_python(label)
    whole = isinstance(label, Real) and label % 1 == 0
    equal = [kind(label) for kind in (int, float, bool) if whole and kind(label) == label]
    return [str(value) for value in (label, *equal)]


def _as_collections(rows: list[Any] | np.ndarray, columns: Sequence[Any]) -> list[Any]:
    if isinstance(rows, np.ndarray):
        return [[columns[label] for label in row.nonzero()[0].tolist()] for row in rows]
    return [row if isinstance(row, COLLECTIONS) else (row,) for row in rows]


def _is_no_answer(label: Any) -> bool:
    return label is None or (isinstance(label, str) and not label)


def _by_value(name: str) -> tuple[float, str]:
    """Return a sort key that puts numeric names first, by value, and the others last."""
    try:
        value = float({"False": "0", "True": "1"}.get(name, name))
    except ValueError:
        value = math.nan
    return math.inf if math.isnan(value) else value, name


def _rows(labels: Any) -> list[Any] | np.ndarray:
    """Return a NumPy 0/1 matrix as a boolean matrix, and labels in any other form as a list."""
    if isinstance(labels, np.ndarray) and labels.ndim == 2 and labels.shape[1] > 1:
        # An estimator marks a row on which it abstains with -1 in every column.
        valid = np.isin(labels, (0, 1)).all(1) | (labels == ABSTAINED).all(1)
        return labels == 1 if valid.all() else labels.tolist()
    return label_rows(labels)


def column_names(table: Any) -> list[str]:
    """Return a DataFrame's column names, or [] if it has one column or the default 0, 1, 2..."""
    columns = getattr(table, "columns", ())
    return (
        [] if hasattr(columns, "step") or len(columns) < 2 else [str(column) for column in columns]
    )


def order_columns(table: Any, names: Sequence[str]) -> Any:
    """Return a DataFrame's values with the columns in the order of the label `names`.

    Anything that is not a DataFrame with columns named after labels is returned unchanged.
    """
    columns = column_names(table)
    if set(columns).isdisjoint(names):
        return table
    wanted = names[: len(columns)]
    if set(columns) != set(wanted):
        raise InputError(
            f"The DataFrame's columns ({listing(columns, 10)}) do not match the labels "
            f"({listing(wanted, 10)}). {_ADVICE}"
        )
    return np.asarray(table)[:, [columns.index(name) for name in wanted]]


def pad_unseen(probabilities: np.ndarray, n_labels: int) -> np.ndarray:
    """Append a column of zeros for each label that was not seen in training."""
    return np.pad(probabilities, ((0, 0), (0, n_labels - probabilities.shape[1])))


class ColumnCheck:
    """Checks that the columns of the probabilities are in the order of the `InferredNames`.

    If column j really belongs to label j, its mean over the rows where j was predicted should be at
    least its mean over all rows. The sums for that comparison are added up batch by batch.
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
        """Warn about the columns that fail the check, and return a note for the evaluation."""
        rows, in_rows, total = self._sums
        doubtful = np.flatnonzero((rows == 0) | (in_rows * self._rows < 0.9999 * total * rows))
        if not doubtful.size:
            return []
        examples = listing([f'"{shorten(self._names[label])}"' for label in doubtful.tolist()], 5)
        note = (
            "The columns of the probabilities were assumed to be the sorted test labels. "
            f"The predictions do not fit that order for {examples}, so the PR and ROC areas, log "
            "loss and calibration may be wrong."
        )
        warn(f"{note} {_ADVICE}")
        return [note]
