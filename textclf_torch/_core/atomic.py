"""Writing a file or a folder so that it appears whole or not at all."""

import ctypes
import errno
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_SUFFIX = ".partial"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Turn a SIGTERM that would end the process at once into an exit that cleans up."""
    in_main = threading.current_thread() is threading.main_thread()
    if ours := in_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to make a file or folder at. On success it takes the place of `path`.

    A symbolic link stays, and its target is replaced. What is replaced passes on its permissions.
    """
    with _unwinding_on_sigterm():
        yield from _replacing(path.resolve())


def _replacing(path: Path) -> Iterator[Path]:
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(_SUFFIX, f".{path.name}.", path.parent))
    draft, earlier = scratch / "draft", scratch / "earlier"
    try:
        yield draft
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        if path.exists():
            shutil.copymode(path, draft)
            with suppress(PermissionError, AttributeError):  # Only root may, and not on Windows.
                os.chown(draft, path.stat().st_uid, path.stat().st_gid)
        if draft.is_dir() and path.is_dir():
            if _exchange(draft, path):
                return
            # A folder cannot be renamed over another. A kill just here leaves both in `scratch`.
            path.rename(earlier)
        draft.replace(path)
    finally:
        if earlier.exists() and not path.exists():
            earlier.rename(path)
        shutil.rmtree(scratch, ignore_errors=True)


def holds_only_ours(folder: Path, description: str, ours: Callable[[Any], set[str]]) -> bool:
    """Tell whether a folder is empty, or has only what `ours` finds listed in its JSON file."""
    try:
        names = {path.name for path in folder.iterdir()}
        return not names or names <= ours(json.loads((folder / description).read_bytes()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False


def discard_drafts(folder: Path) -> None:
    """Remove what killed writers left in a folder that nothing else is writing to."""
    for scratch in folder.glob(f".*{_SUFFIX}"):
        shutil.rmtree(scratch, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, which only Linux can do, and not on every file system."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    places = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return rename is not None and rename(*places, _RENAME_EXCHANGE) == 0
