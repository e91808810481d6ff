"""A CSR matrix on a device, and its two products: X @ W and X.T @ G."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

from textclf_torch._kernels.intrinsics import AHEAD, add_row, prefetch, row_tail
from textclf_torch._kernels.memory import zeros
from textclf_torch._kernels.products import gather
from textclf_torch._kernels.threads import kernel

_NUMPY_INDEX = {torch.int32: np.int32, torch.int64: np.int64}
_LONGEST_BAG = 512
# In floats of the dense factor and the result. While those fit the CPU's cache, `embedding_bag` is
# two to four times as fast as our kernel, which pays for waking threads and for fetching ahead.
_CACHED = 1 << 23


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Row i holds `values[offsets[i]:offsets[i + 1]]` at those `columns`.

    `bounds` is the host's copy of `offsets`, so that slicing rows never waits for a GPU. A GPU sums
    a row serially, so a transpose, where a common term's row is very long, has `long_rows` set and
    is summed in pieces.
    """

    offsets: Tensor
    columns: Tensor
    values: Tensor
    n_columns: int
    bounds: np.ndarray | None = None
    long_rows: bool = False

    @classmethod
    def from_scipy(cls, matrix: sp.csr_matrix, device: torch.device | str) -> "SparseRows":
        """Wrap a CSR matrix; on the CPU a float32 one is shared, not copied."""
        arrays = matrix.indptr, matrix.indices, matrix.data.astype(np.float32, copy=False)
        offsets, columns, values = (
            torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)
            for array in arrays
        )
        return cls(offsets, columns, values, matrix.shape[1], matrix.indptr)

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "SparseRows":
        csr = tensor.to_sparse_csr()
        return cls(csr.crow_indices(), csr.col_indices(), csr.values(), csr.shape[1])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def device(self) -> torch.device:
        return self.values.device

    def to_scipy(self) -> sp.csr_matrix:
        arrays = tuple(part.cpu().numpy() for part in (self.values, self.columns, self.offsets))
        return sp.csr_matrix(arrays, shape=(len(self), self.n_columns))

    def __matmul__(self, dense: Tensor) -> Tensor:
        """Return X @ dense, (rows, k), for dense of shape (columns, k). Has no gradient."""
        dense = dense.detach().contiguous()
        if not len(self.values):
            return dense.new_zeros(len(self), dense.shape[1])
        if dense.shape[1] == 1 and self.device.type == "cpu":
            # Faster for one column. On CUDA this is cuSPARSE, which does not repeat bit for bit.
            return torch.mv(self.tensor, dense[:, 0])[:, None]
        large = self.device.type == "cpu" and (len(self) + len(dense)) * dense.shape[1] > _CACHED
        if large and dense.dtype == self.values.dtype == torch.float32:
            parts = self.offsets, self.columns, self.values, dense
            return torch.from_numpy(gather(*(part.numpy() for part in parts)))
        if not self.long_rows:
            return _bag_sums(self.columns, dense, self.offsets, self.values)
        cuts, pieces, first_pieces = self._pieces
        return _bag_sums(pieces, _bag_sums(self.columns, dense, cuts, self.values), first_pieces)

    @cached_property
    def _pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        """Cut long rows. Return the pieces' offsets, their numbers, and each row's first piece."""
        steps = partial(torch.arange, dtype=self.offsets.dtype, device=self.device)
        cuts = torch.cat([self.offsets, steps(0, len(self.values), _LONGEST_BAG)]).sort().values
        return cuts, steps(len(cuts) - 1), torch.searchsorted(cuts, self.offsets).to(cuts.dtype)

    @cached_property
    def tensor(self) -> Tensor:
        """The matrix as a torch CSR tensor."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
            return torch.sparse_csr_tensor(
                self.offsets,
                self.columns,
                self.values,
                (len(self), self.n_columns),
                device=self.device,
                check_invariants=False,
            )

    def add_transposed_product(self, total: Tensor, dense: Tensor) -> Tensor:
        """Add X.T @ dense to a contiguous (columns, k) tensor, and return that."""
        if "T" in self.__dict__ or self.device.type != "cpu":
            return total.add_(self.T @ dense)
        parts = self.offsets, self.columns, self.values, dense.detach().contiguous(), total
        scatter_rows(*(part.numpy() for part in parts), row_tail(dense.shape[1]))
        return total

    def transposed_product(self, dense: Tensor) -> Tensor:
        """Return X.T @ dense, (columns, k)."""
        total = zeros(self.n_columns, dense.shape[1], device=self.device)
        return self.add_transposed_product(total, dense)

    @cached_property
    def T(self) -> "SparseRows":
        """The transpose. Once it is made, a gradient is as cheap as a product."""
        if self.device.type == "cpu":
            return SparseRows.from_scipy(self.to_scipy().tocsc().T, self.device)
        return self.transposed_by_sorting()

    def transposed_by_sorting(self) -> "SparseRows":
        """Transpose with tensor operations alone, so that a GPU's matrix never leaves it."""
        columns, order = torch.sort(self.columns, stable=True)
        edges = torch.arange(self.n_columns + 1, dtype=columns.dtype, device=self.device)
        offsets = torch.searchsorted(columns, edges).to(columns.dtype)
        rows = torch.repeat_interleave(self.offsets.diff(), output_size=len(columns))
        parts = offsets, rows[order].to(columns.dtype), self.values[order]
        return SparseRows(*parts, len(self), long_rows=len(self) > _LONGEST_BAG)

    def squared(self) -> "SparseRows":
        squared = replace(self, values=self.values.square())
        if "T" in self.__dict__:
            squared.__dict__["T"] = replace(self.T, values=self.T.values.square())
        return squared

    @cached_property
    def squared_norms(self) -> Tensor:
        """|x_i|^2 per row, (rows, 1)."""
        if self.device.type == "cpu":
            return torch.from_numpy(_squared_norms(self.offsets.numpy(), self.values.numpy()))
        return replace(self, values=self.values.square()) @ self.values.new_ones(self.n_columns, 1)

    @cached_property
    def _bounds(self) -> np.ndarray:
        return self.offsets.cpu().numpy() if self.bounds is None else self.bounds

    def slice(self, start: int, stop: int) -> "SparseRows":
        """Return rows start to stop, sharing their values."""
        first, last = int(self._bounds[start]), int(self._bounds[stop])
        offsets = self.offsets[start : stop + 1] - first
        return SparseRows(
            offsets, self.columns[first:last], self.values[first:last], self.n_columns
        )

    def take(self, rows: np.ndarray) -> "SparseRows":
        if self.device.type == "cpu":
            return SparseRows.from_scipy(self.to_scipy()[rows], self.device)
        return self.taken_by_gathering(rows)

    def taken_by_gathering(self, rows: np.ndarray) -> "SparseRows":
        """`take` with tensor operations alone."""
        lengths = np.diff(self._bounds)[rows]
        bounds = np.concatenate([[0], lengths.cumsum()]).astype(_NUMPY_INDEX[self.offsets.dtype])
        offsets = torch.from_numpy(bounds).to(self.device)
        shifts = torch.from_numpy(self._bounds[rows] - bounds[:-1]).to(self.device)
        size = int(bounds[-1])
        entries = shifts.repeat_interleave(offsets.diff(), output_size=size)
        entries = entries + torch.arange(size, device=self.device)
        columns, values = self.columns[entries], self.values[entries]
        return replace(self, offsets=offsets, columns=columns, values=values, bounds=bounds)

    def take_columns(self, columns: np.ndarray) -> "SparseRows":
        transposed = self.T.take(columns)
        taken = replace(transposed.T, long_rows=False)
        taken.__dict__["T"] = transposed
        return taken

    def compacted(self) -> tuple[Tensor, "SparseRows"]:
        """Return the columns in use, and the matrix over just those.

        Counting them would wait for a GPU. So there they are sorted and repeat, and the matrix
        uses the first copy of each.
        """
        if self.device.type == "cpu":
            used, columns = map(torch.from_numpy, _renumber(self.columns.numpy(), self.n_columns))
        else:
            used = self.columns.sort().values
            columns = torch.searchsorted(used, self.columns)
        compact = replace(self, columns=columns.to(self.offsets.dtype), n_columns=len(used))
        return used.long(), compact


