"""Stores a sparse matrix as its entries in column order, for full passes on the CPU.

A hashed model is far larger than the cache, so a row-by-row product misses the cache at every
entry. In column order the weights are read sequentially, and only the few scores at random.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from textclf_torch._kernels.intrinsics import Array, Tail, add_row, row_tail
from textclf_torch._kernels.threads import kernel

_LONG_RUN = 32


@dataclass(frozen=True, eq=False)
class SortedEntries:
    """Offers the `BlockMatrix` products that an objective needs, but cannot select rows."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    n_rows: int

    @classmethod
    def from_scipy(cls, matrix: sp.csr_matrix) -> "SortedEntries":
        entries, n_rows = matrix.tocsc().tocoo(copy=False), matrix.shape[0]
        rows = entries.row.astype(np.uint16 if n_rows <= 2**16 else np.int32)
        return cls(rows, entries.col, entries.data.astype(np.float32, copy=False), n_rows)

    def __len__(self) -> int:
        return self.n_rows

    def __matmul__(self, dense: Tensor) -> Tensor:
        """Return X @ dense, (rows, k)."""
        scores = dense.new_zeros(self.n_rows, dense.shape[1])
        return self._add(scores, self.rows, dense, self.columns)

    def add_transposed_product(self, total: Tensor, dense: Tensor) -> Tensor:
        """Add X.T @ dense to a contiguous (columns, k) tensor, and return that."""
        return self._add(total, self.columns, dense, self.rows)

    def squared(self) -> "SortedEntries":
        return replace(self, values=np.square(self.values))

    def _add(self, out: Tensor, to: np.ndarray, dense: Tensor, origins: np.ndarray) -> Tensor:
        source = dense.detach().contiguous().numpy()
        _accumulate(out.numpy(), to, self.values, source, origins, row_tail(dense.shape[1]))
        return out


@kernel
def _accumulate(
    out: Array, to: Array, values: Array, source: Array, origins: Array, tail: Tail
) -> None:
    """out[to[e]] += values[e] * source[origins[e]] for every entry e."""
    n, one = np.uint64(len(values)), np.uint64(1)
    run, entry = np.zeros((1, out.shape[1]), np.float32), np.uint64(0)
    while entry < n:
        place, ahead = to[entry], entry + np.uint64(_LONG_RUN)
        if ahead >= n or to[ahead] != place:
            add_row(out, place, values[entry], source, origins[entry], tail)
            entry += one
            continue
        # Sum a frequent term separately: float32 would lose small addends beside a large total.
        while entry < n and to[entry] == place:
            add_row(run, 0, values[entry], source, origins[entry], tail)
            entry += one
        add_row(out, place, np.float32(1), run, 0, tail)
        run[:] = 0
