"""Products and checks on SciPy's CSR matrices, with no torch."""

import numpy as np
from scipy.sparse import csr_matrix

from textclf_torch._kernels.intrinsics import AHEAD, add_row, prefetch, row_tail
from textclf_torch._kernels.threads import kernel, map_threads, shares

# Below this many multiplications, loading a kernel costs more than it saves.
_SMALL_PRODUCT = 2_000_000


def multiply(matrix: csr_matrix, weights: np.ndarray) -> np.ndarray:
    """Return matrix @ weights, for contiguous float32 weights of shape (columns, k)."""
    k = weights.shape[1]
    if matrix.nnz * k < _SMALL_PRODUCT:
        return matrix @ weights
    out = np.zeros((matrix.shape[0], k), np.float32)

    def fill(rows: slice) -> None:
        offsets = matrix.indptr[rows.start : rows.stop + 1]
        _gather(offsets, matrix.indices, matrix.data, weights, out[rows], row_tail(k))

    map_threads(fill, shares(np.diff(matrix.indptr)))
    return out


@kernel
def _gather(
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    tail: tuple[int, ...],
) -> None:
    width, last = out.shape[1], np.uint64(len(columns) - 1)
    for row in range(len(out)):
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            prefetch(weights, np.int64(columns[min(entry + np.uint64(AHEAD), last)]) * width)
            add_row(out, row, values[entry], weights, columns[entry], tail)


@kernel
def has_repeats(offsets: np.ndarray, columns: np.ndarray, n_columns: int) -> bool:
    """Tell whether a row has a column twice, with no sorting. Columns must be in range."""
    last_row = np.full(n_columns, -1, np.int64)
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            if last_row[columns[entry]] == row:
                return True
            last_row[columns[entry]] = row
    return False
