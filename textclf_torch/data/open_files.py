"""Open input and output files as bytes or as text, with any compression that their suffix names."""

import bz2
import codecs
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from gzip import GzipFile
from itertools import chain, repeat
from pathlib import Path, PurePath
from typing import Any, TextIO

from textclf_torch._core.imports import zstandard
from textclf_torch.errors import InputError
from textclf_torch.settings.data import ReadOptions

STDIN = Path("-")
_COMPRESSION_SUFFIXES = ".gz", ".zst", ".zstd", ".bz2", ".xz"
# The exceptions that reading a missing, damaged or truncated file can raise.
READ_ERRORS = OSError, EOFError, zlib.error, lzma.LZMAError
# The decompressor class and the file class for each of these suffixes.
_CODECS: dict[str, Any] = {
    ".bz2": (bz2.BZ2Decompressor, bz2.BZ2File),
    ".xz": (lzma.LZMADecompressor, lzma.LZMAFile),
}
_BUFFER_BYTES = 1 << 20
# Reads are kept small, because the unused part of a read is copied whenever a compressed stream
# ends, and a file may hold a separate stream for each row.
_READ_BYTES = 1 << 17


def split_compression(name: str) -> tuple[PurePath, str]:
    """Split a file name from its compression suffix: "a.csv.gz" gives (a.csv, ".gz").

    The suffix is "" if the name does not end in that of a supported compression.
    """
    suffix = PurePath(name).suffix
    if suffix.lower() in _COMPRESSION_SUFFIXES:
        return PurePath(name.removesuffix(suffix)), suffix
    return PurePath(name), ""


def format_suffix(path: Path) -> str:
    """Return the suffix that names a file's format, in lower case: ".csv" for A.CSV.gz."""
    return split_compression(path.name)[0].suffix.lower()


@contextmanager
def open_binary(path: Path, mode: str = "rb", suffix: str | None = None) -> Iterator[Any]:
    """Open a file in mode "rb" or "wb", and decompress or compress it as its last suffix says.

    `suffix` overrides the path's own suffix. Pass it when writing a temporary file that will later
    be renamed to, say, "out.csv.gz".
    """
    with (
        path.open(mode) as file,
        _with_compression(
            file, mode, (path.suffix if suffix is None else suffix).lower()
        ) as stream,
    ):
        yield stream


def _with_compression(file: Any, mode: str, suffix: str) -> Any:
    if suffix == ".gz":
        # Without a name or a time in the header, the same rows always give the same bytes.
        return GzipFile("", mode, 6, file, mtime=0)
    if suffix in _CODECS:
        decompressor, writer = _CODECS[suffix]
        if mode == "wb":
            return writer(file, mode)
        return io.BufferedReader(_ConcatenatedStreams(file, decompressor), _BUFFER_BYTES)
    return _zstd(file, mode) if suffix in (".zst", ".zstd") else nullcontext(file)


def _zstd(file: Any, mode: str) -> Any:
    zstd = zstandard()
    if mode == "wb":
        parameter = zstd.CompressionParameter
        options: dict[int, int] = {parameter.compression_level: 1, parameter.checksum_flag: 1}
        return zstd.ZstdFile(file, "wb", options=options)
    # Reddit's dumps are made with --long=31, so their window is above zstd's default limit.
    window = zstd.DecompressionParameter.window_log_max
    decompressor = partial(zstd.ZstdDecompressor, options={window: window.bounds()[1]})
    return io.BufferedReader(
        _ConcatenatedStreams(file, decompressor, zstd.ZstdError), _BUFFER_BYTES
    )


class _ConcatenatedStreams(io.RawIOBase):
    """Decompresses a file that may consist of several compressed streams, one after another.

    Python's own BZ2File and LZMAFile stop without an error when a later stream is damaged, which
    would lose rows. This class raises instead. `errors` are the decompressor's exception types,
    which are raised again as OSError.
    """

    def __init__(
        self, file: Any, new_decompressor: Callable[[], Any], *errors: type[Exception]
    ) -> None:
        self._file = file
        self._new_decompressor = new_decompressor
        self._current = new_decompressor()
        self._errors = errors

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        decompressed = b""
        while not decompressed:
            data = b""
            if self._current.eof:
                # Zeros may pad the gap between two streams.
                data = self._current.unused_data.lstrip(b"\0")
                while not data:
                    if not (data := self._file.read(_READ_BYTES)):
                        return 0
                    data = data.lstrip(b"\0")
                self._current = self._new_decompressor()
            elif self._current.needs_input and not (data := self._file.read(_READ_BYTES)):
                raise EOFError("The file ends in the middle of its compressed data")
            try:
                decompressed = self._current.decompress(data, len(buffer))
            except self._errors as error:
                raise OSError(str(error)) from None
        buffer[: len(decompressed)] = decompressed
        return len(decompressed)


