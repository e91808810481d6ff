"""Locate the user's cache, which is always safe to delete."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Return TEXTCLF_CACHE or the usual folder. Raise RuntimeError for a user with no home."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "textclf_torch")
    return Path(os.environ.get("TEXTCLF_CACHE") or home).expanduser()
