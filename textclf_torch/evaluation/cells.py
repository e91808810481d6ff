"""Test rows reduced to their distinct outcomes, which is all that a bootstrap needs.

An outcome is a sparse 0/1 vector: [1, entirely right, then for each label: hit, predicted, gold].
A sum of outcomes is a `Counts`. Label-major columns let new labels join at the end.
"""

from collections import Counter
from itertools import pairwise

import numpy as np
from scipy import sparse

from textclf_torch.evaluation.scores import Counts

MAX_CELLS = 20_000
GROUPS = 2_048


def indicators(labels: np.ndarray, n_labels: int) -> sparse.csr_array:
    """Return indices (n,) or a 0/1 matrix as a sparse (n, n_labels) matrix."""
    rows, columns = np.nonzero(labels) if labels.ndim == 2 else (np.arange(len(labels)), labels)
    ones = np.ones(len(rows), dtype=np.int64)
    return sparse.csr_array((ones, (rows, columns)), shape=(len(labels), n_labels))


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
    ones = np.ones(len(where[0]), dtype=np.int64)
    return sparse.csr_array((ones, where), shape=(n_rows, 2 + 3 * n_labels))


def as_counts(totals: np.ndarray) -> Counts:
    """Name the columns of summed outcomes, shape (..., 2 + 3 * n_labels)."""
    return Counts(
        totals[..., 0], totals[..., 1], totals[..., 2::3], totals[..., 3::3], totals[..., 4::3]
    )


class Cells:
    """The distinct outcomes and how many rows have each.

    Past MAX_CELLS, rows are dealt at random into GROUPS groups and only each group's sum is kept.
    The totals stay exact, and the groups are independent, so they can be resampled as rows are.
    """

    def __init__(self, seed: int) -> None:
        self._distinct: Counter[bytes] = Counter()
        self._groups: sparse.csr_array | None = None
        self._width = 0
        self._random = np.random.default_rng([seed, 1])

    @property
    def grouped(self) -> bool:
        return self._groups is not None

    def add(self, rows: sparse.csr_array, repeats: np.ndarray) -> None:
        """Count each outcome in `rows` as many times as `repeats` says."""
        self._width = rows.shape[1]
        if self.grouped:
            self._deal(rows, repeats)
            return
        columns = rows.sorted_indices().indices.astype(np.int32).tobytes()
        spans = pairwise(rows.indptr.tolist())
        for (start, end), count in zip(spans, repeats.tolist(), strict=True):
            self._distinct[columns[4 * start : 4 * end]] += count
        if len(self._distinct) > MAX_CELLS:
            self._deal(*self.table())
            self._distinct.clear()

    def table(self) -> tuple[sparse.csr_array, np.ndarray]:
        """Return the cells (n_cells, width) and their sizes, in an order that ignores the rows'."""
        if self._groups is not None:
            return self._groups, np.ones(GROUPS, dtype=np.int64)
        keys = sorted(self._distinct)
        columns = np.frombuffer(b"".join(keys), dtype=np.int32).astype(np.int64)
        starts = np.cumsum([0, *(len(key) // 4 for key in keys)])
        cells = sparse.csr_array(
            (np.ones_like(columns), columns, starts), shape=(len(keys), self._width)
        )
        return cells, np.array([self._distinct[key] for key in keys])

    def totals(self) -> np.ndarray:
        cells, sizes = self.table()
        return cells.T @ sizes

    def _deal(self, rows: sparse.csr_array, repeats: np.ndarray) -> None:
        # An outcome with more rows than there are groups is dealt in one draw, not row by row.
        common = repeats > GROUPS
        singles = np.repeat(np.flatnonzero(~common), repeats[~common])
        where = self._random.integers(GROUPS, size=len(singles)), singles
        dealt = sparse.csr_array((np.ones_like(singles), where), shape=(GROUPS, len(repeats)))
        shares = self._random.multinomial(repeats[common], np.full(GROUPS, 1 / GROUPS))
        sums = dealt @ rows + sparse.csr_array(shares.T) @ rows[common]
        if self._groups is not None:
            self._groups.resize(sums.shape)
            sums = sums + self._groups
        self._groups = sums
