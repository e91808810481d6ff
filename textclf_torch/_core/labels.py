"""Convert between the user's labels and the target arrays that models train on.

For n rows and k labels, the targets of a single-label task are class indices, (n,) int64. The
targets of a multilabel task are an indicator matrix, (n, k) bool.
"""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from numbers import Real
from typing import Any, Literal

import numpy as np
import scipy

from textclf_torch._core.copies import unicode_form
from textclf_torch._core.formatting import warn
from textclf_torch._core.frames import column_names, python_values
from textclf_torch._core.label_cells import CellError, Chosen, Unquoted, are_vectors, unpack
from textclf_torch.errors import InputError

# A user gives one label for each row, a list of labels for each row, or a 0/1 matrix.
Form = Literal["single", "lists", "matrix"]
COLLECTIONS = (list, tuple, set, frozenset)
# Labels with more distinct non-integer values than this are a regression target, and are refused.
_MAX_FRACTIONS = 20
_NEGATIVE_AND_POSITIVE = ("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("n", "y")
# Soft hyphens, zero-width spaces and joiners, direction marks, variation selectors and byte-order
# marks. Unicode's tag characters are invisible too, but they tell one flag emoji from another.
_INVISIBLE = re.compile(
    "[\u00ad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]"
)
_FINAL_PERIOD = re.compile(r"(?<=[^.。 ]) ?[.。]$")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")


def label_key(label: str) -> str:
    """Return a key that is equal for two spellings of the same label.

    It ignores case, spacing, Unicode form, invisible marks, a final period, and the .0 of a whole
    number. So "Billing." equals "billing" and "1.0" equals "1", but the code "E11.0" is not "E11".
    """
    text = unicode_form("NFKC", _INVISIBLE.sub("", label))
    # Folding leaves a combining dot after the i of a Turkish İ.
    text = text.casefold().replace("i\u0307", "i")
    text = _FINAL_PERIOD.sub("", " ".join(text.split()))
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(text)) else text


def find_label(label: Any, names: Sequence[str]) -> int | None:
    """Return the index of `label` in `names`, or None if it is not there.

    An exact match comes first. Otherwise another spelling counts, such as "Billing." for "billing"
    (see `label_key`), provided that only one name matches.
    """
    if str(label) in names:
        return names.index(str(label))
    key = label_key(str(label))
    matches = [position for position, name in enumerate(names) if label_key(name) == key]
    return matches[0] if len(matches) == 1 else None


