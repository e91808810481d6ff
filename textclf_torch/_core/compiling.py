"""Keep track of the time that numba spends compiling kernels, which happens once per installation.

A run's times would mislead if they included it, so they are measured with `clock`.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Compiling is announced only once it has taken this many seconds.
_QUIET_SECONDS = 1.0


class CompileTimer:
    """Adds up the time spent compiling. Numba compiles under one lock, but its calls can nest."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.announce: Callable[[], None] | None = None
        self._depth = 0
        self._started = 0.0

    def start(self) -> None:
        if not self._depth:
            self._started = time.perf_counter()
        self._depth += 1

    def stop(self) -> None:
        self._depth -= 1
        if not self._depth:
            self.seconds += time.perf_counter() - self._started
        if self.announce and self.seconds >= _QUIET_SECONDS:
            announce, self.announce = self.announce, None
            announce()


TIMER = CompileTimer()


def clock() -> float:
    """Return the time in seconds, on a clock that leaves out the compiling of kernels."""
    return time.perf_counter() - TIMER.seconds


@contextmanager
def announcing_compilation(announce: Callable[[], None]) -> Iterator[None]:
    """Call `announce` once, if kernels take a noticeable time to compile within the block."""
    TIMER.seconds, TIMER.announce = 0.0, announce
    try:
        yield
    finally:
        TIMER.announce = None
