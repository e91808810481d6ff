"""What the commands tell the user on standard error."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from textclf_torch.cli.spelling import as_overrides
from textclf_torch.errors import ConvergenceWarning, DataWarning, InputError

# The errors that a user can put right. Any other is a bug, and keeps its traceback.
EXPECTED = (InputError, OSError, MemoryError)


def say(message: str) -> None:
    from tqdm import tqdm

    # Through tqdm, so that a line does not land in the middle of a progress bar.
    tqdm.write(message, file=sys.stderr)


def describe(error: BaseException, command: str = "train") -> str:
    message = str(error)
    if isinstance(error, MemoryError):
        message = "Out of memory. Try data.streaming=true, or fewer features (features.min_df=2)."
    elif isinstance(error, OSError) and error.strerror:
        place = f": {error.filename}" if error.filename else ""
        message = f"{error.strerror}{place}. Check the path, its permissions and the free space."
    return as_overrides(" ".join([message, *getattr(error, "__notes__", [])]), command)


@contextmanager
def collecting_warnings(command: str = "train", *, shown: bool = True) -> Iterator[list[str]]:
    """Yield a list that gathers each distinct warning, and show it as a plain line."""
    notes: list[str] = []

    def keep(message: Warning | str, *_: Any, **__: Any) -> None:
        if (note := as_overrides(str(message), command)) not in notes:
            notes.append(note)
            if shown:
                say(f"Warning: {note}")

    with warnings.catch_warnings():
        for category in DataWarning, ConvergenceWarning:
            warnings.simplefilter("always", category)
        warnings.showwarning = keep
        yield notes