@dataclass(frozen=True, eq=False)
class LabelSet:
    """A model's classes. It encodes labels as targets, and decodes predictions.

    `form` is how the training labels were given: "single" for one label a row, "lists" for a list
    of labels a row, or "matrix" for a 0/1 table. Predictions are returned in the same form. The
    classes are sorted, unless they are `ordered`: they then run from the lowest to the highest.
    """

    classes: np.ndarray
    form: Form
    ordered: bool = False

    @classmethod
    def of(cls, labels: Any) -> "LabelSet":
        """Find the classes and the form of a user's labels, such as the `y` of `fit`."""
        rows = label_rows(labels)
        if (form := form_of(rows)) == "matrix":
            return cls(np.arange(len(rows[0])), form)
        return cls.from_values(label_values(rows, form), form)

    @classmethod
    def from_values(cls, values: Iterable[Any], form: Form) -> "LabelSet":
        """Make a set from label values that may repeat, and check that they can be classes."""
        try:
            distinct = set(values)
            if any(value is None or value != value for value in distinct):
                raise InputError("Some labels are missing (None or NaN). Drop those rows.")
            ordered = sorted(distinct)
        except TypeError:
            raise InputError(
                "Some labels are missing, or the labels have mixed types. Give every row a label, "
                "and make the labels all text, all numbers or all lists."
            ) from None
        if len(ordered) < (2 if form == "single" else 1):
            problem = f"only one class, {ordered[0]!r}" if ordered else "no labels"
            raise InputError(
                f"The training rows have {problem}. A classifier needs two or more classes."
            )
        if isinstance(ordered[0], COLLECTIONS):
            raise InputError(f"A label must be text or a number, not {ordered[0]!r}.")
        classes = [as_python(value) for value in ordered]
        _check_classes(classes)
        return cls.from_classes(classes, form)

    @classmethod
    def from_classes(cls, classes: list[Any], form: Form) -> "LabelSet":
        return cls(np.array(classes, object if isinstance(classes[0], str) else None), form)

    def __len__(self) -> int:
        return len(self.classes)

    @property
    def multilabel(self) -> bool:
        return self.form != "single"

    @property
    def binary(self) -> bool:
        return len(self) == 2 and not self.multilabel

    @property
    def n_outputs(self) -> int:
        """The number of scores per row: one per label, or one (for the second class) if binary."""
        return 1 if self.binary else len(self)

    def by_output(self, targets: np.ndarray) -> np.ndarray:
        """Return targets as a bool matrix with a column for each model output, (n, n_outputs)."""
        return np.ascontiguousarray(indicator(targets, len(self))[:, -self.n_outputs :])

    @property
    def names(self) -> list[str]:
        return [str(value) for value in self.classes.tolist()]

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {value: position for position, value in enumerate(self.classes.tolist())}

    def in_order(self, order: Sequence[Any]) -> "LabelSet":
        """Return the classes in the `order` of the setting `label_order`, which may list more."""
        if self.multilabel:
            raise InputError("`label_order` needs one label for each row, but these have several.")
        known = self.classes.tolist()
        positions = [find_label(label, self.names) for label in order]
        if missing := [name for index, name in enumerate(self.names) if index not in positions]:
            raise InputError(
                f'`label_order` lacks the label "{missing[0]}". List every label, from the lowest '
                f"to the highest (found: {', '.join(self.names[:20])})."
            )
        kind = str if isinstance(known[0], str) else as_python
        pairs = zip(order, positions, strict=True)
        classes = [kind(label) if index is None else known[index] for label, index in pairs]
        if len(set(classes)) < len(classes):
            raise InputError("`label_order` lists a label twice. List each label only once.")
        return LabelSet(self.from_classes(classes, self.form).classes, self.form, ordered=True)

    @cached_property
    def values(self) -> np.ndarray:
        """The number that each ordered label stands for: its own, or else its position from 1."""
        with suppress(ValueError):
            if np.isfinite(numbers := np.array(self.names, float)).all():
                return numbers
        return np.arange(1.0, len(self) + 1)

    def index(self, label: Any, setting: str) -> int:
        """Return the class index of a label that the user gave as the value of a setting.

        Other spellings match too, such as 1 for "1". `setting` is named in the error if none does.
        """
        if isinstance(label, Hashable) and label in self._positions:
            return self._positions[label]
        if (position := find_label(label, self.names)) is not None:
            return position
        known = ", ".join(self.names[:20]) + (", ..." if len(self) > 20 else "")
        raise InputError(f'{setting} names "{label}", which is not a label (found: {known}).')

    def encode(self, labels: Any) -> np.ndarray:
        """Convert a user's labels to targets: class indices, or a bool matrix if multilabel.

        An unknown class gets the index -1. In a multilabel row, an unknown label is left out.
        """
        rows = label_rows(labels)
        if isinstance(rows, np.ndarray) or self.form == "matrix":
            if not (self.multilabel and is_matrix(rows) and len(rows[0]) == len(self)):
                raise self._wrong_form_error()
            return np.asarray(rows, dtype=bool)
        if not self.multilabel:
            if rows and isinstance(rows[0], Chosen):
                rows = [row[0] if len(row) == 1 else row for row in rows]
            positions = map(self._positions.get, rows, repeat(-1))
            try:
                indices = np.fromiter(positions, np.int64, len(rows))
            except TypeError:
                raise self._wrong_form_error() from None
            if rows and isinstance(rows[0], str) != isinstance(self.classes[0], str):
                raise self._wrong_form_error()
            return indices
        if is_matrix(rows):
            _refuse_vectors(
                rows,
                "Give a list of labels for each row instead, because this model was trained on "
                "such lists or is being trained on a stream.",
            )
        targets = np.zeros((len(rows), len(self)), dtype=bool)
        for position, row in enumerate(rows):
            known = [self._positions[label] for label in _as_list(row) if label in self._positions]
            targets[position, known] = True
        return targets

    def decode(self, targets: np.ndarray) -> Any:
        """Convert targets back to labels, in the form in which the training labels were given."""
        if self.form == "single":
            return self.classes[targets]
        if self.form == "matrix":
            return targets.astype(np.int64)
        return [self.classes[row].tolist() for row in targets]

    def _wrong_form_error(self) -> InputError:
        example = self.classes[:1].tolist()[0]
        expected = {
            "single": f"one label a row, such as {example!r}",
            "lists": f"a list of labels a row, such as {[example]!r}",
            "matrix": f"a 0/1 table with {len(self)} columns",
        }
        return InputError(
            f"Give the labels in the same form as in training: {expected[self.form]}."
        )


def infer_positive_class(names: Sequence[str]) -> int | None:
    """Return the index of the positive class, if the two names are a pair such as no and yes."""
    folded = [name.strip().casefold().removesuffix(".0") for name in names]
    for negative, positive in _NEGATIVE_AND_POSITIVE:
        if set(folded) == {negative, positive}:
            return folded.index(positive)
    return None


def indicator(targets: np.ndarray, n_labels: int) -> np.ndarray:
    """Return targets as a (n, k) bool matrix. Class indices are one-hot encoded."""
    return targets if targets.ndim == 2 else targets[:, None] == np.arange(n_labels)


