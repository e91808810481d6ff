"""Represent each test row by its outcome, a vector of counts from which every score follows.

A row's outcome is a sparse 0/1 vector with 2 + 3 * n_labels columns:

    [1, the row is entirely right, then for each label: true positive, predicted, true]

Summing the outcomes of any rows gives their `ConfusionCounts`. Many rows have the same outcome, so
a bootstrap needs only the distinct outcomes and the number of rows with each. A label's three
columns are adjacent, so that a label first seen in a later batch can be appended.
"""

from collections import Counter
from itertools import pairwise

import numpy as np
from scipy import sparse

from textclf_torch.evaluation.coverage import is_abstention
from textclf_torch.evaluation.ordinal import ordinal_scores
from textclf_torch.evaluation.scores import ConfusionCounts, overall_scores

MAX_DISTINCT = 20_000
N_BUCKETS = 2_048
# The first two columns of an outcome vector.
ROWS_COLUMN, RIGHT_COLUMN = 0, 1


def label_columns(label: int) -> list[int]:
    """Return a label's three columns in an outcome vector: true positive, predicted and true."""
    return [2 + 3 * label, 3 + 3 * label, 4 + 3 * label]


def indicators(labels: np.ndarray, n_labels: int) -> sparse.csr_array:
    """Return labels as a 0/1 CSR matrix of shape (n, n_labels).

    `labels` holds class indices, shape (n,), or is a dense 0/1 matrix. A -1 gives no entry.
    """
    if labels.ndim == 2:
        rows, columns = np.nonzero(labels > 0)
    else:
        rows = np.flatnonzero(labels >= 0)
        columns = labels[rows]
    return sparse.csr_array((np.ones_like(rows), (rows, columns)), (len(labels), n_labels))


def row_outcomes(gold: np.ndarray, predicted: np.ndarray, n_labels: int) -> sparse.csr_array:
    """Return each row's outcome vector, from the label arrays that `encode` returns."""
    abstained = is_abstention(predicted)
    return outcomes(indicators(gold, n_labels), indicators(predicted, n_labels), abstained)


def outcomes(
    gold: sparse.csr_array, predicted: sparse.csr_array, abstained: np.ndarray
) -> sparse.csr_array:
    """Return each row's outcome vector, shape (n, 2 + 3 * n_labels), from 0/1 label matrices.

    A row on which the system abstained never counts as right, even if it has no true label.
    """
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
    """Return the indices of the rows in which two CSR matrices differ."""
    return np.flatnonzero(np.diff((a != b).indptr))


def as_counts(totals: np.ndarray) -> ConfusionCounts:
    """Split summed outcome vectors, shape (..., 2 + 3 * n_labels), into `ConfusionCounts`."""
    return ConfusionCounts(
        totals[..., 0], totals[..., 1], *(totals[..., first::3] for first in (2, 3, 4))
    )


def mean_scores(
    totals: np.ndarray, n_seeds: int, *, ordinal: bool = False
) -> dict[str, np.ndarray]:
    """Return the mean of each score over several runs of one system, each with its own seed.

    The last axis of `totals` holds the summed outcomes of the `n_seeds` runs, one after another.
    With `ordinal`, it holds the sums of their `step_table`s instead.
    """
    by_seed = totals.reshape(*totals.shape[:-1], n_seeds, -1)
    scores = ordinal_scores(by_seed) if ordinal else overall_scores(as_counts(by_seed))
    return {key: values.mean(-1) for key, values in scores.items()}


class OutcomeCounts:
    """Counts how many test rows have each distinct outcome vector, batch by batch.

    To bound memory, it switches to buckets once there are over MAX_DISTINCT distinct outcomes. Each
    row is then added to one of N_BUCKETS random buckets, and only the buckets' sums are kept. The
    totals stay exact, and the buckets are independent, so a bootstrap can resample them as rows.
    """

    def __init__(self, seed: int) -> None:
        self._distinct: Counter[bytes] = Counter()
        self.buckets: sparse.csr_array | None = None
        self._width = 0
        self._random = np.random.default_rng([seed, 1])

    def add(self, rows: sparse.csr_array, repeats: np.ndarray | None = None) -> "OutcomeCounts":
        """Count each of `rows` as many times as `repeats` says, or else once, and return self.

        A row of the matrix is one test row's outcome, or the sum of the outcomes of a group.
        """
        repeats = np.ones(rows.shape[0], dtype=np.int64) if repeats is None else repeats
        self._width = rows.shape[1]
        if self.buckets is not None:
            self._add_to_buckets(rows, repeats)
            return self
        # An outcome's key is the bytes of its column indices, each repeated by its count.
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
        """Return the distinct outcomes as rows of a CSR matrix, and how often each was counted.

        The outcomes are sorted, so the order in which the rows were added does not matter.
        """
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