def _bag_sums(
    rows: Tensor, dense: Tensor, offsets: Tensor, weights: Tensor | None = None
) -> Tensor:
    return F.embedding_bag(
        rows, dense, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


@kernel
def scatter_rows(
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    dense: np.ndarray,
    out: np.ndarray,
    tail: tuple[int, ...],
) -> None:
    """out += X.T @ dense, for a matrix that is used too few times to repay transposing."""
    width, last = out.shape[1], np.uint64(len(columns) - 1)
    for row in range(len(dense)):
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            later = columns[min(entry + np.uint64(AHEAD), last)] * width
            prefetch(out, later)
            prefetch(out, later + width - 1)
            add_row(out, columns[entry], values[entry], dense, row, tail)


@partial(kernel, fastmath={"reassoc", "contract"})
def _squared_norms(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    norms = np.empty((len(offsets) - 1, 1), np.float32)
    for row in range(len(norms)):
        norm = np.float32(0)
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            norm += values[entry] * values[entry]
        norms[row, 0] = norm
    return norms


@kernel
def _renumber(columns: np.ndarray, n_columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct columns as they first appear, and each entry's place among them."""
    # `places` is never cleared, which would cost its length: a place counts if `used` agrees.
    places = np.empty(n_columns, np.uint32)
    used, renumbered, count = np.empty_like(columns), np.empty_like(columns), 0
    for entry, column in enumerate(columns):
        if places[column] >= count or used[places[column]] != column:
            places[column], used[count] = count, column
            count += 1
        renumbered[entry] = places[column]
    return used[:count], renumbered


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: SparseRows, dense: Tensor) -> Tensor:
        ctx.rows = rows
        return rows @ dense

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, ctx.rows.transposed_product(gradient)


def product(rows: SparseRows, dense: Tensor) -> Tensor:
    """Return X @ dense, differentiable in `dense`."""
    return _Product.apply(rows, dense)
