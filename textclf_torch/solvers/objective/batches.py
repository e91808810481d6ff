"""Defines a batch of training rows, and the sources that supply batches to an objective."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from textclf_torch._core.ranks import ALONE, Ranks
from textclf_torch._kernels.block_matrix import BlockMatrix

# At most this many threads hold a chunk at once, which bounds a stream's memory.
MAX_CHUNK_THREADS = 8


@dataclass(frozen=True)
class Batch:
    """Rows, their targets in the loss's form, and their weights s_i / S, (n, 1) or (n, k)."""

    features: BlockMatrix
    targets: Tensor
    weights: Tensor

    def shuffled(self, random: np.random.Generator) -> "Batch":
        order = random.permutation(len(self.features))
        rows = torch.from_numpy(order).to(self.weights.device)
        return Batch(self.features.take(order, rows), self.targets[rows], self.weights[rows])

    def split(self, n_parts: int) -> Iterator["Batch"]:
        """Yield parts whose sizes differ by one at most."""
        for rows, features in self.features.batches(n_parts):
            yield Batch(features, self.targets[rows], self.weights[rows])


class BatchSource(ABC):
    """Supplies this process's training rows. `n_rows` counts the rows of all ranks."""

    n_rows: int
    ranks: Ranks

    @abstractmethod
    def chunks(self) -> Iterator[Batch]:
        """Yield every row once, in pieces as large as memory allows."""

    @abstractmethod
    def shuffled(self, n_steps: int, random: np.random.Generator) -> Iterator[tuple[Batch, int]]:
        """Yield every row once, in shuffled chunks, each with the number of steps to take on it.

        Those numbers sum to exactly `n_steps`, so that all ranks take the same number of steps.
        """

    def chunks_by_thread(self, n_threads: int) -> list[Iterator[Batch]]:
        """Divide the chunks among at most `n_threads` iterators, which may run concurrently."""
        return [self.chunks()]

    def expect_many_gradients(self) -> None:  # noqa: B027
        """Do any preparation that speeds up repeated gradients over all rows."""

    def steps_per_epoch(self, batch_size: int) -> int:
        return math.ceil(self.n_rows / batch_size)


@dataclass
class MemorySource(BatchSource):
    batch: Batch
    n_rows: int
    ranks: Ranks = ALONE

    def chunks(self) -> Iterator[Batch]:
        yield self.batch

    def shuffled(self, n_steps: int, random: np.random.Generator) -> Iterator[tuple[Batch, int]]:
        yield self.batch.shuffled(random), n_steps

    def expect_many_gradients(self) -> None:
        self.batch.features.expect_many_gradients()

    def take_columns(self, columns: np.ndarray) -> "MemorySource":
        features = self.batch.features.take_columns(columns)
        return replace(self, batch=replace(self.batch, features=features))
