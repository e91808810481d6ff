"""A table's other columns as a block of features: numbers and categories."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import count
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_matrix

from textclf_torch._core.formatting import shorten
from textclf_torch.data.cells import as_label, as_numbers
from textclf_torch.errors import InputError
from textclf_torch.features.base import Arrays, Contributions, Inputs

MAX_CATEGORIES = 10_000
# In standard deviations. One wild value must not outvote the whole text.
_FARTHEST = 5.0


@dataclass(frozen=True, eq=False)
class ColumnFeaturizer:
    """Two features for a number: its standard score, and whether it is empty. One for a category.

    `numeric` has each column's mean and standard deviation, and `categorical` its categories, of
    which the empty cell is one. All is divided by the root of the number of columns, so that a
    row's length is near 1, as the n-grams' is.
    """

    kind: ClassVar[str] = "columns"
    numeric: dict[str, Sequence[float]]
    categorical: dict[str, list[str]]

    @classmethod
    def fit(cls, inputs: Inputs, numeric: list[str], categorical: list[str]) -> Self:
        moments: dict[str, Sequence[float]] = {}
        for name in numeric:
            values = _numbers(inputs, name)
            values = values[~np.isnan(values)]
            # A constant column says nothing, whatever it may hold later.
            varies = len(values) and values.min() < values.max()
            moments[name] = [float(values.mean()), float(values.std())] if varies else [0.0, 0.0]
        counts = {name: Counter(_categories(inputs, name)) for name in categorical}
        most = {name: sorted(dict(one.most_common(MAX_CATEGORIES))) for name, one in counts.items()}
        return cls(moments, most)

    @cached_property
    def names(self) -> list[str]:
        numbers = [f"[{name}{end}]" for name in self.numeric for end in ("", " is empty")]
        return numbers + [
            f"[{name} = {shorten(category)}]" if category else f"[{name} is empty]"
            for name, categories in self.categorical.items()
            for category in categories
        ]

    @property
    def n_features(self) -> int:
        return len(self.names)

    def without(self, features: np.ndarray) -> "ColumnFeaturizer":
        """Return the block less some categories, which then count as unknown."""
        dropped, numbers = set(features.tolist()), count(2 * len(self.numeric))
        kept = {
            name: [category for category in known if next(numbers) not in dropped]
            for name, known in self.categorical.items()
        }
        return ColumnFeaturizer(self.numeric, kept)

    def transform(self, inputs: Inputs) -> csr_matrix:
        n_rows, n_columns = len(inputs), len(self.numeric) + len(self.categorical)
        places = np.zeros((n_columns, n_rows), np.int32)
        values = np.zeros((n_columns, n_rows), np.float32)
        for column, (name, (mean, deviation)) in enumerate(self.numeric.items()):
            numbers = _numbers(inputs, name)
            scores = ((numbers - mean) / (deviation or np.inf)).clip(-_FARTHEST, _FARTHEST)
            places[column] = 2 * column + np.isnan(numbers)
            values[column] = np.nan_to_num(scores, nan=1)
        start = 2 * len(self.numeric)
        for column, (name, known) in enumerate(self.categorical.items(), len(self.numeric)):
            position = {category: number for number, category in enumerate(known)}
            found = np.array([position.get(cell, -1) for cell in _categories(inputs, name)])
            places[column], values[column] = (start + found) * (found >= 0), found >= 0
            start += len(known)
        rows = (
            values.T.ravel() / n_columns**0.5,
            places.T.ravel(),
            np.arange(n_rows + 1) * n_columns,
        )
        matrix = csr_matrix(rows, (n_rows, self.n_features))
        matrix.eliminate_zeros()
        return matrix

    def is_known(self, inputs: Inputs, block: csr_matrix) -> np.ndarray:
        filled = np.array([not name.endswith(" is empty]") for name in self.names], bool)
        return abs(block) @ filled > 0

    def explain(self, row: Inputs, weights: np.ndarray) -> Contributions:
        block = self.transform(row)
        shown = {f"[{name}]": f"[{name} = {_categories(row, name)[0]}]" for name in self.numeric}
        names = [shown.get(name, name) for name in self.term_names(block.indices)]
        shares = (weights[block.indices] * block.data).tolist()
        return Contributions(list(zip(names, shares, strict=True)), [])

    def term_weights(self, weights: np.ndarray) -> np.ndarray:
        return weights

    def term_names(self, terms: np.ndarray) -> list[str]:
        return [self.names[term] for term in terms]

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return asdict(self), {}

    @classmethod
    def from_state(cls, description: Mapping[str, Any], arrays: Arrays) -> Self:
        return cls(**description)


def _cells(inputs: Inputs, name: str) -> Sequence[Any]:
    if name not in inputs.columns and len(inputs):
        raise InputError(f'The model needs the column "{name}". Give a table that has it.')
    return inputs.columns.get(name, [])


def _numbers(inputs: Inputs, name: str) -> np.ndarray:
    return as_numbers(_cells(inputs, name), name)


def _categories(inputs: Inputs, name: str) -> list[str]:
    return [as_label(cell) for cell in _cells(inputs, name)]
