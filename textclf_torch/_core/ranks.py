"""Reduce values over the processes of a distributed fit. With one process, nothing changes."""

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
        """Sum a tensor on any device over all ranks, in place."""
        if self.size == 1:
            return tensor
        # NCCL needs a tensor on a GPU, and every backend needs a contiguous one.
        placed = tensor.to("cuda" if dist.get_backend() == "nccl" else tensor.device).contiguous()
        dist.all_reduce(placed)
        return tensor if placed is tensor else tensor.copy_(placed)

    def sum_array(self, array: np.ndarray) -> np.ndarray:
        return self.sum(torch.from_numpy(array)).numpy()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values


ALONE = Ranks()
