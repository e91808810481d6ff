"""Read and write files that are compressed as their last suffix says."""

import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from gzip import GzipFile
from pathlib import Path, PurePath
from typing import Any

SUFFIXES = ".gz", ".zst", ".bz2", ".xz"
# What a missing, damaged or truncated file raises.
READ_ERRORS = OSError, EOFError, zlib.error, lzma.LZMAError
# Unlike Python's bz2, Arrow's reports a damaged frame that follows a whole one.
_ARROW_CODECS = {".zst": "zstd", ".bz2": "bz2"}
_BUFFER_BYTES = 1 << 20


def split_compression(name: str) -> tuple[PurePath, str]:
    """Return a file's name without its suffix of compression, and that suffix or ""."""
    suffix = PurePath(name).suffix
    compressed = suffix.lower() in SUFFIXES
    return (PurePath(name.removesuffix(suffix)), suffix) if compressed else (PurePath(name), "")


def format_suffix(path: Path) -> str:
    """Return the suffix that names a file's format, in lower case: ".csv" for A.CSV.gz."""
    return split_compression(path.name)[0].suffix.lower()


@contextmanager
def open_binary(path: Path, mode: str = "rb", suffix: str | None = None) -> Iterator[Any]:
    """Open a file in mode "rb" or "wb". A draft has no suffix of its own, so pass its target's."""
    with path.open(mode) as file, _coded(file, mode, (suffix or path.suffix).lower()) as stream:
        yield stream


def _coded(file: Any, mode: str, suffix: str) -> Any:
    if suffix == ".gz":
        # Without a name or a time in the header, the same rows always give the same bytes.
        return GzipFile("", mode, 6, file, mtime=0)
    if suffix == ".xz":
        return lzma.LZMAFile(file, mode)
    if suffix not in _ARROW_CODECS:
        return nullcontext(file)
    import pyarrow

    wrap = pyarrow.input_stream if mode == "rb" else pyarrow.output_stream
    return wrap(file, compression=_ARROW_CODECS[suffix], buffer_size=_BUFFER_BYTES)
