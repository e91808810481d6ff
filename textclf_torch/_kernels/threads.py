"""Compiles kernels that release the GIL, and runs them on plain Python threads.

Numba's own thread pool is not used: it can clash with torch's OpenMP, and does not survive a fork.
"""

import os
import re
import sys
import threading
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core.runtime import rtsys

from textclf_torch._kernels.packed_texts import Texts, sizes_of

Result = TypeVar("Result")

# A job's size in characters or non-zeros. Less is not worth a thread, and more overflows the cache.
MIN_JOB_SIZE = 1 << 16
MAX_JOB_SIZE = 1 << 20


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first call, and keep the machine code on disk where a folder is writable."""
    try:
        compiled = numba.njit(function, nogil=True, cache=True, **options)
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written.
        return numba.njit(function, nogil=True, **options)
    # With NUMBA_DISABLE_JIT, the result is the plain function and has no cache.
    if disk_cache := getattr(compiled, "_cache", None):
        # Numba checks only the kernel's own file for changes, yet inlines code from other files.
        index = disk_cache._cache_file
        index._version = (index._version, _imports_checksum(function.__module__))
        disk_cache.load_overload = partial(_load_compiled, disk_cache)
    return compiled


def _load_compiled(disk_cache: Any, signature: Any, context: Any) -> Any:
    """Load cached machine code. Numba's own method first imports its compiler, in half a second."""
    rtsys.initialize(context)
    with suppress(OSError):
        return disk_cache._load_overload(signature, context)


@cache
def _imports_checksum(module: str) -> int:
    """Return a checksum of a module's source, and of all that it imports from its package."""
    source = Path(str(sys.modules[module].__file__)).read_bytes()
    package = module.partition(".")[0]
    checksum = zlib.crc32(source)
    for parent, names in re.findall(rf"^from ({package}\S*) import (.+)", source.decode(), re.M):
        for name in (parent, *(f"{parent}.{child}" for child in re.findall(r"\w+", names))):
            if name in sys.modules and not hasattr(sys.modules[name], "__path__"):
                checksum = zlib.crc32(_imports_checksum(name).to_bytes(4), checksum)
    return checksum


def thread_count() -> int:
    """Return OMP_NUM_THREADS if it is set, else the cores that affinity and CPU quota allow."""
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    return _allowed_cores(os.getpid())


@cache
def _allowed_cores(_process: int) -> int:
    from joblib import cpu_count

    return cpu_count()


def map_threads(function: Callable[..., Result], *columns: Sequence[Any]) -> list[Result]:
    """Return `list(map(function, *columns))`, computed on every core."""
    # A job that waited for other jobs in its own pool could deadlock.
    nested = threading.current_thread().name.startswith(__name__)
    if len(columns[0]) <= 1 or nested or (threads := thread_count()) == 1:
        return list(map(function, *columns))
    return list(_pool(threads, os.getpid()).map(function, *columns))


def map_prefetched(function: Callable[[Any], Result], items: Sequence[Any]) -> Iterator[Result]:
    """Yield `map(function, items)`. A thread computes each result while the last is in use."""
    return map(function, items) if len(items) <= 1 else read_ahead(map(function, items))


def read_ahead(items: Iterator[Result]) -> Generator[Result, None, None]:
    """Yield the items. A thread fetches each while the last is in use."""
    end: Any = object()
    fetch = partial(copy_context().run, lambda: next(items, end))
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(fetch)
        while (item := job.result()) is not end:
            job = thread.submit(fetch)
            yield item


@contextmanager
def in_background(function: Callable[..., None]) -> Iterator[Callable[..., None]]:
    """Yield a function that waits for its previous call, and starts `function` on a thread."""
    jobs: list[Future[None]] = []

    def finish() -> None:
        while jobs:
            jobs.pop().result()

    def start(*arguments: Any) -> None:
        finish()
        jobs.append(thread.submit(function, *arguments))

    with ThreadPoolExecutor(1) as thread:
        yield start
        finish()


@cache
def _pool(threads: int, _process: int) -> ThreadPoolExecutor:
    """Return threads that sleep between jobs. A forked child must start its own."""
    return ThreadPoolExecutor(threads, __name__)


def balanced_slices(sizes: np.ndarray, largest: int = MAX_JOB_SIZE) -> list[slice]:
    """Cut rows of the given sizes into one or more slices of about equal work, for threads."""
    if (total := int(sizes.sum())) <= min(MIN_JOB_SIZE, largest):
        return [slice(0, len(sizes))]
    return slices_of_size(sizes, min(max(total // thread_count() + 1, MIN_JOB_SIZE), largest))


def slices_of_size(sizes: np.ndarray, size: int) -> list[slice]:
    """Cut rows of the given sizes into one or more slices that each total about `size`."""
    ends = np.cumsum(sizes)
    cuts = sorted({0, *np.searchsorted(ends, np.arange(size, ends[-1:].sum(), size)).tolist()})
    return [slice(start, stop) for start, stop in pairwise([*cuts, len(sizes)])]


def text_chunks(texts: Texts, largest: int = MAX_JOB_SIZE) -> list[Texts]:
    """Cut texts into one or more chunks, each a job for one thread."""
    if len(texts) <= 1:
        return [texts]
    return [texts[rows] for rows in balanced_slices(sizes_of(texts), largest)]
