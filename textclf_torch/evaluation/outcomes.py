"""Test rows reduced to their distinct outcomes, which is all that a bootstrap needs.

An outcome is a sparse 0/1 vector: [1, entirely right, then for each label: hit, predicted, gold].
A sum of outcomes is a `ConfusionCounts`. Label-major columns let new labels join at the end.
"""

from collections import Counter
from itertools import pairwise

import numpy as np
from scipy import sparse

from textclf_torch.evaluation.scores import ConfusionCounts

MAX_DISTINCT = 20_000
GROUPS = 2_048


def indicators(labels: np.ndarray, n_labels: int) -> sparse.csr_array:
    """Return indices (n,) or a 0/1 matrix as a sparse (n, n_labels) matrix. -1 is no label."""
    rows = np.nonzero(labels if labels.ndim == 2 else labels >= 0)[0]
    columns = np.nonzero(labels)[1] if labels.ndim == 2 else labels[rows]
    return sparse.csr_array((np.ones_like(rows), (rows, columns)), (len(labels), n_labels))


def outcomes(gold: sparse.csr_array, predicted: sparse.csr_array) -> sparse.csr_array:
    """Return each row's outcome, shape (n, 2 + 3 * n_labels)."""
    n_rows, n_labels = gold.shape
    right = np.flatnonzero(np.diff((gold != predicted).indptr) == 0)
    rows = [np.arange(n_rows), right]
    columns = [np.zeros(n_rows, dtype=np.int64), np.ones_like(right)]
    for offset, part in enumerate((gold * predicted, predicted, gold), start=2):
        row, label = part.nonzero()
        rows.append(row)
        columns.append(3 * label + offset)
    where = np.concatenate(rows), np.concatenate(columns)
    return sparse.csr_array((np.ones_like(where[0]), where), shape=(n_rows, 2 + 3 * n_labels))


def differing_rows(a: sparse.csr_array, b: sparse.csr_array) -> np.ndarray:
    return np.flatnonzero(np.diff((a != b).indptr))


def as_counts(totals: np.ndarray) -> ConfusionCounts:
    """Name the columns of summed outcomes, shape (..., 2 + 3 * n_labels)."""
    return ConfusionCounts(
        totals[..., 0], totals[..., 1], *(totals[..., first::3] for first in (2, 3, 4))
    )


class OutcomeCounts:
    """The distinct outcomes and how many rows have each.

    Past MAX_DISTINCT, rows go at random into GROUPS groups, and only each group's sum is kept.
    The totals stay exact, and the groups are independent, so they can be resampled as rows are.
    """

    def __init__(self, seed: int) -> None:
        self._distinct: Counter[bytes] = Counter()
        self.groups: sparse.csr_array | None = None
        self._width = 0
        self._random = np.random.default_rng([seed, 1])

    def add(self, rows: sparse.csr_array, repeats: np.ndarray | None = None) -> "OutcomeCounts":
        """Count each outcome in `rows`, or each group's sum of them, `repeats` times or once."""
        repeats = np.ones(rows.shape[0], dtype=np.int64) if repeats is None else repeats
        self._width = rows.shape[1]
        if self.groups is not None:
            self._add_to_groups(rows, repeats)
            return self
        rows = rows.sorted_indices()
        columns = rows.indices.astype(np.int32).repeat(rows.data).tobytes()
        spans = pairwise(np.append(0, rows.data.cumsum())[rows.indptr].tolist())
        for (start, end), count in zip(spans, repeats.tolist(), strict=True):
            self._distinct[columns[4 * start : 4 * end]] += count
        if len(self._distinct) > MAX_DISTINCT:
            self._add_to_groups(*self.table())
            self._distinct.clear()
        return self

    def table(self) -> tuple[sparse.csr_array, np.ndarray]:
        """Return the outcomes (n, width) and their row counts, sorted whatever the rows' order."""
        if self.groups is not None:
            return self.groups, np.ones(GROUPS, dtype=np.int64)
        keys = sorted(self._distinct)
        columns = np.frombuffer(b"".join(keys), dtype=np.int32).astype(np.int64)
        starts = np.cumsum([0, *(len(key) // 4 for key in keys)])
        table = sparse.csr_array((np.ones_like(columns), columns, starts), (len(keys), self._width))
        table.sum_duplicates()
        return table, np.array([self._distinct[key] for key in keys])

    def totals(self) -> np.ndarray:
        table, sizes = self.table()
        return table.T @ sizes

    def _add_to_groups(self, rows: sparse.csr_array, repeats: np.ndarray) -> None:
        # An outcome with more rows than there are groups is dealt in one draw, not row by row.
        common = repeats > GROUPS
        singles = np.repeat(np.flatnonzero(~common), repeats[~common])
        where = self._random.integers(GROUPS, size=len(singles)), singles
        dealt = sparse.csr_array((np.ones_like(singles), where), shape=(GROUPS, len(repeats)))
        shares = self._random.multinomial(repeats[common], np.full(GROUPS, 1 / GROUPS))
        sums = dealt @ rows + sparse.csr_array(shares.T) @ rows[common]
        if self.groups is not None:
            self.groups.resize(sums.shape)
            sums = sums + self.groups
        self.groups = sums
