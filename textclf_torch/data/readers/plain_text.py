"""Read plain text with no header: a text on each line, fastText's format and Common Crawl's WET."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from textclf_torch._core.formatting import shorten
from textclf_torch.data.open_files import explaining_errors, open_binary, open_lines, unreadable
from textclf_torch.data.readers.request import Chunk, ColumnRequest, batched
from textclf_torch.errors import InputError
from textclf_torch.settings.data import ReadOptions

LABEL_PREFIX = "__label__"
# fastText accepts a label anywhere in a line, as long as the prefix starts a word.
_LABEL = re.compile(rf"{LABEL_PREFIX}(?<!\S{LABEL_PREFIX})(\S*)\s*")
# A label that is followed by a comma or semicolon in place of a space: "__label__a,some text".
_JOINED = re.compile(rf"{LABEL_PREFIX}[^\s,;，]+[,;，]\S")

WARC_START = "WARC/1."
_WET_HEADERS = {"url": "WARC-Target-URI", "date": "WARC-Date", "id": "WARC-Record-ID"}


def read_lines(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    """Read each line as a text, or as a label if no text is requested (a file of labels)."""
    role = "text" if request.text else "label"
    with open_lines(path, options) as stream:
        for lines in batched(stream, request.chunk_rows):
            yield request.from_unnamed(path, {role: [line.rstrip("\r\n") for line in lines]})


def read_fasttext(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    """Read lines such as "__label__spam win a prize". A line with several labels gives a list."""
    with open_lines(path, options) as stream:
        for number, lines in enumerate(batched(stream, request.chunk_rows)):
            if number == 0:
                _require_spaces(path, lines)
            kept = [i for i, line in enumerate(lines) if request.keep_blank or line.strip()]
            # Splitting on a group alternates pieces of text with labels.
            rows = [_LABEL.split(lines[i]) for i in kept]
            texts = ["".join(parts[::2]).strip() for parts in rows]
            labels = [parts[1] if len(parts) == 3 else parts[1::2] or None for parts in rows]
            chunk = request.from_unnamed(path, {"text": texts, "label": labels})
            yield request.with_origins(chunk, (number * request.chunk_rows + i for i in kept))


def _require_spaces(path: Path, lines: list[str]) -> None:
    """Raise InputError if nearly all fastText labels run into the text, as in "__label__a,hi"."""
    joined = list(filter(_JOINED.search, lines))
    if len(joined) > 0.9 * sum(LABEL_PREFIX in line for line in lines):
        raise InputError(
            f'{path} has no space after its labels, as in "{shorten(joined[0].strip(), 60)}", so a '
            "word of each text would become part of its label. Put a space after each label."
        )


def has_several_labels(path: Path, options: ReadOptions) -> bool:
    """Tell whether any line of a fastText file has more than one label."""
    with open_lines(path, options) as stream:
        candidates = (line for line in stream if line.count(LABEL_PREFIX) > 1)
        return any(len(_LABEL.findall(line)) > 1 for line in candidates)


def read_wet(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    """Read a Common Crawl WET file, with a row for each web page: its text, url, date and id."""
    for pages in batched(_pages(path, options), request.chunk_rows):
        columns = {name: [page[name] for page in pages] for name in pages[0]}
        yield request.from_unnamed(path, columns)


def _pages(path: Path, options: ReadOptions) -> Iterator[dict[str, str]]:
    from warcio.archiveiterator import WARCIterator
    from warcio.exceptions import ArchiveLoadFailed

    with explaining_errors(path, options), open_binary(path) as stream:
        try:
            for record in WARCIterator(_TruncationAsOSError(stream), no_record_parse=True):
                if record.rec_type == "response":
                    raise InputError(
                        f"{path} is a WARC file of raw HTTP responses, and not of plain text. Give "
                        "the crawl's WET file, whose name ends in .warc.wet.gz."
                    )
                body = record.raw_stream.read()
                if record.rec_headers["Content-Length"] != str(len(body)):
                    raise OSError("The file ends in the middle of a page")
                if record.rec_type == "conversion":
                    page = {
                        name: record.rec_headers[header] for name, header in _WET_HEADERS.items()
                    }
                    yield {"text": body.decode(options.encoding, options.encoding_errors), **page}
        except ArchiveLoadFailed as error:
            raise unreadable(path, error, "WET") from None


class _TruncationAsOSError:
    """Wraps a binary stream, and turns its EOFError into OSError.

    A truncated compressed file raises EOFError, which warcio would mistake for the normal end of
    the file.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def tell(self) -> int:
        return 0  # warcio asks for the offsets of records, which we do not use.

    def read(self, size: int = -1) -> bytes:
        try:
            return self._stream.read(size)
        except EOFError as error:
            raise OSError(str(error)) from None
