"""A sparse matrix as its entries in column order, for full passes on the CPU.

A hashed model is far larger than the cache, so a product taken row by row waits for memory at every
entry. In column order the weights go by once, and only the scores, which are few, are out of order.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic
from torch import Tensor

_LANES = 16
_FULL = (0,) * _LANES
_LONG_RUN = 32


@dataclass(frozen=True, eq=False)
class SortedEntries:
    """Has the products of `SparseRows` that an objective takes, and no way to pick rows."""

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
        # A tuple's length is part of its type, so the kernel is compiled for this vector width.
        rest = (0,) * ((dense.shape[1] - 1) % _LANES + 1)
        source = dense.detach().contiguous().numpy()
        _accumulate(out.numpy(), to, self.values, source, origins, rest)
        return out


def _multiply_add(
    _typing: Any, out: Any, _at: Any, _factor: Any, source: Any, _origin: Any, lanes: Any
) -> tuple[Any, Any]:
    """out.flat[at:][:n] += factor * source.flat[origin:][:n], as one vector of n = len(lanes)."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector, index = ir.VectorType(ir.FloatType(), len(lanes)), ir.IntType(32)

        def pointer(which: int) -> Any:
            array = context.make_array(signature.args[which])(context, builder, arguments[which])
            first = builder.gep(array.data, [arguments[which + 1]])
            return builder.bitcast(first, vector.as_pointer())

        factors = builder.insert_element(vector(None), arguments[2], index(0))
        factors = builder.shuffle_vector(factors, factors, ir.VectorType(index, len(lanes))(None))
        term = builder.fmul(factors, builder.load(pointer(3), align=4))
        builder.store(builder.fadd(builder.load(pointer(0), align=4), term), pointer(0), align=4)

    return types.void(out, types.int64, types.float32, source, types.int64, lanes), generate


_add_vector: Any = intrinsic(_multiply_add)


@njit(cache=True, nogil=True)
def _accumulate(
    out: np.ndarray,
    to: np.ndarray,
    values: np.ndarray,
    source: np.ndarray,
    origins: np.ndarray,
    rest: tuple[int, ...],
) -> None:
    """out[to[e]] += values[e] * source[origins[e]] for every entry e."""
    k, n, one = out.shape[1], np.uint64(len(values)), np.uint64(1)
    whole = k - len(rest)

    def add(target: np.ndarray, at: int, factor: np.float32, other: np.ndarray, start: int) -> None:
        for lane in range(0, whole, _LANES):
            _add_vector(target, at + lane, factor, other, start + lane, _FULL)
        _add_vector(target, at + whole, factor, other, start + whole, rest)

    run, entry = np.zeros(k, np.float32), np.uint64(0)
    while entry < n:
        place, ahead = to[entry], entry + np.uint64(_LONG_RUN)
        if ahead >= n or to[ahead] != place:
            add(out, place * k, values[entry], source, origins[entry] * k)
            entry += one
            continue
        # A common term is summed apart: float32 would round each row away beside a large total.
        while entry < n and to[entry] == place:
            add(run, 0, values[entry], source, origins[entry] * k)
            entry += one
        add(out, place * k, np.float32(1), run, 0)
        run[:] = 0
