"""Locate the user's home folder, and the cache, which is always safe to delete."""

import os
from pathlib import Path

from textclf_torch.errors import InputError


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~` or `~user`. As in a shell, `~draft.csv` is a file's own name.

    `Path.expanduser` raises RuntimeError for such a name, and for a user with no home folder.
    """
    expanded = Path(os.path.expanduser(path))
    if expanded.parts[:1] == ("~",):
        raise InputError(f"{path} starts with ~, but there is no home folder. Give the full path.")
    return expanded


def cache_folder() -> Path:
    """Return TEXTCLF_CACHE or the usual folder. Raise RuntimeError for a user with no home."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "textclf_torch")
    return Path(os.environ.get("TEXTCLF_CACHE") or home).expanduser()