@contextmanager
def open_text(
    path: Path, options: ReadOptions, *, newline: str = "", alone: bool = True
) -> Iterator[TextIO]:
    """Open standard input, or a file that may be compressed, as text in `options.encoding`.

    Line ends are not translated, and a leading byte-order mark is dropped. Read errors become
    InputError. Pass `alone=False` for one of many files in a folder. A decoding error then asks the
    user to convert that file, and not to change the `encoding` of all of them.
    """
    with (
        explaining_errors(path, options, alone),
        _open_decoded(path, options.encoding, options.encoding_errors, newline) as stream,
    ):
        yield stream


@contextmanager
def open_lines(path: Path, options: ReadOptions, *, alone: bool = True) -> Iterator[Iterator[str]]:
    """Open a file as `open_text` does, and yield an iterator over its lines.

    A carriage return without a line feed ends a line only if the file has no line feed at all.
    """
    with open_text(path, options, newline="\n", alone=alone) as stream:
        first = stream.readline()
        head = [first] if first.endswith("\n") else io.StringIO(first, newline="")
        yield without_boms(chain(head, stream))


def without_boms(lines: Iterable[str]) -> Iterator[str]:
    """Drop the byte-order marks that concatenating files leaves at the start of lines."""
    return map(str.removeprefix, lines, repeat("\ufeff"))


@contextmanager
def explaining_errors(path: Path, options: ReadOptions, alone: bool = True) -> Iterator[None]:
    """Turn an error in reading or decoding a text file into an InputError that names the fix.

    `alone` has the same meaning as in `open_text`.
    """
    try:
        yield
    except UnicodeError as error:
        name = "Standard input" if path == STDIN else path
        encoding = options.encoding
        fix = f"Save this file as {encoding}, since `encoding` applies to every file in the folder."
        if alone:
            fix = (
                f"Save it as {encoding} or, if all the files given share another encoding, name it "
                "with `encoding=`, such as cp1252 (Excel on Windows), latin-1, utf-16 or gb18030."
            )
        raise InputError(
            f"{name} is not {encoding} text ({_first_undecodable_line(path, encoding)}"
            f"{getattr(error, 'reason', error)}). {fix} To read stray bytes as a placeholder, set "
            '`encoding_errors="replace"`.'
        ) from None
    except READ_ERRORS as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: Exception, kind: str = "") -> InputError:
    """Return the InputError for a file that the system or a format's library failed to read."""
    reason = str(getattr(error, "strerror", None) or error).rstrip(".")
    as_kind = f" as {kind}" if kind else ""
    return InputError(
        f"Cannot read {path}{as_kind}: {reason}. Check that the file is complete, that you have "
        "permission to read it, and that its suffix matches its format."
    )


@contextmanager
def _open_decoded(path: Path, encoding: str, errors: str, newline: str = "") -> Iterator[TextIO]:
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    if path == STDIN:
        wrapper = io.TextIOWrapper(sys.stdin.buffer, codec, errors, newline)
        try:
            yield wrapper
        finally:
            wrapper.detach()
    else:
        with open_binary(path) as file, io.TextIOWrapper(file, codec, errors, newline) as stream:
            yield stream


def _first_undecodable_line(path: Path, encoding: str) -> str:
    """Return a prefix such as "line 12: " for the first line that is not in the encoding.

    We decode the file with errors="replace" and with errors="backslashreplace", and look for the
    first line on which the two results differ. The result is "" for a pipe, which cannot be read a
    second time.
    """
    if path != STDIN and path.is_file():
        with (
            suppress(UnicodeError, *READ_ERRORS),
            _open_decoded(path, encoding, "replace") as replaced,
            _open_decoded(path, encoding, "backslashreplace") as escaped,
        ):
            for number, (line, escaped_line) in enumerate(zip(replaced, escaped, strict=False), 1):
                if line != escaped_line:
                    return f"line {number:,}: "
    return ""
