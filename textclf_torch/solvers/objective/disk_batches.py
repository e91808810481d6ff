"""Keeps training rows on disk in chunks, either shuffled or laid out for full passes."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import IO, cast

import numpy as np
import scipy.sparse as sp

from textclf_torch._core.ranks import Ranks
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.threads import map_threads, thread_count
from textclf_torch.solvers.objective.batches import MAX_CHUNK_THREADS, Batch, BatchSource
from textclf_torch.solvers.objective.sorted_entries import SortedEntries

_Piece = tuple[sp.csr_matrix, np.ndarray]
# A chunk holds about this many numbers, counting its non-zeros and its rows' scores.
CHUNK_NUMBERS = 4_000_000
# A chunk is cut into at most this many slices. Otherwise the index would grow quadratically.
_MAX_SLICES = 256


@dataclass(eq=False)
class _OnDisk(BatchSource):
    file: IO[bytes]
    to_batch: Callable[[sp.csr_matrix, np.ndarray], Batch]
    n_rows: int
    n_outputs: int
    ranks: Ranks

    def _n_numbers(self, n_nonzeros: int, n_rows: int) -> int:
        # A loss and its slopes take several arrays the size of the scores.
        return n_nonzeros + 4 * self.n_outputs * n_rows

    def _gathered(self, pieces: Iterable[_Piece]) -> Iterator[_Piece]:
        """Join (matrix, targets) pieces, of which there is at least one, into chunks."""
        waiting: list[_Piece] = []
        numbers = 0
        for matrix, targets in pieces:
            more = self._n_numbers(matrix.nnz, len(targets))
            if numbers and numbers + more > CHUNK_NUMBERS:
                yield _joined(waiting)
                waiting, numbers = [], 0
            waiting.append((matrix, targets))
            numbers += more
        yield _joined(waiting)


class SortedSource(_OnDisk):
    """Stores chunks in column order, for the CPU's full-batch solvers, which need no shuffling."""

    def write(self, pieces: Iterable[_Piece]) -> None:
        self._starts, self._layouts, self._read_lock = [], [], threading.Lock()
        chunks = self._gathered(pieces)
        while some := list(islice(chunks, min(thread_count(), MAX_CHUNK_THREADS))):
            for arrays in map_threads(_in_column_order, some):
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
    """Shuffles each chunk of rows, cuts it into slices, and assigns those to buckets in rotation.

    Every bucket thus samples the whole input, so input that is sorted by label still trains well.
    """

    def write(self, pieces: Iterable[_Piece], n_rows: int, n_nonzeros: int, seed: int) -> None:
        """Write the pieces to the buckets. `n_rows` and `n_nonzeros` are totals over all pieces."""
        n_buckets = 1 + self._n_numbers(n_nonzeros, n_rows) // CHUNK_NUMBERS
        random = np.random.default_rng([seed, self.ranks.rank])
        indexes, n_slices = [], min(n_buckets, _MAX_SLICES)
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
        self._n_features, self._no_targets = matrix.shape[1], targets[:0].copy()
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
