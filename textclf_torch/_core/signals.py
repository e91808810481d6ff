"""Change how the process handles SIGTERM for a while, and restore the old handler afterwards."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

_SignalHandler = Callable[[int, FrameType | None], object] | int | None

_inside_restoring_block = ContextVar("inside_restoring_block", default=False)


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise SystemExit within the block, so that `finally` clauses still clean up.

    If the program has installed its own handler, that handler stays.
    """
    installs = _in_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if installs:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        if installs:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def restoring_sigterm() -> Iterator[None]:
    """Restore the SIGTERM handler when the block ends, unless it is inside another such block.

    In distributed training, a process that has failed ignores SIGTERM so that torchrun cannot stop
    it before it prints its error. The command line opens the outermost block, and so SIGTERM stays
    ignored until the error is printed.
    """
    previous = signal.getsignal(signal.SIGTERM)
    is_outermost = not _inside_restoring_block.get()
    token = _inside_restoring_block.set(True)
    try:
        yield
    finally:
        _inside_restoring_block.reset(token)
        if is_outermost:
            on_sigterm(previous)


def on_sigterm(handler: _SignalHandler) -> None:
    """Install a handler for SIGTERM.

    This does nothing outside the main thread, where Python forbids it. It also does nothing if C
    code installed the current handler, because Python could not restore that handler later.
    """
    # `getsignal` returns None for a handler that was installed outside Python.
    if _in_main_thread() and signal.getsignal(signal.SIGTERM) not in (None, handler):
        signal.signal(signal.SIGTERM, handler)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
