"""Control how PyTorch uses the CPU: how many threads it runs, and where its memory comes from.

PyTorch's threads are limited so that they do not compete for cores with this package's own. Large
tensors are allocated through NumPy, which asks the system for huge pages while PyTorch does not.
Huge pages make an array's first use, and every random read from it, several times cheaper.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

from textclf_torch._kernels.intrinsics import LANES
from textclf_torch._kernels.threads import thread_count

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def torch_threads(most: int | None = None) -> Iterator[None]:
    """Limit PyTorch to `most` threads inside the `with` block, and restore its setting afterwards.

    The default limit is `thread_count()`, because PyTorch itself ignores a container's CPU quota.
    """
    before = torch.get_num_threads()
    if (wanted := min(before, most or thread_count())) < before:
        torch.set_num_threads(wanted)
    try:
        yield
    finally:
        if wanted < before:
            torch.set_num_threads(before)


def map_torch(
    function: Callable[[Item], Result], items: Sequence[Item], most: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, computing up to `most` items in parallel.

    While several items run at once, PyTorch uses one thread for each, so cores are not overloaded.
    """
    workers = min(most, len(items), thread_count())
    with torch_threads(1 if min(most, len(items)) > 1 else None):
        if workers <= 1:
            yield from map(function, items)
            return
        with ThreadPoolExecutor(workers) as pool:
            yield from pool.map(function, items)


def aligned_zeros(*shape: int) -> np.ndarray:
    """Return a float32 NumPy array of zeros whose first item is aligned to a 64-byte cache line."""
    size = math.prod(shape)
    memory = np.zeros(size + LANES, np.float32)
    start = -memory.ctypes.data // 4 % LANES
    return memory[start : start + size].reshape(shape)


def zeros(*shape: int, device: torch.device) -> torch.Tensor:
    """Return a float32 tensor of zeros. On the CPU, NumPy allocates it, to get huge pages."""
    if device.type == "cpu":
        return torch.from_numpy(aligned_zeros(*shape))
    return torch.zeros(shape, dtype=torch.float32, device=device)
