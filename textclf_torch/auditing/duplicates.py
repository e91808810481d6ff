"""Group the rows that are copies or near-copies of each other, for the audit's findings."""

from collections.abc import Hashable, Sequence

import numpy as np

from textclf_torch._core.copies import first_copies
from textclf_torch.data.copies import copy_keys


def duplicate_groups(texts: list[str], similarity: float) -> np.ndarray:
    """Return each text's group of copies, numbered by the index of the group's first text.

    Two texts are near-copies if the Jaccard index of their words and bigrams is >= `similarity`.
    """
    return first_copies(copy_keys(texts, similarity=similarity))


def split_groups(groups: np.ndarray, keys: Sequence[Hashable]) -> np.ndarray:
    """Divide each group, so that only rows with equal `keys` stay together.

    Each new group is numbered by the index of its first row.
    """
    first: dict[Hashable, int] = {}
    pairs = enumerate(zip(groups.tolist(), keys, strict=True))
    return np.array([first.setdefault(pair, row) for row, pair in pairs], np.int64)


def rows_by_group(groups: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each group that has two or more rows, largest group first."""
    shared = np.flatnonzero(np.bincount(groups)[groups] > 1)
    shared = shared[np.argsort(groups[shared], kind="stable")]
    parts = np.split(shared, np.flatnonzero(np.diff(groups[shared])) + 1) if len(shared) else []
    return sorted(parts, key=len, reverse=True)
