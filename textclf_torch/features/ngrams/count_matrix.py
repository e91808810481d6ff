"""Count each text's terms into a sparse row, and join those rows into one CSR matrix.

A block of terms gives `FoundTerms`, which lists the column of every occurrence. `counted` sorts
each text's list and counts the repeats. `stack` joins the results of all blocks and threads.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import scipy

from textclf_torch._kernels.threads import kernel, map_threads
from textclf_torch.errors import InputError

MAX_NONZEROS = 2**31 - 1


class CsrArrays(NamedTuple):
    """The three arrays of a CSR matrix with sorted columns. It is cheaper to make than SciPy's."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray

    def to_csr(self, n_columns: int) -> scipy.sparse.csr_matrix:
        arrays = (self.data, self.indices, self.indptr.astype(np.int32))
        if len(self.indptr) != 2:
            return scipy.sparse.csr_matrix(arrays, shape=(len(self.indptr) - 1, n_columns))
        # SciPy's constructor would take a fifth of the time needed to predict one text.
        row = copy.copy(_empty_row(n_columns))
        row.data, row.indices, row.indptr = arrays
        return row


@lru_cache(16)
def _empty_row(n_columns: int) -> scipy.sparse.csr_matrix:
    return scipy.sparse.csr_matrix((1, n_columns), dtype=np.float32)


class BlockCounts(NamedTuple):
    """The counts of one block of terms, such as the words, with one CSR row for each text.

    `lengths` has each text's total number of such terms, including those not in the vocabulary.
    """

    rows: CsrArrays
    lengths: np.ndarray


class FoundTerms(NamedTuple):
    """The column of every occurrence of a term in some texts, before the occurrences are counted.

    Text i has `columns[bounds[i]:bounds[i + 1]]`, in which -1 is a term that is not in the
    vocabulary. `lengths[i]` is the text's total number of terms, including the unknown ones.
    """

    columns: np.ndarray
    bounds: np.ndarray
    lengths: np.ndarray

    def counted(self, n_columns: int) -> BlockCounts:
        """Count the occurrences into one sparse row for each text. This overwrites `columns`."""
        rows = _count(self.columns, self.bounds, max(n_columns - 1, 1).bit_length())
        return BlockCounts(CsrArrays(*rows), self.lengths)


def allocate(sizes: np.ndarray) -> CsrArrays:
    """Allocate a CSR matrix whose row i has `sizes[i]` entries, for the caller to fill in."""
    indptr = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, out=indptr[1:])
    check_nonzeros(indptr[-1])
    return CsrArrays(np.empty(indptr[-1], np.float32), np.empty(indptr[-1], np.int32), indptr)


