"""`Batch`, a block of training rows, and the sources that supply batches to an objective."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse import csr_matrix
from torch import Tensor

from textclf_torch._core.device import ALONE, Ranks
from textclf_torch._kernels.block_matrix import BlockMatrix

# At most this many threads hold a chunk at once, which bounds a stream's memory.
MAX_CHUNK_THREADS = 8


@dataclass(frozen=True)
class Batch:
    """Some rows' features, targets and weights.

    The targets are class indices or a 0/1 matrix, whichever the loss takes. The weights are divided
    by their sum over all training rows. Their shape is (n, 1), or (n, k) if they differ by label.
    """

    features: BlockMatrix
    targets: Tensor
    weights: Tensor

    def shuffled(self, random: np.random.Generator) -> "Batch":
        order = random.permutation(len(self.features))
        rows = torch.from_numpy(order).to(self.weights.device)
        return Batch(self.features.take(order, rows), self.targets[rows], self.weights[rows])

    def split(self, n_parts: int) -> Iterator["Batch"]:
        """Split the rows into `n_parts` consecutive minibatches of nearly equal size."""
        for rows, features in self.features.batches(n_parts):
            yield Batch(features, self.targets[rows], self.weights[rows])


# A function that turns some rows' features and encoded labels into a `Batch` on the fit's device.
BatchMaker = Callable[[csr_matrix, np.ndarray], Batch]


class BatchSource(ABC):
    """Supplies this process's training rows, from memory or from disk.

    `n_rows` counts the rows of all the processes (ranks) that train together.
    """

    n_rows: int
    ranks: Ranks

    @abstractmethod
    def chunks(self) -> Iterator[Batch]:
        """Yield every row once, in pieces as large as memory allows."""

    @abstractmethod
    def shuffled(self, n_steps: int, random: np.random.Generator) -> Iterator[tuple[Batch, int]]:
        """Yield one epoch's shuffled chunks, each with the number of minibatches to cut it into.

        The epoch has exactly `n_steps` minibatches, so all processes take the same number of steps.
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
    """Training rows that are held in memory as a single batch."""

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
