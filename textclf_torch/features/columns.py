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
from textclf_torch._core.groups import category_of
from textclf_torch.data.cells import as_label
from textclf_torch.data.numbers import as_numbers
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
    row's length is near 1, as the n-grams' is. Unless `folded`, a category has only one spelling.
    """

    kind: ClassVar[str] = "columns"
    numeric: dict[str, Sequence[float]]
    categorical: dict[str, list[str]]
    folded: bool = False

    @classmethod
    def fit(
        cls, inputs: Inputs, numeric: list[str], categorical: list[str], *, robust: bool = True
    ) -> Self:
        """A fit resumed from 0.2.0 is not `robust`, so that its features stay the same."""
        moments: dict[str, Sequence[float]] = {}
        for name in numeric:
            values = _numbers(inputs, name)
            values = values[~np.isnan(values)]
            # A constant column says nothing, whatever it may hold later.
            varies = len(values) and values.min() < values.max()
            moments[name] = _moments(values, robust) if varies else [0.0, 0.0]
        spelt = _spelt_alike if robust else list
        counts = {name: Counter(spelt(_categories(inputs, name))) for name in categorical}
        most = {name: sorted(dict(one.most_common(MAX_CATEGORIES))) for name, one in counts.items()}
        return cls(moments, most, folded=robust)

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
        return ColumnFeaturizer(self.numeric, kept, self.folded)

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
            found = self._positions(inputs, name)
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

    def unknown(self, inputs: Inputs) -> Counter[str]:
        """Count by column the cells that are filled, but with none of its categories."""
        return Counter(
            name
            for name in self.categorical
            for cell, at in zip(
                _categories(inputs, name), self._positions(inputs, name), strict=True
            )
            if cell and at < 0
        )

    def _positions(self, inputs: Inputs, name: str) -> np.ndarray:
        key, cells = category_of if self.folded else str, _categories(inputs, name)
        found = {cell: self._known[name].get(key(cell), -1) for cell in set(cells)}
        return np.array([found[cell] for cell in cells], np.int64)

    @cached_property
    def _known(self) -> dict[str, dict[str, int]]:
        key = category_of if self.folded else str
        return {name: dict(zip(map(key, one), count())) for name, one in self.categorical.items()}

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


def _moments(values: np.ndarray, robust: bool) -> list[float]:
    """Return the mean and deviation, once any value such as 99999999 is drawn in to the others."""
    middle = np.median(values)
    distances = np.abs(values - middle)
    reach = _FARTHEST * np.quantile(distances[distances > 0], 0.8, method="lower")
    values = values.clip(middle - reach, middle + reach) if robust else values
    return [float(values.mean()), float(values.std())]


def _spelt_alike(cells: list[str]) -> list[str]:
    """Give each category the spelling that it first has."""
    first: dict[str, str] = {}
    spelt = {cell: first.setdefault(category_of(cell), cell) for cell in dict.fromkeys(cells)}
    return [spelt[cell] for cell in cells]


def _cells(inputs: Inputs, name: str) -> Sequence[Any]:
    if name not in inputs.columns and len(inputs):
        raise InputError(f'The model needs the column "{name}". Give a table that has it.')
    return inputs.columns.get(name, [])


def _numbers(inputs: Inputs, name: str) -> np.ndarray:
    return as_numbers(_cells(inputs, name), name)


def _categories(inputs: Inputs, name: str) -> list[str]:
    return [as_label(cell) for cell in _cells(inputs, name)]
