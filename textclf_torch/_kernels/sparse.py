"""A CSR matrix X on the CPU or a GPU, with the two products that training needs.

X @ W gives the scores for the weights W. X.T @ G gives the gradient of the weights, where G is the
gradient of the loss with respect to the scores.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor

from textclf_torch._kernels.intrinsics import AHEAD, Array, Tail, add_row, prefetch, row_tail
from textclf_torch._kernels.products import gather, take_columns
from textclf_torch._kernels.threads import kernel
from textclf_torch._kernels.torch_resources import zeros

_NUMPY_INDEX = {torch.int32: np.int32, torch.int64: np.int64}
# On a GPU, a long row is summed in pieces of at most this many entries.
_LONGEST_BAG = 512
# While the dense factor and the result hold at most this many floats, they fit the CPU's cache.
# `embedding_bag` is then 2 to 4 times as fast as `gather`, which wakes threads and prefetches.
_CACHE_FLOATS = 1 << 23
# `scale_columns` scales this many entries at a time.
_PIECE = 1 << 20


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A CSR matrix made of tensors. Row i has the entries from `offsets[i]` to `offsets[i + 1]`.

    Each entry has a column index in `columns` and a value in `values`. `host_offsets` is a NumPy
    copy of `offsets`, so that slicing rows never waits for a GPU.

    A GPU sums the entries of one row serially, which is slow for a very long row, such as a
    frequent term's row in a transposed matrix. If `long_rows` is true, a product first sums pieces
    of at most `_LONGEST_BAG` entries in parallel, and then adds up each row's pieces.
    """

    offsets: Tensor
    columns: Tensor
    values: Tensor
    n_columns: int
    host_offsets: Array | None = None
    long_rows: bool = False

    @classmethod
    def from_scipy(cls, matrix: sp.csr_matrix, device: torch.device | str) -> "SparseRows":
        """Convert a SciPy CSR matrix. On the CPU, a float32 matrix's arrays are not copied."""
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

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.n_columns

    def to(self, device: torch.device) -> "SparseRows":
        offsets, columns, values = (
            part.to(device) for part in (self.offsets, self.columns, self.values)
        )
        return replace(self, offsets=offsets, columns=columns, values=values)

    def arrays(self) -> tuple[Array, Array, Array]:
        """Return the offsets, columns and values as NumPy views, for a kernel. CPU only."""
        return self.offsets.numpy(), self.columns.numpy(), self.values.numpy()

    def to_scipy(self) -> sp.csr_matrix:
        arrays = tuple(part.cpu().numpy() for part in (self.values, self.columns, self.offsets))
        return sp.csr_matrix(arrays, shape=self.shape)

    def __matmul__(self, dense: Tensor) -> Tensor:
        """Return X @ dense, shape (rows, k), for `dense` of shape (columns, k).

        Autograd does not track this product. The function `product` is the differentiable version.
        """
        dense = dense.detach().contiguous()
        if not len(self.values):
            return dense.new_zeros(len(self), dense.shape[1])
        if dense.shape[1] == 1 and self.device.type == "cpu":
            # `mv` is faster for one column, but on CUDA its cuSPARSE kernel is nondeterministic.
            return torch.mv(self.tensor, dense[:, 0])[:, None]
        large = (
            self.device.type == "cpu" and (len(self) + len(dense)) * dense.shape[1] > _CACHE_FLOATS
        )
        if large and dense.dtype == self.values.dtype == torch.float32:
            return torch.from_numpy(gather(*self.arrays(), dense.numpy()))
        if not self.long_rows:
            return _bag_sums(self.columns, dense, self.offsets, self.values)
        cuts, pieces, first_pieces = self._pieces
        return _bag_sums(pieces, _bag_sums(self.columns, dense, cuts, self.values), first_pieces)

    @cached_property
    def _pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rows cut into pieces of at most `_LONGEST_BAG` entries, for summing in two passes.

        The first tensor has each piece's offset among the entries, for the pass that sums each
        piece. The other two are for the pass that sums each row's pieces: `arange(n_pieces)`, and
        each row's offset among the pieces.
        """
        steps = partial(torch.arange, dtype=self.offsets.dtype, device=self.device)
        cuts = torch.cat([self.offsets, steps(0, len(self.values), _LONGEST_BAG)]).sort().values
        return cuts, steps(len(cuts) - 1), torch.searchsorted(cuts, self.offsets).to(cuts.dtype)

    @cached_property
    def tensor(self) -> Tensor:
        """The matrix as a torch CSR tensor."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
            csr = self.offsets, self.columns, self.values, self.shape
            return torch.sparse_csr_tensor(*csr, device=self.device, check_invariants=False)

    def add_transposed_product(self, total: Tensor, dense: Tensor) -> Tensor:
        """Add X.T @ dense to `total` in place, and return `total`.

        `dense` has shape (rows, k). `total` has shape (columns, k) and must be contiguous.
        """
        if "T" in self.__dict__ or self.device.type != "cpu":
            return total.add_(self.T @ dense)
        factor = dense.detach().contiguous().numpy()
        scatter_rows(*self.arrays(), factor, total.numpy(), row_tail(dense.shape[1]))
        return total

    def transposed_product(self, dense: Tensor) -> Tensor:
        """Return X.T @ dense, shape (columns, k), for `dense` of shape (rows, k)."""
        if "T" in self.__dict__ or self.device.type != "cpu":
            return self.T @ dense
        total = zeros(self.n_columns, dense.shape[1], device=self.device)
        return self.add_transposed_product(total, dense)

    @cached_property
    def T(self) -> "SparseRows":
        """The transpose. Once it is cached, X.T @ G is as cheap as X @ W."""
        if self.device.type == "cpu":
            return SparseRows.from_scipy(self.to_scipy().tocsc().T, self.device)
        return self.transposed_by_sorting()

    def transposed_by_sorting(self) -> "SparseRows":
        """Transpose with tensor operations alone, so that the matrix stays on its GPU."""
        columns, order = torch.sort(self.columns, stable=True)
        parts = self.entry_rows()[order], self.values[order]
        return _from_sorted(columns, self._column_edges(), *parts, len(self))

    def entry_rows(self) -> Tensor:
        """Return the row index of each stored entry, as in the COO format."""
        rows = torch.repeat_interleave(self.offsets.diff(), output_size=len(self.values))
        return rows.to(self.columns.dtype)

    def _column_edges(self) -> Tensor:
        return torch.arange(self.n_columns + 1, dtype=self.columns.dtype, device=self.device)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "SparseRows":
        """Return a copy of the matrix with the elementwise `function` applied to the values.

        A cached transpose is mapped too, so that the copy need not sort its entries again.
        """
        mapped = replace(self, values=function(self.values))
        if "T" in self.__dict__ or self.device.type != "cpu":
            mapped.__dict__["T"] = replace(self.T, values=function(self.T.values))
        return mapped

    def squared(self) -> "SparseRows":
        return self.mapped(torch.square)

    @cached_property
    def has_negative_values(self) -> bool:
        return bool(len(self.values) and self.values.min() < 0)

    @cached_property
    def squared_norms(self) -> Tensor:
        """The squared Euclidean norm of each row, shape (rows, 1)."""
        if self.device.type == "cpu":
            return torch.from_numpy(_squared_norms(self.offsets.numpy(), self.values.numpy()))
        return replace(self, values=self.values.square()) @ self.values.new_ones(self.n_columns, 1)

    @cached_property
    def indptr(self) -> Array:
        """The row offsets as a NumPy array in CPU memory."""
        return self.offsets.cpu().numpy() if self.host_offsets is None else self.host_offsets

    def slice(self, start: int, stop: int) -> "SparseRows":
        """Return the rows from `start` up to `stop`, without copying their columns or values."""
        first, last = int(self.indptr[start]), int(self.indptr[stop])
        offsets = self.offsets[start : stop + 1] - first
        columns, values = self.columns[first:last], self.values[first:last]
        return SparseRows(offsets, columns, values, self.n_columns)

    def batches(self, edges: list[int]) -> Iterator["SparseRows"]:
        """Yield consecutive batches of rows. Batch i has the rows `edges[i]` to `edges[i + 1]`."""
        if self.device.type == "cpu":
            return (self.slice(start, stop) for start, stop in pairwise(edges))
        return self.batches_with_transposes(edges)

    def batches_with_transposes(self, edges: list[int]) -> Iterator["SparseRows"]:
        """The GPU's version of `batches`, which also caches the transpose of each batch.

        One sort of all entries, by batch and then by column, builds every batch's transpose. Each
        batch and its transpose are then views, so making them never waits for the GPU.
        """
        starts = torch.from_numpy(np.array(edges)).to(self.device, self.columns.dtype)
        rows = self.entry_rows()
        batch = torch.searchsorted(starts, rows, right=True).sub_(1)
        order = torch.sort(batch * self.n_columns + self.columns, stable=True).indices
        columns, rows, values = (
            part[order] for part in (self.columns, rows.sub_(starts[batch]), self.values)
        )
        column_edges = self._column_edges()
        del batch, order
        for start, stop in pairwise(edges):
            part = self.slice(start, stop)
            span = slice(int(self.indptr[start]), int(self.indptr[stop]))
            entries = columns[span], column_edges, rows[span], values[span]
            part.__dict__["T"] = _from_sorted(*entries, stop - start)
            yield part

    def take(self, rows: Array) -> "SparseRows":
        if self.device.type == "cpu":
            return SparseRows.from_scipy(self.to_scipy()[rows], self.device)
        return self.take_on_device(rows)

    def take_on_device(self, rows: Array) -> "SparseRows":
        """Return the rows with these indices, without copying the matrix from its GPU."""
        lengths = np.diff(self.indptr)[rows]
        bounds = np.concatenate([[0], lengths.cumsum()]).astype(_NUMPY_INDEX[self.offsets.dtype])
        offsets = torch.from_numpy(bounds).to(self.device)
        shifts = torch.from_numpy(self.indptr[rows] - bounds[:-1]).to(self.device)
        size = int(bounds[-1])
        entries = shifts.repeat_interleave(offsets.diff(), output_size=size)
        entries += torch.arange(size, dtype=entries.dtype, device=self.device)
        columns, values = (part.index_select(0, entries) for part in (self.columns, self.values))
        return replace(self, offsets=offsets, columns=columns, values=values, host_offsets=bounds)

    def take_columns(self, columns: Array) -> "SparseRows":
        """Return a matrix of only the given columns. No column may be listed twice.

        If the transpose is cached, the columns are taken as its rows, which is much faster.
        """
        if "T" in self.__dict__:
            transposed = self.T.take(columns)
            taken = replace(transposed.T, long_rows=False)
            taken.__dict__["T"] = transposed
            return taken
        if self.device.type == "cpu":
            return SparseRows.from_scipy(take_columns(self.to_scipy(), columns), self.device)
        places = np.full(self.n_columns, -1, _NUMPY_INDEX[self.columns.dtype])
        places[columns] = np.arange(len(columns))
        return self.remap_columns(torch.from_numpy(places).to(self.device), len(columns))

    def remap_columns(self, places: Tensor, n_columns: int) -> "SparseRows":
        """Return a copy in which column j has moved to `places[j]`, or is dropped if that is -1."""
        columns = places.index_select(0, self.columns)
        kept = (columns >= 0).nonzero()[:, 0]
        offsets = torch.searchsorted(kept, self.offsets.long()).to(self.offsets.dtype)
        return SparseRows(offsets, columns[kept], self.values[kept], n_columns)

    def followed_by(self, other: "SparseRows") -> "SparseRows":
        """Return the sum of two matrices of the same shape whose entries are in different columns.

        Row i of the result lists the entries of this matrix's row i, and then those of `other`'s.
        """
        size = len(self.values) + len(other.values)
        other_places = torch.arange(len(other.values), device=self.device)
        other_places += self.offsets[1:][other.entry_rows()]
        is_from_self = torch.ones(size, dtype=torch.bool, device=self.device).index_fill_(
            0, other_places, False
        )
        columns, values = (
            old.new_empty(size)
            .masked_scatter_(is_from_self, old)
            .index_copy_(0, other_places, added.to(old))
            for old, added in ((self.columns, other.columns), (self.values, other.values))
        )
        offsets = self.offsets + other.offsets.to(self.offsets)
        return SparseRows(offsets, columns, values, self.n_columns)

    def scale_columns(self, factors: Tensor) -> None:
        """Multiply column j by `factors[j]`, in place.

        Call this before any product, because it does not update a cached transpose or cached norms.
        """
        # Working in pieces avoids a temporary as large as the whole matrix.
        pieces = zip(self.values.split(_PIECE), self.columns.split(_PIECE), strict=True)
        for values, columns in pieces:
            values *= factors.index_select(0, columns)

    def compacted(self) -> tuple[Tensor, "SparseRows"]:
        """Drop the empty columns. Return the kept columns' indices and the narrower matrix.

        The kept columns are in order of first appearance. This works only on the CPU.
        """
        used, columns = map(torch.from_numpy, _renumber(self.columns.numpy(), self.n_columns))
        compact = replace(self, columns=columns.to(self.offsets.dtype), n_columns=len(used))
        return used.long(), compact


