"""Prepare errors and warnings for the user, with settings named as that user would type them.

Our messages name a setting as Python takes it, in backticks: `min_df=2`. Someone on the command
line types features.min_df=2 instead. A run also saves messages in its metrics and its report, where
the command line cannot rewrite them afterwards. So the command line installs its rewriting function
with `spelling_settings_with`, and the run passes each message through `respell_settings`.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from textclf_torch.errors import ConvergenceWarning, DataWarning, InputError

# A user can fix these errors. Any other error is a bug, and keeps its traceback.
USER_ERRORS = (InputError, OSError, MemoryError)

_respell: ContextVar[Callable[[str], str]] = ContextVar("respell", default=str)


def respell_settings(message: str) -> str:
    """Rewrite the settings that a message names, to suit the way in which the run was started.

    From the command line, `min_df=2` becomes features.min_df=2. From Python, nothing changes.
    """
    return _respell.get()(message)


@contextmanager
def spelling_settings_with(respell: Callable[[str], str]) -> Iterator[None]:
    """Make `respell_settings` rewrite messages with the function `respell` within the block."""
    token = _respell.set(respell)
    try:
        yield
    finally:
        _respell.reset(token)


def describe_error(error: BaseException) -> str:
    """Return an error's message and notes as one string, to show in place of a traceback."""
    message = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        place = f": {error.filename}" if error.filename else ""
        message = f"{error.strerror}{place}. Check the path, its permissions and the free space."
        if isinstance(error, PermissionError) and os.name == "nt":
            message += " If the file is open in another program, such as Excel, close it there."
    return respell_settings(" ".join([message, *getattr(error, "__notes__", [])]))


@contextmanager
def collecting_warnings(*, shown: bool = True) -> Iterator[list[str]]:
    """Yield a list that collects the text of each distinct warning issued within the block.

    With `shown=True`, each distinct warning is also displayed once. Otherwise it is silenced.
    """
    notes: list[str] = []
    show = warnings.showwarning

    def keep(message: Warning | str, *details: Any, **more: Any) -> None:
        note = respell_settings(str(message))
        if note not in notes:
            notes.append(note)
            if shown:
                show(message, *details, **more)

    with warnings.catch_warnings():
        for category in DataWarning, ConvergenceWarning:
            warnings.simplefilter("always", category)
        warnings.showwarning = keep
        yield notes
