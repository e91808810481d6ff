"""Collect a run's warnings, and describe an error in one line."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from textclf_torch.errors import ConvergenceWarning, DataWarning, InputError

# A user can fix these errors. Any other error is a bug, and keeps its traceback.
USER_ERRORS = (InputError, OSError, MemoryError)
# The command line sets this, to rewrite the settings in a recorded message as overrides.
respell_settings: ContextVar[Callable[[str], str]] = ContextVar("respell_settings", default=str)


def describe_error(error: BaseException) -> str:
    message = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        place = f": {error.filename}" if error.filename else ""
        message = f"{error.strerror}{place}. Check the path, its permissions and the free space."
    return respell_settings.get()(" ".join([message, *getattr(error, "__notes__", [])]))


@contextmanager
def collecting_warnings(*, shown: bool = True) -> Iterator[list[str]]:
    """Yield a list that collects each distinct warning. If `shown`, each is also shown once."""
    notes: list[str] = []
    show = warnings.showwarning

    def keep(message: Warning | str, *details: Any, **more: Any) -> None:
        if (note := respell_settings.get()(str(message))) not in notes:
            notes.append(note)
            if shown:
                show(message, *details, **more)

    with warnings.catch_warnings():
        for category in DataWarning, ConvergenceWarning:
            warnings.simplefilter("always", category)
        warnings.showwarning = keep
        yield notes
