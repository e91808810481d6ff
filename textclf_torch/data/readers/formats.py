"""Choose the reader for a path. To add a format, write a function and list it in `READERS`."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from textclf_torch._core.limits import MAX_HEADER_ROW
from textclf_torch.data.compression import format_suffix
from textclf_torch.data.readers import arrow
from textclf_torch.data.readers.delimited import read_delimited, starts_with_header
from textclf_torch.data.readers.folders import read_folder
from textclf_torch.data.readers.json_records import read_json
from textclf_torch.data.readers.lines import LABEL_PREFIX, read_fasttext, read_lines
from textclf_torch.data.readers.mail import read_mail
from textclf_torch.data.readers.request import Chunk, ColumnRequest
from textclf_torch.data.readers.wet import WARC_START, read_wet
from textclf_torch.data.readers.workbook import read_workbook
from textclf_torch.data.remote import RemotePath
from textclf_torch.data.shard_folders import is_saved_dataset
from textclf_torch.data.sources import STDIN, open_text
from textclf_torch.errors import InputError
from textclf_torch.settings.reading import ReadOptions

Reader = Callable[[Path, ReadOptions, ColumnRequest], Iterator[Chunk]]

# The keys are the values of `format`, and also the suffixes of files.
READERS: dict[str, Reader] = {
    "csv": read_delimited,
    "tsv": read_delimited,
    "json": read_json,
    "jsonl": read_json,
    "ndjson": read_json,
    "parquet": arrow.read_parquet,
    "pq": arrow.read_parquet,
    "arrow": arrow.read_arrow,
    "feather": arrow.read_arrow,
    "eml": read_mail,
    "mbox": read_mail,
    "xlsx": read_workbook,
    "xlsm": read_workbook,
    "xls": read_workbook,
    "xlsb": read_workbook,
    "ods": read_workbook,
    "fasttext": read_fasttext,
    "lines": read_lines,
    "wet": read_wet,
}
# Parquet's magic number, then the first byte of a page header.
_PARQUET_START = "PAR1\x15"
_UNSUPPORTED = {"numbers", "zip", "tar", "tgz", "7z"}
_UNSUPPORTED |= {"yml", "yaml", "arff", "xml", "msg", "pst"}


def choose_reader(path: Path, options: ReadOptions, request: ColumnRequest) -> Reader:
    if options.format not in (names := ("auto", *READERS)):
        raise InputError(f"`format={options.format!r}` is not one of: {', '.join(names)}.")
    if path.is_dir():
        if isinstance(path, RemotePath):
            raise InputError(f"{path} is a folder. Give a pattern, such as {path}/*.parquet.")
        return arrow.read_saved_dataset if is_saved_dataset(path) else read_folder
    if not path.is_file() or path == STDIN:
        # Other readers look at a file's start before they read it, which a pipe does not allow.
        if request.labels or options.format not in ("auto", "lines"):
            raise InputError(
                f"{path} is a pipe, which is read only as unlabelled lines of text. "
                "Save the data to a file, and give its path."
            )
        return read_lines
    if options.format != "auto":
        return READERS[options.format]
    if (suffix := _suffix(path)) in _UNSUPPORTED:
        raise InputError(
            f"{path}: .{suffix} files cannot be read. Unpack it, or save it as CSV, xlsx, "
            "JSON Lines or Parquet."
        )
    return READERS.get(suffix) or _reader_by_content(path, options, request)


def choose_label_reader(path: Path, options: ReadOptions, request: ColumnRequest) -> Reader:
    """Choose the reader for a file of labels. One with no header has a label on each line."""
    if (reader := READERS.get(_suffix(path), read_delimited)) is not read_delimited:
        return reader
    with open_text(path, options) as stream:
        return reader if starts_with_header(stream.readline(), request, 1) else read_lines


def _suffix(path: Path) -> str:
    return format_suffix(path)[1:]


def _reader_by_content(path: Path, options: ReadOptions, request: ColumnRequest) -> Reader:
    with open_text(path, ReadOptions(encoding="latin-1")) as stream:
        start = stream.read(len(WARC_START))
    if start.startswith(_PARQUET_START):
        return arrow.read_parquet
    if start == WARC_START:
        return read_wet
    with open_text(path, options) as stream:
        lines = [line for line in islice(stream, MAX_HEADER_ROW) if line.strip()] or [""]
    first = lines[0]
    words = first.split() + [line.lstrip() for line in lines]
    if any(word.startswith(LABEL_PREFIX) for word in words):
        return read_fasttext
    # The second line is checked too, since the first may be cut short.
    if first.startswith('{"') and any(line.rstrip().endswith("}") for line in lines[:2]):
        return read_json
    needs_columns = len(request.required) > 1 or options.columns or options.delimiter
    return read_delimited if needs_columns or starts_with_header(first, request) else read_lines
