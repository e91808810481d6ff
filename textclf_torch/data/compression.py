"""Read and write files that are compressed as their last suffix says."""

import bz2
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from gzip import GzipFile
from importlib import import_module
from pathlib import Path, PurePath
from typing import Any

SUFFIXES = ".gz", ".zst", ".zstd", ".bz2", ".xz"
# What a missing, damaged or truncated file raises.
READ_ERRORS = OSError, EOFError, zlib.error, lzma.LZMAError
_STREAMED: dict[str, Any] = {
    ".bz2": (bz2.BZ2Decompressor, bz2.BZ2File),
    ".xz": (lzma.LZMADecompressor, lzma.LZMAFile),
}
_BUFFER_BYTES = 1 << 20
# What is left of a read is copied at the end of each stream, and a file may have one for each row.
_READ_BYTES = 1 << 17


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
    with (
        path.open(mode) as file,
        _coded(file, mode, (path.suffix if suffix is None else suffix).lower()) as stream,
    ):
        yield stream


def _coded(file: Any, mode: str, suffix: str) -> Any:
    if suffix == ".gz":
        # Without a name or a time in the header, the same rows always give the same bytes.
        return GzipFile("", mode, 6, file, mtime=0)
    if suffix in _STREAMED:
        decompressor, writer = _STREAMED[suffix]
        if mode == "wb":
            return writer(file, mode)
        return io.BufferedReader(_Streams(file, decompressor), _BUFFER_BYTES)
    return _zstd(file, mode) if suffix in (".zst", ".zstd") else nullcontext(file)


def _zstd(file: Any, mode: str) -> Any:
    zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    if mode == "wb":
        parameter = zstd.CompressionParameter
        options: dict[int, int] = {parameter.compression_level: 1, parameter.checksum_flag: 1}
        return zstd.ZstdFile(file, "wb", options=options)
    # Reddit's dumps are made with --long=31, which is past the default limit on the window.
    window = zstd.DecompressionParameter.window_log_max
    decompressor = partial(zstd.ZstdDecompressor, options={window: window.bounds()[1]})
    return io.BufferedReader(_Streams(file, decompressor, zstd.ZstdError), _BUFFER_BYTES)


class _Streams(io.RawIOBase):
    """Reads streams that follow each other. Python's own files end silently at a damaged one.

    The decompressor's `errors` are raised as OSError.
    """

    def __init__(
        self, file: Any, new_decompressor: Callable[[], Any], *errors: type[Exception]
    ) -> None:
        self._file, self._new, self._current = file, new_decompressor, new_decompressor()
        self._errors = errors

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        found = b""
        while not found:
            data = b""
            if self._current.eof:
                # Zeros may pad the gap between two streams.
                data = self._current.unused_data.lstrip(b"\0")
                while not data:
                    if not (data := self._file.read(_READ_BYTES)):
                        return 0
                    data = data.lstrip(b"\0")
                self._current = self._new()
            elif self._current.needs_input and not (data := self._file.read(_READ_BYTES)):
                raise EOFError("It ends in the middle of its compressed data")
            try:
                found = self._current.decompress(data, len(buffer))
            except self._errors as error:
                raise OSError(str(error)) from None
        buffer[: len(found)] = found
        return len(found)
