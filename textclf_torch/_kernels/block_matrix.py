"""The feature matrix that the solvers take: sparse and dense blocks side by side on one device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import torch
from scipy.sparse import csr_matrix
from torch import Tensor

from textclf_torch._kernels.sparse import SparseRows
from textclf_torch._kernels.torch_resources import zeros

Block: TypeAlias = SparseRows | csr_matrix | np.ndarray


@dataclass(frozen=True, eq=False)
class BlockMatrix:
    """A matrix X of shape (rows, columns), stored as one sparse part and one optional dense part.

    `dense` is `X[:, start : start + dense.shape[1]]`, such as an encoder's vectors. `sparse` has
    the shape of X, and no entries in those columns. So a product costs one sparse and one dense
    multiplication, however many blocks of features were joined.
    """

    sparse: SparseRows
    dense: Tensor | None = None
    start: int = 0

    @classmethod
    def of(cls, blocks: Sequence[Block], device: torch.device) -> "BlockMatrix":
        """Join blocks of features from left to right on `device`.

        NumPy arrays become the dense part, so they must be next to each other in `blocks`.
        """
        edges = np.cumsum([0, *(block.shape[1] for block in blocks)]).tolist()
        n_rows, width = blocks[0].shape[0], edges[-1]
        sparse: list[SparseRows] = []
        dense: list[tuple[int, Tensor]] = []
        for block, first in zip(blocks, edges, strict=False):
            if isinstance(block, np.ndarray):
                assert not dense or dense[-1][0] + dense[-1][1].shape[1] == first
                values = np.require(block, np.float32, ["C", "W"])
                dense.append((first, torch.from_numpy(values).to(device)))
                continue
            part = block if isinstance(block, SparseRows) else SparseRows.from_scipy(block, device)
            part = part.to(device)
            columns = part.columns + first if first else part.columns
            sparse.append(replace(part, columns=columns, n_columns=width))
        if not sparse:
            sparse = [SparseRows.from_scipy(csr_matrix((n_rows, width), dtype=np.float32), device)]
        joined = reduce(SparseRows.followed_by, sparse)
        if not dense:
            return cls(joined)
        starts, parts = zip(*dense, strict=True)
        return cls(joined, parts[0] if len(parts) == 1 else torch.cat(parts, 1), starts[0])

    def __len__(self) -> int:
        return len(self.sparse)

    @property
    def device(self) -> torch.device:
        return self.sparse.device

    @property
    def n_columns(self) -> int:
        return self.sparse.n_columns

    @property
    def n_values(self) -> int:
        """The number of stored values, sparse and dense."""
        return len(self.sparse.values) + (0 if self.dense is None else self.dense.numel())

    @property
    def dense_columns(self) -> slice:
        return slice(self.start, self.start + (0 if self.dense is None else self.dense.shape[1]))

    def __matmul__(self, factor: Tensor) -> Tensor:
        """Return X @ factor, shape (rows, k), for a factor of shape (columns, k).

        Autograd does not track this product. `sparse.product` is the differentiable version.
        """
        result = self.sparse @ factor
        if self.dense is not None:
            result.addmm_(self.dense, factor.detach()[self.dense_columns])
        return result

    def add_transposed_product(self, total: Tensor, factor: Tensor) -> Tensor:
        """Add X.T @ factor to `total` in place, and return `total`.

        `factor` has shape (rows, k). `total` has shape (columns, k) and must be contiguous.
        """
        return self._add_dense_part(self.sparse.add_transposed_product(total, factor), factor)

    def transposed_product(self, factor: Tensor) -> Tensor:
        """Return X.T @ factor, shape (columns, k), for a factor of shape (rows, k)."""
        return self._add_dense_part(self.sparse.transposed_product(factor), factor)

    def _add_dense_part(self, total: Tensor, factor: Tensor) -> Tensor:
        if self.dense is not None:
            total[self.dense_columns].addmm_(self.dense.T, factor.detach())
        return total

    def expect_many_gradients(self) -> None:
        """Build and cache the sparse part's transpose, for a solver that needs many gradients.

        Each gradient is one `transposed_product`. The cache makes it as fast as `X @ factor`, but
        doubles the sparse part's memory.
        """
        _ = self.sparse.T

    def squared(self) -> "BlockMatrix":
        dense = None if self.dense is None else self.dense.square()
        return BlockMatrix(self.sparse.squared(), dense, self.start)

    @cached_property
    def squared_norms(self) -> Tensor:
        """The squared Euclidean norm of each row, shape (rows, 1)."""
        if self.dense is None:
            return self.sparse.squared_norms
        return self.dense.norm(dim=1, keepdim=True).square_().add_(self.sparse.squared_norms)

    def take(self, rows: np.ndarray, device_rows: Tensor) -> "BlockMatrix":
        """Return the rows with these indices. `device_rows` is `rows` as a tensor on the device."""
        dense = None
        if self.dense is not None:
            dense = zeros(len(rows), self.dense.shape[1], device=self.device)
            torch.index_select(self.dense, 0, device_rows, out=dense)
        return BlockMatrix(self.sparse.take(rows), dense, self.start)

    def batches(self, n_batches: int) -> Iterator[tuple[slice, "BlockMatrix"]]:
        """Split the rows into consecutive batches of nearly equal size, and yield each batch.

        Each item is the batch's slice of row indices and the matrix of those rows.
        """
        edges = (np.arange(n_batches + 1) * len(self) // n_batches).tolist()
        for (start, stop), part in zip(pairwise(edges), self.sparse.batches(edges), strict=True):
            dense = None if self.dense is None else self.dense[start:stop]
            yield slice(start, stop), BlockMatrix(part, dense, self.start)

    def take_columns(self, columns: np.ndarray) -> "BlockMatrix":
        """Return the given columns, which must be in ascending order."""
        sparse, within = self.sparse.take_columns(columns), self.dense_columns
        first, last = np.searchsorted(columns, [within.start, within.stop]).tolist()
        if self.dense is None or first == last:
            return BlockMatrix(sparse)
        if last - first == self.dense.shape[1]:
            return BlockMatrix(sparse, self.dense, first)
        indices = torch.from_numpy(columns[first:last] - self.start).to(self.device)
        return BlockMatrix(sparse, self.dense.index_select(1, indices), first)

    def used_columns(self) -> Tensor:
        """Return the indices of the columns that hold a value, possibly with repeats.

        The result has the column of every sparse entry, followed by all the dense columns.
        """
        return self._with_dense_columns(self.sparse.columns)

    def compacted(self) -> tuple[Tensor, "BlockMatrix"]:
        """Drop the empty columns. Return the kept columns' indices and the narrower matrix.

        This works only on the CPU.
        """
        used, sparse = self.sparse.compacted()
        if self.dense is None:
            return used, BlockMatrix(sparse)
        columns = self._with_dense_columns(used)
        return columns, BlockMatrix(replace(sparse, n_columns=len(columns)), self.dense, len(used))

    def _with_dense_columns(self, columns: Tensor) -> Tensor:
        if self.dense is None:
            return columns
        within = self.dense_columns
        more = torch.arange(within.start, within.stop, dtype=columns.dtype, device=self.device)
        return torch.cat([columns, more])
