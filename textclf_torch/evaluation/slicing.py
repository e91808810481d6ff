"""Divide the test rows into slices, by the values of a column or by the length of their texts."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from textclf_torch._core.formatting import count_of, shorten
from textclf_torch._core.groups import cells_of, group_name, normalize_category
from textclf_torch.errors import InputError
from textclf_torch.settings.command_settings import TEXT_LENGTH

# Each column's cells, by its name.
Columns = Mapping[str, Sequence[str]]

BLANK, OTHER = "(blank)", "(other)"
# A column with more values keeps the most frequent ones, of those that have _MIN_ROWS rows.
MAX_VALUES, _MIN_ROWS = 100, 10
# A column with more distinct numbers is cut at its quartiles.
MAX_NUMBERS = 20
# A random sample of this many rows chooses the slices, so that a stream's memory stays bounded.
_SAMPLE_ROWS = 100_000


def as_columns(slices: Any, n_rows: int) -> dict[str, list[str]]:
    """Return the cells of a mapping or a DataFrame as text."""
    if not hasattr(slices, "items"):
        raise InputError('`slices` must map names to columns, as in {"region": regions}.')
    return {
        str(name): list(map(group_name, cells_of(cells, n_rows, "slices")))
        for name, cells in slices.items()
    }


def text_lengths(texts: Iterable[str]) -> list[str]:
    """Return the cells of the column `TEXT_LENGTH`."""
    return [str(len(text.strip())) for text in texts]


class Slicer:
    """The slices of one column. `values` names them: ranges first, then categories by size."""

    def __init__(self, column: str, cells: Sequence[str]) -> None:
        self.column, self.notes = column, list[str]()
        spellings: dict[str, str] = {}
        sizes: Counter[str] = Counter()
        for cell, size in Counter(cells).most_common():
            spellings.setdefault(key := normalize_category(cell), cell.strip())
            sizes[key] += size
        numbers = {key: number for key in sizes if (number := _number(key)) is not None}
        self.values: list[str] = []
        self._edges: list[float] = []
        if numbers and (column == TEXT_LENGTH or len(numbers) > max(MAX_NUMBERS, len(sizes) / 2)):
            self._cut(np.repeat(list(numbers.values()), [sizes.pop(key) for key in numbers]))
        kept = sorted(sizes, key=lambda key: (-sizes[key], key))
        if len(kept) > MAX_VALUES:
            kept = [key for key in kept[:MAX_VALUES] if sizes[key] >= _MIN_ROWS]
            self.notes.append(
                f'The column "{shorten(column)}" has more than {MAX_VALUES} values. It has slices '
                f"for {count_of(len(kept), 'frequent value')}, and the rest are {OTHER}."
            )
        self._index = {key: index for index, key in enumerate(kept, start=len(self.values))}
        self.values += [*(spellings[key] or BLANK for key in kept), OTHER]

    def assign(self, cells: Sequence[str]) -> np.ndarray:
        """Return each cell's index in `values`."""
        indices = {cell: self._index_of(normalize_category(cell)) for cell in set(cells)}
        return np.array([indices[cell] for cell in cells], dtype=np.int64)

    def _index_of(self, key: str) -> int:
        if self._edges and (number := _number(key)) is not None:
            return bisect_left(self._edges, number)
        return self._index.get(key, len(self.values) - 1)

    def _cut(self, numbers: np.ndarray) -> None:
        shares = [0.5] if self.column == TEXT_LENGTH else [0.25, 0.5, 0.75]
        # If many rows share the largest number, a cut at that number would divide nothing.
        highest = numbers[numbers < numbers.max()].max(initial=numbers.min())
        cuts = np.quantile(numbers, shares, method="lower").clip(max=highest)
        self._edges = np.unique(cuts).tolist()
        edges = [f"{edge:.12g}" for edge in self._edges]
        between = map("over {}, up to {}".format, edges, edges[1:])
        self.values = [f"up to {edges[0]}", *between, f"over {edges[-1]}"]
        if self.column == TEXT_LENGTH:
            self.values = list(map("{} ({} characters)".format, ("short", "long"), self.values))


def choose_slicers(batches: Iterable[Columns]) -> list[Slicer]:
    """Return a slicer for each column. The result does not depend on the sizes of the batches."""
    random, draws = np.random.default_rng(0), np.empty(0)
    sample: dict[str, list[str]] = {}

    def thin() -> None:
        nonlocal draws
        kept = np.sort(np.argsort(draws)[:_SAMPLE_ROWS])
        draws = draws[kept]
        sample.update({name: [cells[row] for row in kept] for name, cells in sample.items()})

    for columns in batches:
        for name, cells in columns.items():
            sample.setdefault(name, []).extend(cells)
        draws = np.append(draws, random.random(max(map(len, columns.values()), default=0)))
        if len(draws) > 2 * _SAMPLE_ROWS:
            thin()
    thin()
    return [Slicer(name, cells) for name, cells in sample.items()]


def _number(key: str) -> float | None:
    try:
        number = float(key)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in key else None
