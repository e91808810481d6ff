"""Raw term counts, kept so that cross-validation and searches tokenize the texts only once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy

from textclf_torch._core.copies import first_copies
from textclf_torch._kernels.threads import balanced_slices, kernel, map_threads
from textclf_torch.data.copies import copy_keys
from textclf_torch.errors import InputError
from textclf_torch.features.ngrams.count_matrix import MAX_NONZEROS, row_extents
from textclf_torch.features.ngrams.terms import Terms
from textclf_torch.features.weighting import Scheme, weigh_counts


@dataclass(frozen=True, eq=False)
class Counts:
    """The raw count of every term in some texts, before any term is pruned or weighted.

    `source` is a matrix that several `Counts` may share, and this one is its rows `source[rows]`.
    So `take` selects from `rows`, and never copies the matrix. `terms` is the vocabulary of the
    columns, and `settings` has the settings that affect counting, from `NgramSettings.counting()`.
    """

    source: scipy.sparse.csr_matrix
    rows: np.ndarray
    lengths: np.ndarray
    """Each row's number of terms in each block, shape (n_rows, n_blocks)."""
    terms: Terms
    settings: dict[str, Any]
    copies: np.ndarray | None = None
    """A key for each row, which is equal for rows whose texts are copies or near-copies. Only
    `min_phrase_df` needs it, so it is None if no learnt term can have several words."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def matrix(self) -> scipy.sparse.csr_matrix:
        """The counts as float32 CSR, shape (n_rows, n_terms)."""
        whole = np.array_equal(self.rows, np.arange(self.source.shape[0]))
        return self.source if whole else self.source[self.rows]

    @property
    def blocks(self) -> np.ndarray:
        """For each column, the kind of term that it counts, as an index into `block_names`."""
        return self.terms.per_column(np.arange(len(self.terms.blocks), dtype=np.int8))

    @property
    def block_names(self) -> list[str]:
        return [block.name for block in self.terms.blocks]

    def take(self, rows: Any) -> Counts:
        """Return the given rows: indices (which may repeat), a mask or a slice."""
        lengths = np.ascontiguousarray(self.lengths[rows])
        copies = None if self.copies is None else self.copies[rows]
        return replace(self, rows=self.rows[rows], lengths=lengths, copies=copies)

    __getitem__ = take

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.terms)

    @property
    def nnz(self) -> int:
        starts, ends = self.extents()
        return int((ends - starts).sum())

    def on_host(self) -> Counts:
        """Return the counts in CPU memory. Only `DeviceCounts` has anything to copy."""
        return self

    def weighted(self, columns: np.ndarray | None, idf: np.ndarray, scheme: Scheme) -> Any:
        """Return the weighted features, such as TF-IDF, as a CSR matrix on the counts' device.

        Column j moves to `columns[j]`, or is dropped if that is -1. None keeps every column. `idf`
        has one value for each column of the result.
        """
        return weigh_counts(
            self.source, self.rows, self.lengths, self.terms.edges, columns, idf, scheme
        )

    def extents(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's start and end in the `data` and `indices` of the matrix `source`."""
        return row_extents(self.source.indptr, self.rows)

    def document_frequencies(self) -> np.ndarray:
        """Return the number of rows that have each term, shape (n_terms,)."""
        return self._column_sums(np.int32, presence=True).astype(np.int64)

    def with_copies_of(self, texts: list[str]) -> Self:
        """Return these counts with `copies` filled in, which records the rows that are duplicates.

        `texts` must be the texts that were counted. Only `min_phrase_df` uses `copies`, so it stays
        None if no learnt term can have several words.
        """
        return replace(self, copies=copy_keys(texts)) if self.terms.may_learn_phrases else self

    def frequencies_among_copies(self) -> np.ndarray:
        """Return how much duplicate texts inflate each term's document frequency, shape (n_terms,).

        Subtracting it from the document frequency counts each group of copies once. For example, a
        term that occurs only in three copies of one text gets 2, and 3 - 2 = 1.
        """
        firsts = np.arange(len(self)) if self.copies is None else first_copies(self.copies)
        rows = np.flatnonzero(np.bincount(firsts, minlength=len(self))[firsts] > 1)
        if not len(rows):
            return np.zeros(len(self.terms), np.int64)
        matrix = self.take(rows).matrix
        members = np.ones(len(rows), np.float32), (firsts[rows], np.arange(len(rows)))
        by_group = scipy.sparse.csr_matrix(members) @ matrix
        in_rows, in_groups = (
            np.bincount(part.indices, minlength=len(self.terms)) for part in (matrix, by_group)
        )
        return in_rows - in_groups

    def term_frequencies(self) -> np.ndarray:
        """Return the total count of each term, shape (n_terms,)."""
        return self._column_sums(np.int64, presence=False)

    def _column_sums(self, dtype: type, presence: bool) -> np.ndarray:
        """Sum each column over the rows. With `presence`, every non-zero entry counts as 1."""
        starts, ends = self.extents()
        data, indices = self.source.data, self.source.indices

        def add(rows: slice) -> np.ndarray:
            sums: np.ndarray = np.zeros(len(self.terms), dtype)
            _add_rows(data, indices, starts[rows], ends[rows], presence, sums)
            return sums

        return np.add.reduce(map_threads(add, balanced_slices(ends - starts, MAX_NONZEROS)))


def restore_counts(matrix: Any, terms: Terms, settings: dict[str, Any]) -> Counts:
    """Rebuild `Counts` from a `Counts.matrix` that was stored on disk, after validating it."""
    matrix = scipy.sparse.csr_matrix(matrix, dtype=np.float32)
    if matrix.shape[1] != len(terms):
        raise InputError(
            f"The stored counts have {matrix.shape[1]:,} columns, but these settings give "
            f"{len(terms):,}. Count the texts again."
        )
    try:
        matrix.check_format(full_check=True)
    except ValueError as error:
        raise InputError(
            f"The stored counts are damaged ({error}). Count the texts again."
        ) from error
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    lengths = np.zeros((matrix.shape[0], len(terms.blocks)), np.int64)
    _block_totals(matrix.data, matrix.indices, matrix.indptr, terms.edges, lengths)
    lengths[:, [block.fixed for block in terms.blocks]] = 1
    return Counts(matrix, np.arange(matrix.shape[0]), lengths, terms, settings)


@kernel
def _add_rows(
    data: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    presence: bool,
    sums: np.ndarray,
) -> None:
    """Add CSR rows to the column totals `sums`. With `presence`, add 1 for each entry instead.

    Row i is the entries from `starts[i]` to `ends[i]` of `data` and `indices`.
    """
    for row in range(len(starts)):
        for i in range(np.uint64(starts[row]), np.uint64(ends[row])):
            sums[np.uint64(indices[i])] += 1 if presence else int(data[i])


@kernel
def _block_totals(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, edges: np.ndarray, totals: np.ndarray
) -> None:
    """Add each CSR row's counts to `totals`, shape (rows, blocks), summing within each block.

    Block b has the columns from `edges[b]` to `edges[b + 1]`. Each row's columns must be sorted.
    """
    for row in range(len(totals)):
        block = 0
        for i in range(indptr[row], indptr[row + 1]):
            while indices[i] >= edges[block + 1]:
                block += 1
            totals[row, block] += int(data[i])