def row_extents(indptr: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each of the given rows starts and ends among a CSR matrix's entries."""
    return indptr[rows].astype(np.int64), indptr[rows + 1].astype(np.int64)


def check_nonzeros(n_values: int) -> None:
    if n_values > MAX_NONZEROS:
        raise InputError(
            f"The feature matrix would have {n_values:,} non-zeros; the limit is "
            f"{MAX_NONZEROS:,}. Use fewer or shorter n-grams, or set `streaming=True`."
        )


def stack(chunks: Sequence[Sequence[CsrArrays]], first_columns: Iterable[int]) -> CsrArrays:
    """Join a grid of CSR matrices into one, as `scipy.sparse.bmat` would.

    `chunks[i][j]` has the rows of the i-th chunk of texts and the columns of the j-th block of
    terms. `first_columns[j]` is the column of the result at which block j starts.
    """
    if len(chunks) == 1 == len(chunks[0]):
        return chunks[0][0]
    sizes = [sum(part.indptr[1:] - part.indptr[:-1] for part in chunk) for chunk in chunks]
    whole = allocate(np.concatenate(sizes))

    def fill(chunk: Sequence[CsrArrays], first_row: int) -> None:
        cursors = whole.indptr[first_row : first_row + len(chunk[0].indptr) - 1].copy()
        for part, first_column in zip(chunk, first_columns, strict=False):
            _copy_block(*part, first_column, cursors, whole.data, whole.indices)

    map_threads(fill, chunks, [0, *accumulate(len(chunk[0].indptr) - 1 for chunk in chunks)])
    return whole


@kernel
def _copy_block(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    first_column: int,
    cursors: np.ndarray,
    out_data: np.ndarray,
    out_indices: np.ndarray,
) -> None:
    """Copy one CSR matrix into the arrays of a wider one, adding `first_column` to its columns.

    Row i is written at the position `cursors[i]`, which is then advanced past the new entries.
    """
    for row in range(len(cursors)):
        start, end = indptr[row], indptr[row + 1]
        values, columns = data[start:end], indices[start:end]
        to_values, to_columns = out_data[cursors[row] :], out_indices[cursors[row] :]
        for i in range(end - start):
            to_values[i] = values[i]
            to_columns[i] = columns[i] + first_column
        cursors[row] += end - start


@kernel
def _insertion_sort(values: np.ndarray) -> None:
    for i in range(1, len(values)):
        value, j = values[i], i
        while j > 0 and values[j - 1] > value:
            values[j] = values[j - 1]
            j -= 1
        values[j] = value


@kernel
def _radix_pass(source: np.ndarray, target: np.ndarray, shift: int, histogram: np.ndarray) -> None:
    """Do one pass of a radix sort: copy `source` to `target`, stably ordered by one digit.

    The digit is `(value >> shift) % len(histogram)`. `histogram` is scratch space.
    """
    mask = len(histogram) - 1
    histogram[:] = 0
    for i in range(len(source)):
        histogram[np.uint64((source[i] >> shift) & mask)] += 1
    total = 0
    for value in range(len(histogram)):
        total, histogram[value] = total + histogram[value], total
    for i in range(len(source)):
        digit = np.uint64((source[i] >> shift) & mask)
        target[histogram[digit]] = source[i]
        histogram[digit] += 1


@kernel
def _sort(values: np.ndarray, spare: np.ndarray, histogram: np.ndarray, bits: int) -> np.ndarray:
    """Sort non-negative integers of at most `bits` bits, and return the sorted array.

    `spare` and `histogram` are scratch space. The array that is returned is `values` or `spare`.
    """
    if len(values) <= 40:
        _insertion_sort(values)
        return values
    passes = -(-bits // (11 if len(values) > 600 else 9))
    width = -(-bits // passes)
    for done in range(passes):
        _radix_pass(values, spare, done * width, histogram[: 1 << width])
        values, spare = spare, values
    return values


@kernel
def _count(columns: np.ndarray, bounds: np.ndarray, bits: int) -> tuple[np.ndarray, ...]:
    """Count how often each column occurs in each text, and return CSR (data, indices, indptr).

    Text i is `columns[bounds[i]:bounds[i + 1]]`. A column of -1 is skipped, and the others must fit
    in `bits` bits. `columns` is overwritten.
    """
    # Sorting each row needs no array the size of the vocabulary, so one short text stays cheap.
    data = np.empty(len(columns), np.float32)
    indices = np.empty(len(columns), np.int32)
    indptr = np.empty(len(bounds), np.int64)
    spare = np.empty(len(columns), np.int32)
    histogram = np.empty(1 << 11, np.uint32)
    indptr[0] = count = 0
    for row in range(len(bounds) - 1):
        values = columns[bounds[row] : bounds[row + 1]]
        size = 0
        for i in range(len(values)):
            value = values[i]
            values[np.uint64(size)] = value
            size += value >= 0
        values = _sort(values[:size], spare[:size], histogram, bits)
        previous, run = -1, 0
        for i in range(size):
            new = values[i] != previous
            previous = values[i]
            count += new
            run = run * (not new) + 1
            indices[np.uint64(count - 1)], data[np.uint64(count - 1)] = previous, run
        indptr[row + 1] = count
    return data[:count], indices[:count], indptr
