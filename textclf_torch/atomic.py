"""Writing a file or a folder so that it appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to make a file or folder at. On success it takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{path.name}.", dir=path.parent))
    draft, earlier = scratch / "draft", scratch / "earlier"
    try:
        yield draft
        for file in draft.iterdir() if draft.is_dir() else [draft]:
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        if draft.is_dir() and path.is_dir():
            # A folder cannot be renamed over another. A kill just here leaves both in `scratch`.
            path.rename(earlier)
        draft.replace(path)
    finally:
        if earlier.exists() and not path.exists():
            earlier.rename(path)
        shutil.rmtree(scratch, ignore_errors=True)
