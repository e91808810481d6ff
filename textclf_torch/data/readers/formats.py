"""The table of file formats, and the choice of a reader for a file.

To add a format, write a reader as `request.py` describes, and add a line to `READERS`. Files with
that suffix, folders of such files and the setting `format` then all use it.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from textclf_torch._core.limits import MAX_HEADER_ROW
from textclf_torch.data.open_files import format_suffix, open_text
from textclf_torch.data.readers.arrow import read_arrow, read_parquet
from textclf_torch.data.readers.delimited import read_delimited, starts_with_header
from textclf_torch.data.readers.json_records import read_json
from textclf_torch.data.readers.mail import read_mail
from textclf_torch.data.readers.plain_text import (
    LABEL_PREFIX,
    WARC_START,
    read_fasttext,
    read_lines,
    read_wet,
)
from textclf_torch.data.readers.request import Chunk, ColumnRequest
from textclf_torch.data.readers.workbook import read_workbook
from textclf_torch.errors import InputError
from textclf_torch.settings.data import ReadOptions

Reader = Callable[[Path, ReadOptions, ColumnRequest], Iterator[Chunk]]

# Each key is both a file suffix and a value of the setting `format`.
READERS: dict[str, Reader] = {
    "csv": read_delimited,
    "tsv": read_delimited,
    "json": read_json,
    "jsonl": read_json,
    "ndjson": read_json,
    "parquet": read_parquet,
    "pq": read_parquet,
    "arrow": read_arrow,
    "feather": read_arrow,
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
# Suffixes that would be misread as lines of text, and so are refused unless `READERS` has them.
_UNSUPPORTED = {"numbers", "zip", "tar", "tgz", "7z", "yml", "yaml", "arff", "xml", "msg", "pst"}


def is_table_suffix(suffix: str) -> bool:
    """Tell whether files with a suffix such as ".csv" are tables, with named columns.

    A folder of tables is read as the shards of one data set. In a folder of mail or plain text,
    the name of each file or subfolder is a class instead.
    """
    return READERS.get(suffix[1:].lower()) not in (None, read_mail, read_fasttext, read_lines)


def reader_for_file(path: Path, options: ReadOptions, request: ColumnRequest) -> Reader:
    """Choose a regular file's reader by the setting `format`, its suffix, or else its content."""
    if options.format != "auto":
        return READERS[options.format]
    suffix = format_suffix(path)[1:]
    if suffix in READERS:
        return READERS[suffix]
    if suffix in _UNSUPPORTED:
        raise InputError(
            f"{path}: .{suffix} files cannot be read. If this is an archive, unpack it. Otherwise "
            "save it as CSV, xlsx, JSON Lines or Parquet."
        )
    return _reader_by_content(path, options, request)


def reader_for_labels(path: Path, options: ReadOptions, request: ColumnRequest) -> Reader:
    """Choose the reader for a separate file of labels, such as the one in `train_labels`.

    The file is either a table with a label column, or has no header and a label on each line.
    """
    reader = READERS.get(format_suffix(path)[1:], read_delimited)
    if reader is not read_delimited:
        return reader
    with open_text(path, options) as stream:
        return reader if starts_with_header(stream.readline(), request, 1) else read_lines


def _reader_by_content(path: Path, options: ReadOptions, request: ColumnRequest) -> Reader:
    """Guess the format of a file with an unknown suffix from its first bytes and lines."""
    with open_text(path, ReadOptions(encoding="latin-1")) as stream:
        start = stream.read(len(WARC_START))
    if start.startswith(_PARQUET_START):
        return read_parquet
    if start == WARC_START:
        return read_wet
    with open_text(path, options) as stream:
        lines = [line for line in islice(stream, MAX_HEADER_ROW) if line.strip()] or [""]
    first = lines[0]
    words = first.split() + [line.lstrip() for line in lines]
    if any(word.startswith(LABEL_PREFIX) for word in words):
        return read_fasttext
    # The first line of JSON Lines may be cut short, so a closing brace on the second also counts.
    if first.startswith('{"') and any(line.rstrip().endswith("}") for line in lines[:2]):
        return read_json
    needs_columns = len(request.required) > 1 or options.columns or options.delimiter
    return read_delimited if needs_columns or starts_with_header(first, request) else read_lines
