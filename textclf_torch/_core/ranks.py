"""The processes that share one fit. Alone, every reduction is the identity."""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @classmethod
    def world(cls) -> "Ranks":
        """Return this process's place in the default process group, if there is one."""
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls()

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a contiguous tensor over ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def sum_array(self, array: np.ndarray) -> np.ndarray:
        # NCCL reduces only what is on a GPU.
        device = "cuda" if self.size > 1 and dist.get_backend() == "nccl" else "cpu"
        return self.sum(torch.from_numpy(array).to(device)).cpu().numpy()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values


ALONE = Ranks()
