"""Read Common Crawl's WET files, which hold the plain text of web pages as WARC records."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from textclf_torch.data.compression import open_binary
from textclf_torch.data.readers.request import Chunk, ColumnRequest, batched
from textclf_torch.data.sources import explaining_errors, unreadable
from textclf_torch.errors import InputError
from textclf_torch.settings.reading import ReadOptions

WARC_START = "WARC/1."
_HEADERS = {"url": "WARC-Target-URI", "date": "WARC-Date", "id": "WARC-Record-ID"}


def read_wet(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    """Yield the columns text, url, date and id, with a row for each page."""
    for pages in batched(_pages(path, options), request.chunk_rows):
        columns = {name: [page[name] for page in pages] for name in pages[0]}
        yield request.from_unnamed(path, columns)


def _pages(path: Path, options: ReadOptions) -> Iterator[dict[str, str]]:
    from warcio.archiveiterator import WARCIterator
    from warcio.exceptions import ArchiveLoadFailed

    with explaining_errors(path, options), open_binary(path) as stream:
        try:
            for record in WARCIterator(_Unzipped(stream), no_record_parse=True):
                if record.rec_type == "response":
                    raise InputError(
                        f"{path} holds web servers' responses, not plain text. Give the crawl's "
                        "WET file, whose name ends in .warc.wet.gz."
                    )
                body = record.raw_stream.read()
                if record.rec_headers["Content-Length"] != str(len(body)):
                    raise OSError("It ends in the middle of a page")
                if record.rec_type == "conversion":
                    page = {name: record.rec_headers[header] for name, header in _HEADERS.items()}
                    yield {"text": body.decode(options.encoding, options.encoding_errors), **page}
        except ArchiveLoadFailed as error:
            raise unreadable(path, error, "WET") from None


class _Unzipped:
    """A stream whose EOFError becomes an OSError, since warcio takes the former for the end."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.tell = stream, lambda: 0

    def read(self, size: int = -1) -> bytes:
        try:
            return self._stream.read(size)
        except EOFError as error:
            raise OSError(str(error)) from None
