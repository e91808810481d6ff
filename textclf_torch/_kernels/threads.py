"""Compile kernels with numba so that they release the GIL, and run them on Python threads.

Numba's own thread pool is not used: it can clash with PyTorch's OpenMP, and does not survive a
fork.
"""

import ctypes
import os
import platform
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
from numba.core import event
from numba.core.runtime import rtsys

from textclf_torch._core.compiling import TIMER
from textclf_torch._kernels.packed_texts import Texts, sizes_of

Result = TypeVar("Result")

# The size of one thread's job, in characters or non-zeros. A smaller job is not worth the overhead
# of a thread, and a larger one does not fit the CPU's cache.
MIN_JOB_SIZE = 1 << 16
MAX_JOB_SIZE = 1 << 20


class _CompileListener(event.Listener):
    def on_start(self, _: Any) -> None:
        TIMER.start()

    def on_end(self, _: Any) -> None:
        TIMER.stop()


event.register("numba:compile", _CompileListener())


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Decorate a function so that numba compiles it on its first call, and it runs without the GIL.

    The machine code is cached on disk if a cache folder is writable. `options` go to `numba.njit`.
    """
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
    """Load a kernel's machine code from numba's disk cache, or return None if it is not there.

    This replaces numba's own loader, which first spends half a second importing the compiler.
    """
    rtsys.initialize(context)
    with suppress(OSError):
        return disk_cache._load_overload(signature, context)


@cache
def _imports_checksum(module: str) -> int:
    """Return a checksum of a module's source and of every module of this package that it imports.

    It is part of the key of cached kernels, so that editing an imported file recompiles them.
    """
    source = Path(str(sys.modules[module].__file__)).read_bytes()
    package = module.partition(".")[0]
    checksum = zlib.crc32(source)
    for parent, names in re.findall(rf"^from ({package}\S*) import (.+)", source.decode(), re.M):
        for name in (parent, *(f"{parent}.{child}" for child in re.findall(r"\w+", names))):
            if name in sys.modules and not hasattr(sys.modules[name], "__path__"):
                checksum = zlib.crc32(_imports_checksum(name).to_bytes(4), checksum)
    return checksum


def thread_count() -> int:
    """Return how many threads to use: OMP_NUM_THREADS if it is set, or else the usable cores.

    The count of usable cores respects CPU affinity and a container's CPU quota.
    """
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    return _allowed_cores(os.getpid())


@cache
def _allowed_cores(_process: int) -> int:
    """Count the usable cores. The process id is only a cache key, so a forked child counts anew."""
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
    """Yield `function(item)` for each item, computing one result ahead on a background thread."""
    return map(function, items) if len(items) <= 1 else read_ahead(map(function, items))


def read_ahead(items: Iterator[Result]) -> Generator[Result, None, None]:
    """Yield an iterator's items, fetching the next on a thread while the caller uses this one."""
    end: Any = object()
    fetch = partial(copy_context().run, lambda: next(items, end))
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(fetch)
        while (item := job.result()) is not end:
            job = thread.submit(fetch)
            yield item


@contextmanager
def in_background(function: Callable[..., None]) -> Iterator[Callable[..., None]]:
    """Give the `with` block a function, `start(*arguments)`, that runs `function` on a thread.

    `start` first waits for the previous call to finish, and raises that call's error if it failed.
    Leaving the block waits for the last call.
    """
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
    """Return the shared thread pool. It is cached by process id, so a forked child gets its own."""
    return ThreadPoolExecutor(threads, __name__)


def release_freed_memory() -> None:
    """Return freed memory to the system, between two stages that each need much of it.

    glibc keeps what a thread has freed for that thread. On a large corpus, that is a quarter of the
    peak.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def balanced_slices(sizes: np.ndarray, largest: int = MAX_JOB_SIZE) -> list[slice]:
    """Split rows into consecutive slices of about equal work, to be shared among the threads.

    `sizes` has each row's amount of work, such as its non-zeros. There is about one slice for each
    thread, or more if needed to keep each slice's work to about `largest`. A small input gives a
    single slice.
    """
    if (total := int(sizes.sum())) <= min(MIN_JOB_SIZE, largest):
        return [slice(0, len(sizes))]
    return slices_of_size(sizes, min(max(total // thread_count() + 1, MIN_JOB_SIZE), largest))


def slices_of_size(sizes: np.ndarray, size: int) -> list[slice]:
    """Split rows into one or more consecutive slices whose `sizes` each add up to about `size`."""
    ends = np.cumsum(sizes)
    cuts = sorted({0, *np.searchsorted(ends, np.arange(size, ends[-1:].sum(), size)).tolist()})
    return [slice(start, stop) for start, stop in pairwise([*cuts, len(sizes)])]


def text_chunks(texts: Texts, largest: int = MAX_JOB_SIZE) -> list[Texts]:
    """Cut texts into one or more chunks, each a job for one thread."""
    if len(texts) <= 1:
        return [texts]
    return [texts[rows] for rows in balanced_slices(sizes_of(texts), largest)]
