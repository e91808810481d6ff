"""Test rows reduced to their distinct outcomes, which is all that a bootstrap needs.

An outcome is a sparse 0/1 vector: [1, entirely right, then for each label: hit, predicted, gold].
A sum of outcomes is a `ConfusionCounts`. The columns go by label so that new labels can be added.
"""

from collections import Counter
from itertools import pairwise

import numpy as np
from scipy import sparse

from textclf_torch.evaluation.coverage import is_abstention
from textclf_torch.evaluation.scores import ConfusionCounts

MAX_DISTINCT = 20_000
N_BUCKETS = 2_048


def indicators(labels: np.ndarray, n_labels: int) -> sparse.csr_array:
    """Return indices (n,) or a 0/1 matrix as a sparse (n, n_labels) matrix. -1 is no label."""
    rows, *found = np.nonzero(labels > 0 if labels.ndim == 2 else labels >= 0)
    columns = found[0] if labels.ndim == 2 else labels[rows]
    return sparse.csr_array((np.ones_like(rows), (rows, columns)), (len(labels), n_labels))


def row_outcomes(gold: np.ndarray, predicted: np.ndarray, n_labels: int) -> sparse.csr_array:
    """Return the `outcomes` of the arrays that `encode` gives."""
    sides = indicators(gold, n_labels), indicators(predicted, n_labels)
    return outcomes(*sides, is_abstention(predicted))


def outcomes(
    gold: sparse.csr_array, predicted: sparse.csr_array, abstained: np.ndarray
) -> sparse.csr_array:
    """Return each row's outcome, shape (n, 2 + 3 * n_labels). An abstention is never right."""
    n_rows, n_labels = gold.shape
    right = np.flatnonzero((np.diff((gold != predicted).indptr) == 0) & ~abstained)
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

    Past MAX_DISTINCT outcomes, each row goes to a random bucket, and only the buckets' sums are
    kept. The totals stay exact, and the buckets are independent, so they can be resampled as rows.
    """

    def __init__(self, seed: int) -> None:
        self._distinct: Counter[bytes] = Counter()
        self.buckets: sparse.csr_array | None = None
        self._width = 0
        self._random = np.random.default_rng([seed, 1])

    def add(self, rows: sparse.csr_array, repeats: np.ndarray | None = None) -> "OutcomeCounts":
        """Count each row `repeats` times, or once. A row is an outcome, or the sum of a group's."""
        repeats = np.ones(rows.shape[0], dtype=np.int64) if repeats is None else repeats
        self._width = rows.shape[1]
        if self.buckets is not None:
            self._add_to_buckets(rows, repeats)
            return self
        rows = rows.sorted_indices()
        columns = rows.indices.astype(np.int32).repeat(rows.data).tobytes()
        spans = pairwise(np.append(0, rows.data.cumsum())[rows.indptr].tolist())
        for (start, end), count in zip(spans, repeats.tolist(), strict=True):
            self._distinct[columns[4 * start : 4 * end]] += count
        if len(self._distinct) > MAX_DISTINCT:
            self._add_to_buckets(*self.table())
            self._distinct.clear()
        return self

    def table(self) -> tuple[sparse.csr_array, np.ndarray]:
        """Return the outcomes (n, width) and their row counts, in an order fixed by content."""
        if self.buckets is not None:
            return self.buckets, np.ones(N_BUCKETS, dtype=np.int64)
        keys = sorted(self._distinct)
        columns = np.frombuffer(b"".join(keys), dtype=np.int32).astype(np.int64)
        starts = np.cumsum([0, *(len(key) // 4 for key in keys)])
        table = sparse.csr_array((np.ones_like(columns), columns, starts), (len(keys), self._width))
        table.sum_duplicates()
        return table, np.array([self._distinct[key] for key in keys])

    def totals(self) -> np.ndarray:
        table, sizes = self.table()
        return table.T @ sizes

    def _add_to_buckets(self, rows: sparse.csr_array, repeats: np.ndarray) -> None:
        # An outcome with more rows than there are buckets is spread in one draw, not row by row.
        common = repeats > N_BUCKETS
        singles = np.repeat(np.flatnonzero(~common), repeats[~common])
        where = self._random.integers(N_BUCKETS, size=len(singles)), singles
        assigned = sparse.csr_array((np.ones_like(singles), where), (N_BUCKETS, len(repeats)))
        shares = self._random.multinomial(repeats[common], np.full(N_BUCKETS, 1 / N_BUCKETS))
        sums = assigned @ rows + sparse.csr_array(shares.T) @ rows[common]
        if self.buckets is not None:
            self.buckets.resize(sums.shape)
            sums = sums + self.buckets
        self.buckets = sums