def _from_sorted(
    rows: Tensor, edges: Tensor, columns: Tensor, values: Tensor, n_columns: int
) -> SparseRows:
    """Build a CSR matrix from entries (row, column, value) that are sorted by row.

    `edges` must be `arange(n_rows + 1)`. The caller passes it in so that batches can share it.
    """
    offsets = torch.searchsorted(rows, edges, out_int32=columns.dtype == torch.int32)
    return SparseRows(offsets, columns, values, n_columns, long_rows=n_columns > _LONGEST_BAG)


def _bag_sums(
    rows: Tensor, dense: Tensor, offsets: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Return the product of a CSR matrix and `dense`, computed by PyTorch's `embedding_bag`.

    `rows`, `offsets` and `weights` are the matrix's CSR `indices`, `indptr` and `data`: a column
    index of the matrix selects a row of `dense`. Without `weights`, every value is 1.
    """
    return F.embedding_bag(
        rows, dense, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


@kernel
def scatter_rows(
    offsets: Array, columns: Array, values: Array, dense: Array, out: Array, tail: Tail
) -> None:
    """Add X.T @ dense to `out` in place, without building the transpose of the CSR matrix X.

    `dense` has shape (rows, k) and `out` has shape (columns, k). Both are contiguous float32.
    `tail` is `row_tail(k)`. This suits a matrix that is multiplied only a few times.
    """
    width, last = out.shape[1], np.uint64(len(columns) - 1)
    for row in range(len(dense)):
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            later = columns[min(entry + np.uint64(AHEAD), last)] * width
            prefetch(out, later)
            prefetch(out, later + width - 1)
            add_row(out, columns[entry], values[entry], dense, row, tail)


@partial(kernel, fastmath={"reassoc", "contract"})
def _squared_norms(offsets: Array, values: Array) -> Array:
    """Return the sum of squares of each row of a CSR matrix, as float32 of shape (rows, 1)."""
    norms = np.empty((len(offsets) - 1, 1), np.float32)
    for row in range(len(norms)):
        norm = np.float32(0)
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            norm += values[entry] * values[entry]
        norms[row, 0] = norm
    return norms


@kernel
def _renumber(columns: Array, n_columns: int) -> tuple[Array, Array]:
    """Number the distinct values of `columns` from 0, in order of first appearance.

    Returns the distinct values and each entry's new number: [7, 3, 7] gives [7, 3] and [0, 1, 0].
    """
    # `places` is not initialised, which would cost O(n_columns). So `places[column]` is trusted
    # only if `used[places[column]] == column`.
    places = np.empty(n_columns, np.uint32)
    used, renumbered, count = np.empty_like(columns), np.empty_like(columns), 0
    for entry, column in enumerate(columns):
        if places[column] >= count or used[places[column]] != column:
            places[column], used[count] = count, column
            count += 1
        renumbered[entry] = places[column]
    return used[:count], renumbered


class HasProducts(Protocol):
    """A matrix X that can compute X @ factor and X.T @ factor: `SparseRows` or `BlockMatrix`."""

    def __matmul__(self, factor: Tensor, /) -> Tensor: ...

    def transposed_product(self, factor: Tensor, /) -> Tensor: ...


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: HasProducts, dense: Tensor) -> Tensor:
        ctx.rows = rows
        return rows @ dense

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, ctx.rows.transposed_product(gradient)


def product(rows: HasProducts, dense: Tensor) -> Tensor:
    """Return `rows @ dense` so that autograd can differentiate it with respect to `dense`."""
    return _Product.apply(rows, dense)
