"""Excel workbooks."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from textclf_torch.data.cells import as_text
from textclf_torch.data.columns import Chunk, Request, fold
from textclf_torch.data.limits import MAX_HEADER_ROW
from textclf_torch.data.options import ReadOptions
from textclf_torch.data.sources import unreadable
from textclf_torch.data.table import Row, find_header, read_table
from textclf_torch.errors import InputError
from textclf_torch.phrasing import listing, warn

# XML parsers raise subclasses of SyntaxError, and a zip that is no workbook raises KeyError.
_DAMAGE = (OSError, EOFError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile, zlib.error)


def read_workbook(path: Path, options: ReadOptions, request: Request) -> Iterator[Chunk]:
    from openpyxl import load_workbook

    try:
        with (
            path.open("rb") as stream,
            closing(load_workbook(stream, read_only=True, data_only=True)) as book,
        ):
            sheet = _choose_sheet(path, book.worksheets, options, request)
            yield from read_table(path, _rows(sheet), options, request)
    except InputError:
        raise
    except _DAMAGE as error:
        raise unreadable(path, error, "an xlsx workbook") from None


def _choose_sheet(path: Path, sheets: list[Any], options: ReadOptions, request: Request) -> Any:
    """Return the named sheet, or else the first that has the requested columns."""
    titles = listing([sheet.title for sheet in sheets])
    if options.sheet is not None:
        for sheet in sheets:
            if fold(sheet.title) == fold(options.sheet):
                return sheet
        raise InputError(
            f'{path} has no sheet "{options.sheet}" (found: {titles}). Correct data.sheet=.'
        )
    heads = {sheet: list(islice(_rows(sheet), MAX_HEADER_ROW)) for sheet in sheets}
    filled = [sheet for sheet in sheets if heads[sheet]] or sheets
    fitting = [s for s in filled if options.columns or find_header(heads[s], request) is not None]
    chosen = (fitting or filled)[0]
    if len(fitting or filled) > 1:
        warn(
            f'{path} has several sheets ({titles}), and only "{chosen.title}" is read. '
            "Choose one with data.sheet=NAME."
        )
    return chosen


def _rows(sheet: Any) -> Iterator[Row]:
    """Yield rows as text, less the empty ones that formatting leaves below the table."""
    from openpyxl.utils.escape import unescape

    # Some programs record a wrong size, which would cut the table short.
    sheet.reset_dimensions()
    empty_rows = 0
    for values in sheet.iter_rows(values_only=True):
        row = [unescape(as_text(value)) for value in values]
        if any(row):
            yield from ([""] for _ in range(empty_rows))
            empty_rows = 0
            yield row
        else:
            empty_rows += 1
