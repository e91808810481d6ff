"""Multiply, slice and check SciPy's CSR matrices with fast kernels, without importing PyTorch.

Kernels take a CSR matrix X as three arrays: `offsets`, `columns` and `values`, which SciPy calls
`indptr`, `indices` and `data`.
"""

from __future__ import annotations

import numpy as np
import scipy

from textclf_torch._kernels.intrinsics import AHEAD, LANES, Array, Tail, add_row, prefetch, row_tail
from textclf_torch._kernels.threads import balanced_slices, kernel, map_threads

# Below this many multiplications, loading a kernel costs more than it saves.
_SMALL_PRODUCT = 2_000_000
# Only this many floats of a row of weights are prefetched. The CPU predicts the reads that follow.
_PREFETCHED = 128


def multiply(matrix: scipy.sparse.csr_matrix, weights: Array) -> Array:
    """Return matrix @ weights, for contiguous float32 weights of shape (columns, k)."""
    if matrix.nnz * weights.shape[1] < _SMALL_PRODUCT:
        return matrix @ weights
    return gather(matrix.indptr, matrix.indices, matrix.data, weights)


def gather(offsets: Array, columns: Array, values: Array, weights: Array) -> Array:
    """Return X @ weights, shape (rows, k), for the CSR matrix X, using every core.

    `weights` is contiguous float32 of shape (columns, k). Unlike `multiply`, this function uses the
    compiled kernel even for a small matrix.
    """
    out = np.zeros((len(offsets) - 1, weights.shape[1]), np.float32)
    tail = row_tail(weights.shape[1])

    def fill(rows: slice) -> None:
        gather_rows(offsets[rows.start : rows.stop + 1], columns, values, weights, out[rows], tail)

    map_threads(fill, balanced_slices(np.diff(offsets)))
    return out


def take_columns(
    matrix: scipy.sparse.csr_matrix, columns: Array, *, overwrite: bool = False
) -> scipy.sparse.csr_matrix:
    """Return `matrix[:, columns]`, several times faster than SciPy. `columns` has no repeats.

    With `overwrite`, the result reuses the memory of `matrix`, which must not be used again.
    """
    places = np.full(matrix.shape[1], -1, matrix.indices.dtype)
    places[columns] = np.arange(len(columns))
    starts, ends = matrix.indptr[:-1], matrix.indptr[1:]
    offsets = np.zeros_like(matrix.indptr)
    np.cumsum(count_kept(matrix.indices, starts, ends, places >= 0), out=offsets[1:])
    values, indices = (
        part[: offsets[-1]] if overwrite else np.empty(offsets[-1], part.dtype)
        for part in (matrix.data, matrix.indices)
    )

    def fill(rows: slice) -> None:
        source = matrix.data, matrix.indices, starts[rows]
        _keep_columns(source, places, (values, indices, offsets[rows.start : rows.stop + 1]))

    map_threads(fill, [slice(0, len(starts))] if overwrite else balanced_slices(ends - starts))
    return scipy.sparse.csr_matrix((values, indices, offsets), shape=(len(starts), len(columns)))


def count_kept(columns: Array, starts: Array, ends: Array, kept: Array) -> Array:
    """Count each CSR row's entries whose column is true in the mask `kept`, using every core.

    Row i has the columns `columns[starts[i]:ends[i]]`.
    """
    starts, ends = starts.astype(np.int64), ends.astype(np.int64)
    parts = balanced_slices(ends - starts)
    return np.concatenate(
        map_threads(lambda rows: _count_kept(columns, starts[rows], ends[rows], kept), parts)
    )


@kernel
def _count_kept(columns: Array, starts: Array, ends: Array, kept: Array) -> Array:
    sizes = np.empty(len(starts), np.int64)
    for row in range(len(starts)):
        size = 0
        for entry in range(np.uint64(starts[row]), np.uint64(ends[row])):
            size += kept[np.uint64(columns[entry])]
        sizes[row] = size
    return sizes


@kernel
def _keep_columns(source: tuple[Array, ...], places: Array, out: tuple[Array, ...]) -> None:
    """Copy CSR rows into `out`, moving column j to `places[j]`, or dropping it if that is -1.

    `source` is (values, columns, each row's start). `out` is (values, columns, offsets), and its
    offsets must already be filled in.
    """
    values, columns, starts = source
    out_values, out_columns, out_offsets = out
    for row in range(len(starts)):
        entry, count = np.uint64(starts[row]), out_offsets[row]
        while count < out_offsets[row + 1]:
            place = places[np.uint64(columns[entry])]
            out_values[np.uint64(count)], out_columns[np.uint64(count)] = values[entry], place
            count += place >= 0
            entry += np.uint64(1)


@kernel
def gather_rows(
    offsets: Array, columns: Array, values: Array, weights: Array, out: Array, tail: Tail
) -> None:
    """Add X @ weights to `out` in place, for the CSR matrix X.

    `weights` has shape (columns, k) and `out` has shape (rows, k). Both are contiguous float32.
    `tail` is `row_tail(k)`.
    """
    width, last = out.shape[1], np.uint64(len(columns) - 1)
    for row in range(len(out)):
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            later = np.int64(columns[min(entry + np.uint64(AHEAD), last)]) * width
            for lane in range(0, min(width, _PREFETCHED), LANES):
                prefetch(weights, later + lane)
            prefetch(weights, later + width - 1)
            add_row(out, row, values[entry], weights, columns[entry], tail)


@kernel
def has_repeats(offsets: Array, columns: Array, n_columns: int) -> bool:
    """Tell whether any row of a CSR matrix lists the same column twice.

    The columns need not be sorted, but each must be from 0 to `n_columns` - 1.
    """
    last_row = np.full(n_columns, -1, np.int64)
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            if last_row[columns[entry]] == row:
                return True
            last_row[columns[entry]] = row
    return False
