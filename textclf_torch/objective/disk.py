"""Rows on disk, dealt at random into buckets that each fit in memory.

Rows are shuffled a deal at a time, and each deal is cut into slices that go to the buckets in turn.
So a bucket draws on all parts of the input, and rows sorted by label train as well as any others.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import IO

import numpy as np
import scipy.sparse as sp

from textclf_torch.objective.batches import Batch, BatchSource
from textclf_torch.ranks import Ranks

_Piece = tuple[sp.csr_matrix, np.ndarray]
# Pieces are gathered to this many non-zeros before they are dealt, so that reads are long.
_DEAL_NONZEROS = 4_000_000
# With a slice of every deal in every bucket, their number would grow as the square of the corpus.
_MAX_SLICES = 256


class DiskSource(BatchSource):
    def __init__(
        self,
        file: IO[bytes],
        to_batch: Callable[[sp.csr_matrix, np.ndarray], Batch],
        n_rows: int,
        ranks: Ranks,
    ) -> None:
        self.file, self.to_batch, self.n_rows, self.ranks = file, to_batch, n_rows, ranks

    def write(self, pieces: Iterable[_Piece], n_buckets: int, seed: int) -> None:
        """Deal (matrix, targets) pieces, of which there is at least one, into the buckets."""
        random = np.random.default_rng([seed, self.ranks.rank])
        deals, n_slices = [], min(n_buckets, _MAX_SLICES)
        for matrix, targets in _gathered(pieces):
            order = random.permutation(len(targets))
            matrix, targets = matrix[order], targets[order]
            lengths = np.diff(matrix.indptr).astype(np.int32)
            edges = np.arange(n_slices + 1) * len(targets) // n_slices
            deal = np.empty((n_slices, 3), np.int64)
            for place, (start, stop) in zip(
                random.permutation(n_slices), pairwise(edges), strict=True
            ):
                first, last = matrix.indptr[[start, stop]]
                deal[place] = self.file.tell(), stop - start, last - first
                columns = matrix.indices[first:last].astype(np.int32, copy=False)
                for array in lengths[start:stop], targets[start:stop], columns:
                    self.file.write(array.data)
                self.file.write(matrix.data[first:last].data)
            deals.append(deal)
        self.file.flush()
        # For each slice of each bucket: its place in the file, its rows and its non-zeros.
        slices = np.concatenate(deals)
        self._index = [slices[bucket::n_buckets] for bucket in range(min(n_buckets, len(slices)))]
        self._n_features, self._no_targets = matrix.shape[1], targets[:0].copy()
        self._most_buckets = max(self.ranks.gather(len(self._index)))

    def chunks(self) -> Iterator[Batch]:
        return map(self._read, range(len(self._index)))

    def steps_per_epoch(self, batch_size: int) -> int:
        return max(super().steps_per_epoch(batch_size), self._most_buckets)

    def minibatches(self, n_steps: int, random: np.random.Generator) -> Iterator[Batch]:
        n_buckets = len(self._index)
        shares = np.diff(np.arange(n_buckets + 1) * n_steps // n_buckets)
        for bucket, share in zip(random.permutation(n_buckets), shares, strict=True):
            yield from self._read(bucket).shuffled(random).split(share)

    def _read(self, bucket: int) -> Batch:
        _, n_rows, n_values = self._index[bucket].sum(0)
        offsets = np.zeros(n_rows + 1, np.int32)
        targets = np.empty((n_rows, *self._no_targets.shape[1:]), self._no_targets.dtype)
        columns, values = np.empty(n_values, np.int32), np.empty(n_values, np.float32)
        row = entry = 0
        for position, rows, entries in self._index[bucket].tolist():
            self.file.seek(position)
            by_row = offsets[1:][row : row + rows], targets[row : row + rows]
            for array in *by_row, columns[entry : entry + entries], values[entry : entry + entries]:
                self.file.readinto(array.reshape(-1).data)  # type: ignore[attr-defined]
            row, entry = row + rows, entry + entries
        arrays = values, columns, offsets.cumsum(dtype=np.int32)
        return self.to_batch(sp.csr_matrix(arrays, shape=(n_rows, self._n_features)), targets)


def _gathered(pieces: Iterable[_Piece]) -> Iterator[_Piece]:
    waiting: list[_Piece] = []
    for piece in pieces:
        if sum(matrix.nnz + targets.size for matrix, targets in waiting) >= _DEAL_NONZEROS:
            yield _joined(waiting)
            waiting = []
        waiting.append(piece)
    yield _joined(waiting)


def _joined(pieces: list[_Piece]) -> _Piece:
    matrices, targets = zip(*pieces, strict=True)
    return sp.vstack(matrices, format="csr"), np.concatenate(targets)
