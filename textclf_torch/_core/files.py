"""Find the home and cache folders, write outputs atomically, and protect edited outputs.

An atomic write goes to a temporary path, called a draft, which is renamed into place once it is
complete. A reader sees the old output or the new one, and never half of either.
"""

import ctypes
import errno
import json
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import chdir, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from textclf_torch._core.signals import exit_on_sigterm
from textclf_torch.errors import InputError

_SCRATCH_SUFFIX = ".partial"
_CHECKSUM_READ_BYTES = 1 << 22
# These two constants are arguments of Linux's renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~` or `~user` as a shell does. A name like `~draft.csv` is left unchanged.

    `Path.expanduser` would raise RuntimeError for such a name, and for a user with no home folder.
    """
    expanded = Path(os.path.expanduser(path))
    if expanded.parts[:1] == ("~",):
        raise InputError(f"{path} starts with ~, but there is no home folder. Give the full path.")
    return expanded


def cache_folder() -> Path:
    """Return the package's cache folder: $TEXTCLF_CACHE if set, and else ~/.cache/textclf_torch.

    $XDG_CACHE_HOME replaces ~/.cache. The folder is always safe to delete. Raises RuntimeError if
    the path needs a home folder and the user has none.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "textclf_torch")
    return Path(os.environ.get("TEXTCLF_CACHE") or default).expanduser()


@contextmanager
def replacing(path: Path, scratch_in: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write a file or folder at, and move that to `path` on success.

    If the block fails, `path` stays as it was. The new file keeps the old one's permissions. If
    `path` is a symbolic link, the link's target is replaced. The temporary path lies beside
    `path`, or in the folder `scratch_in`, which must be on the same file system.
    """
    with exit_on_sigterm():
        path = path.resolve()
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        scratch_in = scratch_in or path.parent
        scratch_in.mkdir(parents=True, exist_ok=True)
        scratch = scratch_in / f".{path.name}.{os.urandom(4).hex()}{_SCRATCH_SUFFIX}"
        # On Windows, a file would keep a private folder's permissions after it was moved out.
        scratch.mkdir(0o777 if os.name == "nt" else 0o700)
        draft = scratch / "draft"
        backup = scratch / "earlier"
        try:
            yield draft
            # Step out of the current folder while it is replaced. Windows would refuse to replace
            # it, and other systems would leave this process inside the deleted folder.
            is_current = path.is_dir() and path.samefile(os.curdir)
            with chdir(path.parent) if is_current else nullcontext():
                _move_into_place(draft, path, backup)
        finally:
            if backup.exists() and not path.exists():
                backup.rename(path)
            shutil.rmtree(scratch, ignore_errors=True)


def _move_into_place(draft: Path, path: Path, backup: Path) -> None:
    """Flush `draft` to disk and rename it to `path`.

    If `path` is a folder that cannot be swapped atomically, it is first renamed to `backup`.
    """
    for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
        with file.open("r+b") as handle:
            os.fsync(handle.fileno())
    if path.exists():
        shutil.copymode(path, draft)
        # Only root may change a file's owner, and Windows has no chown.
        with suppress(PermissionError, AttributeError):
            os.chown(draft, path.stat().st_uid, path.stat().st_gid)
    if draft.is_dir() and path.is_dir():
        if _exchange(draft, path):
            return
        # A folder cannot be renamed over another, so this takes two steps. If the process is
        # killed between them, both versions can still be found in the scratch folder.
        path.rename(backup)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.replace(path)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths atomically and return True, or return False if the system cannot do that.

    Only Linux can, and not on every file system.
    """
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    status = rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE)
    return status == 0


def discard_drafts(folder: Path) -> None:
    """Delete the temporary files that `replacing` left in a folder when a process was killed.

    The caller must make sure that no other process is writing to the folder.
    """
    for scratch in folder.glob(f".*{_SCRATCH_SUFFIX}"):
        shutil.rmtree(scratch, ignore_errors=True)


def file_checksum(file: Path) -> int:
    """Return the CRC-32 of a file's content."""
    checksum = 0
    with file.open("rb") as stream:
        for piece in iter(partial(stream.read, _CHECKSUM_READ_BYTES), b""):
            checksum = zlib.crc32(piece, checksum)
    return checksum


def require_replaceable(
    path: Path,
    recorded: Collection[int],
    advice: str,
    checksum: Callable[[Path], int] = file_checksum,
) -> None:
    """Raise InputError unless a file or folder is absent, empty, or exactly as we wrote it.

    This is the one rule for replacing an output. A user may have corrected labels in the output by
    hand, and a corrected label looks like a prediction. So each writer stores a checksum in or
    beside its output, and an output whose checksum has changed is never replaced.

    `recorded` holds the stored checksums, and is empty if there are none. `advice` is the last
    sentence of the error, which tells the user what to do.
    """
    if not path.exists():
        return
    has_content = any(path.iterdir()) if path.is_dir() else path.stat().st_size > 0
    if not has_content:
        return
    if not recorded:
        raise InputError(
            f"{path} already exists, and has no checksum to show that textclf_torch wrote it. It "
            f"may be your own work, which would be lost if it were replaced. {advice}"
        )
    if checksum(path) not in recorded:
        raise InputError(
            f"{path} was edited after textclf_torch wrote it, and the edits would be lost if it "
            f"were replaced. {advice}"
        )


def has_only_listed_files(
    folder: Path, description: str, listed_files: Callable[[Any], set[str]]
) -> bool:
    """Tell whether a folder is empty, or holds only the files of a saved model or an export.

    `description` names the folder's JSON manifest, and `listed_files` maps the parsed manifest to
    the file names that belong there. Replacing a folder deletes everything in it, so this check
    protects unrelated files even when `overwrite=True` turns `require_replaceable` off.
    """
    try:
        names = {path.name for path in folder.iterdir()}
        return not names or names <= listed_files(json.loads((folder / description).read_bytes()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
