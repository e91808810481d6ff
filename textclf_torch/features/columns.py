"""Turn a table's numeric and categorical columns into features, to use beside the text's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_matrix

from textclf_torch._core.formatting import shorten
from textclf_torch._core.groups_and_times import normalize_category
from textclf_torch.data.cells import as_label, as_numbers, decimal_marks
from textclf_torch.errors import InputError
from textclf_torch.features.base import Contributions, Inputs, PlainFeaturizer

MAX_CATEGORIES = 10_000
# Z-scores are clipped to this many standard deviations, so an outlier cannot outweigh the text.
MAX_SCORE = 5.0


@dataclass(frozen=True, eq=False)
class ColumnFeaturizer(PlainFeaturizer):
    """Encodes a numeric column as a z-score and an "is empty" flag, and a category as one-hot.

    Values are divided by sqrt(n_columns), so that a row's norm is near 1, as it is for TF-IDF.

        numeric      each numeric column's training mean and standard deviation.
        categorical  each categorical column's known categories, with "" for an empty cell.
        folded       whether cells match a category through `normalize_category`, which ignores
                     differences such as case. If false, they must match exactly.
        decimals     each numeric column's decimal mark in the training file. It decides how to read
                     an ambiguous cell such as 2.500.
    """

    kind: ClassVar[str] = "columns"
    numeric: dict[str, Sequence[float]]
    categorical: dict[str, list[str]]
    folded: bool = False
    decimals: dict[str, str] = field(default_factory=dict)

    @classmethod
    def fit(
        cls, inputs: Inputs, numeric: list[str], categorical: list[str], *, robust: bool = True
    ) -> Self:
        """Learn each `numeric` column's mean and deviation, and each `categorical` one's values.

        With `robust`, outliers are clipped first, and different spellings of a category are merged.
        `robust` is false only when resuming a checkpoint of version 0.2.0, which did neither.
        """
        moments: dict[str, Sequence[float]] = {}
        for name in numeric:
            values = as_numbers(_cells(inputs, name), name)
            values = values[~np.isnan(values)]
            # A column that is constant in training gets a score of 0, whatever it holds later.
            varies = len(values) > 0 and values.min() < values.max()
            moments[name] = _moments(values, robust) if varies else [0.0, 0.0]
        categories: dict[str, list[str]] = {}
        for name in categorical:
            cells = _categories(inputs, name)
            counts = Counter(_unify_spellings(cells) if robust else cells)
            categories[name] = sorted(
                category for category, _ in counts.most_common(MAX_CATEGORIES)
            )
        decimals = decimal_marks({name: _cells(inputs, name) for name in numeric})
        return cls(moments, categories, folded=robust, decimals=decimals)

    @cached_property
    def names(self) -> list[str]:
        """Each feature's name, such as "[age]", "[age is empty]" or "[channel = email]"."""
        numbers = [f"[{name}{end}]" for name in self.numeric for end in ("", " is empty")]
        return numbers + [
            f"[{name} = {shorten(category)}]" if category else f"[{name} is empty]"
            for name, categories in self.categorical.items()
            for category in categories
        ]

    @property
    def n_features(self) -> int:
        return len(self.names)

    @cached_property
    def filled(self) -> np.ndarray:
        """A mask over the features: false for the "is empty" flags and true for the rest."""
        categories = chain.from_iterable(self.categorical.values())
        return np.array([True, False] * len(self.numeric) + list(map(bool, categories)), bool)

    def without(self, features: np.ndarray) -> "ColumnFeaturizer":
        """Return a copy that lacks the categories with these feature indices.

        The copy treats cells of those categories as it treats categories never seen in training.
        """
        dropped, indices = set(features.tolist()), count(2 * len(self.numeric))
        kept = {
            name: [category for category in known if next(indices) not in dropped]
            for name, known in self.categorical.items()
        }
        return replace(self, categorical=kept)

    def transform(self, inputs: Inputs) -> csr_matrix:
        n_rows, n_columns = len(inputs), len(self.numeric) + len(self.categorical)
        indices = np.zeros((n_columns, n_rows), np.int32)
        values = np.zeros((n_columns, n_rows), np.float32)
        for column, (name, (mean, deviation)) in enumerate(self.numeric.items()):
            numbers = as_numbers(_cells(inputs, name), name, trained=self.decimals.get(name))
            scores = ((numbers - mean) / (deviation or np.inf)).clip(-MAX_SCORE, MAX_SCORE)
            indices[column] = 2 * column + np.isnan(numbers)
            values[column] = np.nan_to_num(scores, nan=1)
        start = 2 * len(self.numeric)
        for column, (name, known) in enumerate(self.categorical.items(), len(self.numeric)):
            positions = self._positions(inputs, name)
            is_seen = positions >= 0
            indices[column] = np.where(is_seen, start + positions, 0)
            values[column] = is_seen
            start += len(known)
        data = values.T.ravel() / n_columns**0.5
        indptr = np.arange(n_rows + 1) * n_columns
        matrix = csr_matrix((data, indices.T.ravel(), indptr), (n_rows, self.n_features))
        matrix.eliminate_zeros()
        return matrix

    def count_unseen_categories(self, inputs: Inputs) -> Counter[str]:
        """Count, for each column, the non-empty cells whose category was not seen in training."""
        counts: Counter[str] = Counter()
        for name in self.categorical:
            cells = zip(_categories(inputs, name), self._positions(inputs, name), strict=True)
            counts.update(name for cell, position in cells if cell and position < 0)
        return counts

    def _positions(self, inputs: Inputs, name: str) -> np.ndarray:
        """Return each cell's index among the column's known categories, or -1 if it is unknown."""
        key = normalize_category if self.folded else str
        cells = _categories(inputs, name)
        positions = {cell: self._position_of[name].get(key(cell), -1) for cell in set(cells)}
        return np.array([positions[cell] for cell in cells], np.int64)

    @cached_property
    def _position_of(self) -> dict[str, dict[str, int]]:
        key = normalize_category if self.folded else str
        return {
            name: {key(category): position for position, category in enumerate(categories)}
            for name, categories in self.categorical.items()
        }

    def is_known(self, inputs: Inputs, block: csr_matrix) -> np.ndarray:
        return abs(block) @ self.filled > 0

    def explain(self, row: Inputs, weights: np.ndarray) -> Contributions:
        block = self.transform(row)
        shown = {f"[{name}]": f"[{name} = {_categories(row, name)[0]}]" for name in self.numeric}
        names = [shown.get(name, name) for name in self.term_names(block.indices)]
        shares = (weights[block.indices] * block.data).tolist()
        return Contributions(list(zip(names, shares, strict=True)), [])

    def term_names(self, terms: np.ndarray) -> list[str]:
        return [self.names[term] for term in terms]


def _moments(values: np.ndarray, robust: bool) -> list[float]:
    """Return [mean, standard deviation]. `robust` first clips outliers such as 99999999."""
    middle = np.median(values)
    distances = np.abs(values - middle)
    reach = MAX_SCORE * np.quantile(distances[distances > 0], 0.8, method="lower")
    values = values.clip(middle - reach, middle + reach) if robust else values
    return [float(values.mean()), float(values.std())]


def _unify_spellings(cells: list[str]) -> list[str]:
    """Give all cells of one category the same spelling: the first one that occurs in `cells`.

    Cells are one category if `normalize_category` makes them equal, as it does 3 and 3.0.
    """
    first: dict[str, str] = {}
    spelt = {
        cell: first.setdefault(normalize_category(cell), cell) for cell in dict.fromkeys(cells)
    }
    return [spelt[cell] for cell in cells]


def _cells(inputs: Inputs, name: str) -> Sequence[Any]:
    if name not in inputs.columns and len(inputs):
        raise InputError(f'The model needs the column "{name}". Give a table that has it.')
    return inputs.columns.get(name, [])


def _categories(inputs: Inputs, name: str) -> list[str]:
    return [as_label(cell) for cell in _cells(inputs, name)]
