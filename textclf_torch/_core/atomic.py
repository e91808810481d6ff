"""Write a file or a folder atomically, so that it appears complete or not at all."""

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
def _exit_on_sigterm() -> Iterator[None]:
    """Turn an unhandled SIGTERM into SystemExit, so that `finally` blocks still clean up."""
    in_main = threading.current_thread() is threading.main_thread()
    if installed := in_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        if installed:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def replacing(path: Path, scratch_in: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path for a new file or folder, which replaces `path` on success.

    If `path` is a symbolic link, its target is replaced. The old permissions are kept. The
    temporary path lies beside `path`, or in the folder `scratch_in` on the same file system.
    """
    with _exit_on_sigterm():
        yield from _replacing(path.resolve(), scratch_in)


def _replacing(path: Path, scratch_in: Path | None) -> Iterator[Path]:
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    (scratch_in := scratch_in or path.parent).mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(_SUFFIX, f".{path.name}.", scratch_in))
    draft, backup = scratch / "draft", scratch / "earlier"
    try:
        yield draft
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        if path.exists():
            shutil.copymode(path, draft)
            with suppress(PermissionError, AttributeError):  # It needs root, and not Windows.
                os.chown(draft, path.stat().st_uid, path.stat().st_gid)
        if draft.is_dir() and path.is_dir():
            if _exchange(draft, path):
                return
            # A folder cannot be renamed over another. A kill after this leaves both in `scratch`.
            path.rename(backup)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(path)
    finally:
        if backup.exists() and not path.exists():
            backup.rename(path)
        shutil.rmtree(scratch, ignore_errors=True)


def has_only_listed_files(folder: Path, description: str, ours: Callable[[Any], set[str]]) -> bool:
    """Tell whether a folder has no files but those that `ours` reads from its JSON description."""
    try:
        names = {path.name for path in folder.iterdir()}
        return not names or names <= ours(json.loads((folder / description).read_bytes()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False


def discard_drafts(folder: Path) -> None:
    """Remove the temporary files of killed writers. Nothing else may be writing to the folder."""
    for scratch in folder.glob(f".*{_SUFFIX}"):
        shutil.rmtree(scratch, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, which only Linux can do, and not on every file system."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    places = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return rename is not None and rename(*places, _RENAME_EXCHANGE) == 0
