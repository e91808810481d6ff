"""Read labels that come as a column for each class, which counts the votes for that class."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from textclf_torch._core.formatting import shorten
from textclf_torch._core.label_cells import CellError
from textclf_torch.data.cells import as_text, read_number
from textclf_torch.data.corpus import Corpus

# In `Corpus.columns`, the key of a class's share of the votes is this prefix and the class's name.
SHARE_OF = "\0share of "


def shares_of_votes(columns: Mapping[str, Sequence[Any]], decimal: str | None = None) -> np.ndarray:
    """Return each row's votes as shares, (rows, classes). A row with no vote has only zeros.

    An empty cell is no vote. A count need not be whole, so the cells may be shares already.
    """
    counts = np.column_stack([_counts(cells, name, decimal) for name, cells in columns.items()])
    totals = counts.sum(1, keepdims=True)
    return counts / np.where(totals, totals, 1)


def _counts(cells: Sequence[Any], column: str, decimal: str | None) -> list[float]:
    counts = []
    for cell in cells:
        count = read_number(cell, decimal or ".")
        is_ambiguous = not decimal and "," in as_text(cell)
        if count is None or is_ambiguous or count < 0 or math.isinf(count):
            raise CellError(
                f'The column "{column}" has "{shorten(as_text(cell))}", but `votes` needs a count '
                f"of 0 or more, such as 3 or 0{decimal or '.'}5. Correct or empty the cell."
            )
        counts.append(0.0 if math.isnan(count) else count)
    return counts


def majority(shares: np.ndarray) -> np.ndarray:
    """Return the index of each row's class with the most votes, or -1 if the row has no vote.

    A tie goes to the earliest column.
    """
    return np.where(shares.any(1), shares.argmax(1), -1)


def shares_in(corpus: Corpus, names: Sequence[str]) -> np.ndarray | None:
    """Return a corpus's shares of the classes `names`, or None if its labels were not votes."""
    if not any(key.startswith(SHARE_OF) for key in corpus.columns):
        return None
    none = [0] * len(corpus)
    return np.array([corpus.columns.get(SHARE_OF + name, none) for name in names], float).T
