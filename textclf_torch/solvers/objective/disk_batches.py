"""Keep a stream's training rows in a temporary file, and read them back a chunk at a time.

`SortedSource` serves the full-batch solvers on a CPU. `ShuffledSource` serves minibatch optimizers,
and every solver on a GPU.
"""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import IO, cast

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from textclf_torch._core.device import Ranks
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.intrinsics import Array, Tail, add_row, row_tail
from textclf_torch._kernels.threads import kernel, map_threads, thread_count
from textclf_torch.solvers.objective.batches import (
    MAX_CHUNK_THREADS,
    Batch,
    BatchMaker,
    BatchSource,
)

# Some rows' features and their encoded labels.
_Piece = tuple[sp.csr_matrix, np.ndarray]
# A chunk holds about this many numbers, counting its non-zeros and its rows' scores.
CHUNK_NUMBERS = 4_000_000
# A chunk is cut into at most this many slices. Otherwise the index would grow quadratically.
_MAX_SLICES = 256
# `_accumulate` sums a run of more than this many entries for one output row separately.
_LONG_RUN = 32


@dataclass(eq=False)
class _OnDisk(BatchSource):
    file: IO[bytes]
    to_batch: BatchMaker
    n_rows: int
    n_outputs: int
    ranks: Ranks

    def _n_numbers(self, n_nonzeros: int, n_rows: int) -> int:
        # A loss and its slopes take several arrays the size of the scores.
        return n_nonzeros + 4 * self.n_outputs * n_rows

    def _gathered(self, pieces: Iterable[_Piece]) -> Iterator[_Piece]:
        """Join small (matrix, targets) pieces into chunks whose size is about `CHUNK_NUMBERS`.

        `_n_numbers` measures that size. There must be at least one piece.
        """
        waiting: list[_Piece] = []
        numbers = 0
        for matrix, targets in pieces:
            piece_numbers = self._n_numbers(matrix.nnz, len(targets))
            if numbers and numbers + piece_numbers > CHUNK_NUMBERS:
                yield _joined(waiting)
                waiting, numbers = [], 0
            waiting.append((matrix, targets))
            numbers += piece_numbers
        yield _joined(waiting)


@dataclass(frozen=True, eq=False)
class SortedEntries:
    """A sparse matrix in COO form, sorted by column, for fast products on a CPU.

    The weights of hashed features are far larger than the CPU's cache, so a row-by-row product
    misses the cache at every entry. In column order the weights are read sequentially. This class
    has the products of `BlockMatrix` that an objective needs, but it cannot select rows.
    """

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    n_rows: int

    @classmethod
    def from_scipy(cls, matrix: sp.csr_matrix) -> "SortedEntries":
        entries = matrix.tocsc().tocoo(copy=False)
        n_rows = matrix.shape[0]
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
    n, step = np.uint64(len(values)), np.uint64(1)
    run, entry = np.zeros((1, out.shape[1]), np.float32), np.uint64(0)
    while entry < n:
        place, ahead = to[entry], entry + np.uint64(_LONG_RUN)
        if ahead >= n or to[ahead] != place:
            add_row(out, place, values[entry], source, origins[entry], tail)
            entry += step
            continue
        # Sum a frequent term separately: float32 would lose small addends beside a large total.
        while entry < n and to[entry] == place:
            add_row(run, 0, values[entry], source, origins[entry], tail)
            entry += step
        add_row(out, place, np.float32(1), run, 0, tail)
        run[:] = 0


class SortedSource(_OnDisk):
    """Rows on disk for full-batch solvers on a CPU. Each chunk is stored as `SortedEntries`."""

    def write(self, pieces: Iterable[_Piece]) -> None:
        self._starts = []
        self._layouts = []
        self._read_lock = threading.Lock()
        chunks = self._gathered(pieces)
        while group := list(islice(chunks, min(thread_count(), MAX_CHUNK_THREADS))):
            for arrays in map_threads(_in_column_order, group):
                self._starts.append(self.file.tell())
                self._layouts.append([(array.shape, array.dtype) for array in arrays])
                for array in arrays:
                    self.file.write(array.data)
        self.file.flush()

    def chunks(self) -> Iterator[Batch]:
        return map(self._read, self._starts, self._layouts)

    def chunks_by_thread(self, n_threads: int) -> list[Iterator[Batch]]:
        return [
            map(self._read, self._starts[first::n_threads], self._layouts[first::n_threads])
            for first in range(min(n_threads, len(self._starts)))
        ]

    def _read(self, start: int, layout: list[tuple[tuple[int, ...], np.dtype]]) -> Batch:
        rows, columns, values, targets = arrays = [np.empty(*array) for array in layout]
        with self._read_lock:
            self.file.seek(start)
            _fill(self.file, arrays)
        batch = self.to_batch(sp.csr_matrix((len(targets), 1), dtype=np.float32), targets)
        entries = SortedEntries(rows, columns, values, len(targets))
        return replace(batch, features=cast(BlockMatrix, entries))

    def shuffled(self, n_steps: int, random: np.random.Generator) -> Iterator[tuple[Batch, int]]:
        raise TypeError("A SortedSource cannot make minibatches. Use a ShuffledSource.")


