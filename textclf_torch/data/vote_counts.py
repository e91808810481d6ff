"""Read labels that come as a column for each class, which counts the votes for that class."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from textclf_torch._core.formatting import shorten
from textclf_torch._core.label_cells import CellError
from textclf_torch.data.cells import as_numbers
from textclf_torch.data.corpus import Corpus

# In `Corpus.columns`, the key of a class's share of the votes is this prefix and the class's name.
SHARE_OF = "\0share of "


def shares_of_votes(columns: Mapping[str, Sequence[Any]], decimal: str | None = None) -> np.ndarray:
    """Return each row's votes as shares, (rows, classes). A row with no vote has only zeros.

    An empty cell is no vote. A count need not be whole, so the cells may be shares already.
    """
    counts = np.column_stack(
        [as_numbers(cells, name, decimal=decimal) for name, cells in columns.items()]
    )
    counts[np.isnan(counts)] = 0
    for name, column in zip(columns, counts.T, strict=True):
        if wrong := np.flatnonzero((column < 0) | np.isinf(column)).tolist():
            raise CellError(
                f'The column "{name}" has {shorten(str(columns[name][wrong[0]]))}, but `votes` '
                "needs counts of 0 or more."
            )
    totals = counts.sum(1, keepdims=True)
    return counts / np.where(totals, totals, 1)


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
