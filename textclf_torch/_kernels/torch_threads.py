"""Limits torch's threads, so that they do not compete with this package's threads for cores."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from textclf_torch._kernels.threads import thread_count

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def torch_threads(most: int | None = None) -> Iterator[None]:
    """Limit torch to `most` threads, or else to `thread_count()`: torch ignores CPU quotas."""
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
    """Yield `map(function, items)` from up to `most` threads, each with torch single-threaded."""
    workers = min(most, len(items), thread_count())
    with torch_threads(1 if min(most, len(items)) > 1 else None):
        if workers <= 1:
            yield from map(function, items)
            return
        with ThreadPoolExecutor(workers) as pool:
            yield from pool.map(function, items)
