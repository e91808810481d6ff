"""Change the handler of SIGTERM for a while, and leave the process as it was found."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_RESTORING = ContextVar("restoring", default=False)


@contextmanager
def restoring_sigterm() -> Iterator[None]:
    """Put the handler back at the end. If these blocks are nested, only the outermost does so.

    A command can thus keep a failed rank's handler until it has printed that rank's error.
    """
    previous, outermost = signal.getsignal(signal.SIGTERM), not _RESTORING.get()
    token = _RESTORING.set(True)
    try:
        yield
    finally:
        _RESTORING.reset(token)
        if outermost:
            on_sigterm(previous)


def on_sigterm(handler: Any) -> None:
    """Set the handler, where Python can put the present one back."""
    in_main = threading.current_thread() is threading.main_thread()
    # None means a handler that was installed outside Python.
    if in_main and signal.getsignal(signal.SIGTERM) not in (None, handler):
        signal.signal(signal.SIGTERM, handler)