def label_rows(labels: Any) -> list[Any] | np.ndarray:
    """Convert a user's labels from any container, such as a Series, a tensor or a generator.

    A 2-D table of 0 and 1 becomes a bool matrix. Anything else becomes a list with one item for
    each row, which is a label or a collection of labels.
    """
    if scipy.sparse.issparse(labels):
        labels = labels.toarray()
    elif len(getattr(labels, "shape", ())) == 2 and (names := column_names(labels)):
        labels = labels[names[0]] if len(names) == 1 else np.asarray(labels)
    elif hasattr(labels, "cpu"):
        labels = labels.detach().cpu().numpy()
    elif hasattr(labels, "__array__") and not isinstance(labels, Iterable):
        labels = np.asarray(labels)
    has_rows = isinstance(labels, Iterable) and not isinstance(labels, str | bytes | Set | Mapping)
    if not has_rows or getattr(labels, "ndim", 1) not in (1, 2):
        raise InputError("Give a list of labels, one for each row.")
    if getattr(labels, "ndim", 1) == 2:
        table = np.asarray(labels)
        if table.shape[1] == 1:
            return label_rows(table[:, 0])
        if not table.size or not (table.dtype == bool or _only_bits(table)):
            raise InputError("A table of labels must hold only 0 and 1, with a column per label.")
        return table.astype(bool, copy=False)
    rows = python_values(labels)
    kinds = set(map(type, rows))
    if any(hasattr(kind, "tolist") for kind in kinds):
        rows = [as_python(row) for row in rows]
    if any(issubclass(kind, Mapping) for kind in kinds):
        return [_as_choices(row) for row in rows]
    return rows


def form_of(rows: Any) -> Form:
    """Tell whether the result of `label_rows` has single labels, label lists or a 0/1 matrix."""
    if is_matrix(rows):
        return "matrix"
    if not any(isinstance(row, COLLECTIONS) for row in rows[:1]):
        return "single"
    if all(isinstance(row, Chosen) and len(row) == 1 for row in rows):
        return "single"
    _refuse_vectors(rows, "If they are, give every row the same length, and only 0 and 1.")
    return "lists"


def label_values(rows: Any, form: Form) -> Iterable[Any]:
    """Return every row's labels in one flat iterable. The rows must not be a matrix."""
    if form == "lists":
        return (label for row in rows for label in dict.fromkeys(_as_list(row)))
    return (row[0] for row in rows) if rows and isinstance(rows[0], Chosen) else rows


def _as_choices(row: Any) -> Any:
    """Return one row's labels as a list, for a label column in which some rows are mappings.

    Label Studio exports several choices as {"choices": [...]}, but a single choice as plain text.
    """
    if isinstance(row, Mapping):
        return unpack(row)
    return row if isinstance(row, COLLECTIONS) else Chosen([row])


def _refuse_vectors(rows: Any, fix: str) -> None:
    if are_vectors([_as_list(row) for row in rows]):
        raise InputError(
            f"Values repeat within a row of labels, so the rows look like 0/1 vectors. {fix}"
        )


def _check_classes(classes: list[Any]) -> None:
    """Refuse continuous labels, and warn of classes that look like quantities or like lists."""
    fractions = [value for value in classes if isinstance(value, float) and not value.is_integer()]
    if len(fractions) > _MAX_FRACTIONS:
        raise InputError(
            f"The labels look continuous: {len(fractions):,} distinct fractions, such as "
            f"{fractions[0]}. Turn them into classes or, if they are names, give them as text."
        )
    if fractions:
        warn(
            f"Fractions such as {fractions[0]} in the labels are taken as class names. The model "
            "ignores their numeric values and their order."
        )
    elif spelled := next(filter(_spells_list, classes), None):
        warn(
            f"The label {spelled!r:.60} looks like a list, but is taken as the name of one class. "
            "If it stands for several labels, pass Python lists, which read_corpus returns with "
            "`multilabel=True`."
        )


def _spells_list(value: Any) -> bool:
    try:
        items = unpack(value)
    except CellError:
        return True
    return items is not None and (len(items) != 1 or not isinstance(items, Unquoted))


def as_python(value: Any) -> Any:
    """Convert a NumPy or PyTorch value to a Python one. Tensors cannot serve as dictionary keys."""
    return value.tolist() if hasattr(value, "tolist") else value


def _only_bits(table: np.ndarray) -> bool:
    try:
        return bool(np.isin(table, (0, 1)).all())
    except TypeError:  # Comparing pandas' NA with a number raises TypeError.
        return False


def is_matrix(rows: list[Any] | np.ndarray) -> bool:
    """Tell whether the rows are a 0/1 matrix: an array, or equally long lists of 0 and 1."""
    if isinstance(rows, np.ndarray):
        return True
    return bool(rows) and all(
        isinstance(row, list | tuple)
        and len(row) == len(rows[0]) > 1
        and all(isinstance(cell, Real) and cell in (0, 1) for cell in row)
        for row in rows
    )


def _as_list(row: Any) -> Any:
    if not isinstance(row, COLLECTIONS):
        raise InputError(f"Some rows have a list of labels and some do not, such as {row!r}.")
    return row