class ShuffledSource(_OnDisk):
    """Rows on disk for minibatch training, divided at random into buckets that fit in memory.

    When writing, each chunk of the input is shuffled and cut into slices, which are dealt out among
    the buckets. When training, one bucket at a time is read into memory. Every bucket has rows from
    all parts of the input, so even a file that is sorted by label gives mixed minibatches.
    """

    def write(self, pieces: Iterable[_Piece], n_rows: int, n_nonzeros: int, seed: int) -> None:
        """Write the pieces to the buckets. `n_rows` and `n_nonzeros` are totals over all pieces."""
        n_buckets = 1 + self._n_numbers(n_nonzeros, n_rows) // CHUNK_NUMBERS
        random = np.random.default_rng([seed, self.ranks.rank])
        n_slices = min(n_buckets, _MAX_SLICES)
        indexes = []
        for matrix, targets in self._gathered(pieces):
            order = random.permutation(len(targets))
            matrix, targets = matrix[order], targets[order]
            lengths = np.diff(matrix.indptr).astype(np.int32)
            edges = np.arange(n_slices + 1) * len(targets) // n_slices
            index = np.empty((n_slices, 3), np.int64)
            places = random.permutation(n_slices)
            for place, (start, stop) in zip(places, pairwise(edges), strict=True):
                first, last = matrix.indptr[[start, stop]]
                index[place] = self.file.tell(), stop - start, last - first
                columns = matrix.indices[first:last].astype(np.int32, copy=False)
                for array in lengths[start:stop], targets[start:stop], columns:
                    self.file.write(array.data)
                self.file.write(matrix.data[first:last].data)
            indexes.append(index)
        self.file.flush()
        # For each slice of each bucket: its file offset, and its numbers of rows and non-zeros.
        slices = np.concatenate(indexes)
        self._index = [slices[bucket::n_buckets] for bucket in range(min(n_buckets, len(slices)))]
        self._n_features = matrix.shape[1]
        self._no_targets = targets[:0].copy()
        self._max_buckets = max(self.ranks.gather(len(self._index)))

    def chunks(self) -> Iterator[Batch]:
        return map(self._read, range(len(self._index)))

    def steps_per_epoch(self, batch_size: int) -> int:
        return max(super().steps_per_epoch(batch_size), self._max_buckets)

    def shuffled(self, n_steps: int, random: np.random.Generator) -> Iterator[tuple[Batch, int]]:
        n_buckets = len(self._index)
        steps = np.diff(np.arange(n_buckets + 1) * n_steps // n_buckets)
        for bucket, bucket_steps in zip(random.permutation(n_buckets), steps, strict=True):
            yield self._read(bucket).shuffled(random), bucket_steps

    def _read(self, bucket: int) -> Batch:
        _, n_rows, n_values = self._index[bucket].sum(0)
        offsets = np.zeros(n_rows + 1, np.int32)
        targets = np.empty((n_rows, *self._no_targets.shape[1:]), self._no_targets.dtype)
        columns, values = np.empty(n_values, np.int32), np.empty(n_values, np.float32)
        row = entry = 0
        for position, rows, entries in self._index[bucket].tolist():
            self.file.seek(position)
            by_row = offsets[1:][row : row + rows], targets[row : row + rows]
            by_entry = columns[entry : entry + entries], values[entry : entry + entries]
            _fill(self.file, [*by_row, *by_entry])
            row, entry = row + rows, entry + entries
        arrays = values, columns, offsets.cumsum(dtype=np.int32)
        return self.to_batch(sp.csr_matrix(arrays, shape=(n_rows, self._n_features)), targets)


def _in_column_order(piece: _Piece) -> list[np.ndarray]:
    entries = SortedEntries.from_scipy(piece[0])
    return [entries.rows, entries.columns, entries.values, piece[1]]


def _fill(file: IO[bytes], arrays: list[np.ndarray]) -> None:
    for array in arrays:
        file.readinto(array.reshape(-1).data)  # type: ignore[attr-defined]


def _joined(pieces: list[_Piece]) -> _Piece:
    matrices, targets = zip(*pieces, strict=True)
    return sp.vstack(matrices, format="csr"), np.concatenate(targets)
