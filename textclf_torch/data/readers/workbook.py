"""Read workbooks: Excel's .xlsx, .xls and .xlsb, and OpenDocument's .ods."""

import re
import zipfile
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from textclf_torch._core.formatting import listing, warn
from textclf_torch._core.limits import MAX_HEADER_ROW
from textclf_torch.data.cells import as_text
from textclf_torch.data.open_files import unreadable
from textclf_torch.data.readers.headers import Row, find_header, read_table
from textclf_torch.data.readers.request import (
    ORIGINS,
    WHOLE,
    Chunk,
    ColumnRequest,
    TablePart,
    normalize_name,
)
from textclf_torch.errors import InputError
from textclf_torch.settings.data import ReadOptions

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

# An error cell in an .xlsx sheet's XML. The groups are its column letters and its row number.
_ERROR_CELL = re.compile(rb'<(?:\w+:)?c (?=[^>]*\bt="e")[^>]*\br="([A-Z]+)(\d+)"')


def read_workbook(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    from python_calamine import CalamineError, CalamineWorkbook

    numeric = request.number_columns
    try:
        with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
            sheet = _choose_sheet(path, book, options, request)
            rows = _rows(sheet, typed=request.whole or bool(numeric))
        if len(request.labels) > 1 or (request.labels and options.asks_for_multilabel):
            _mark_errors(path, sheet.name, rows, request)
    except (CalamineError, OSError, zipfile.BadZipFile) as error:
        raise unreadable(path, error, "a workbook") from None
    for chunk in read_table(path, iter(rows), options, request):
        parts = chunk.pop(WHOLE, [])
        if parts or numeric:  # The cells are `_TypedText`, which must not leave this module.
            for name in chunk.keys() - ORIGINS:
                if name in numeric:
                    chunk[name] = [getattr(cell, "value", cell) for cell in chunk[name]]
                else:
                    chunk[name] = list(map(str, chunk[name]))
        for names, columns, _ in parts:
            values = [[getattr(cell, "value", cell or None) for cell in cells] for cells in columns]
            chunk[WHOLE] = [TablePart(list(map(str, names)), values)]
        yield chunk


def _mark_errors(path: Path, sheet: str, rows: list[Row], request: ColumnRequest) -> None:
    """Write "#N/A" into `rows` wherever a label column has a spreadsheet error, such as #DIV/0!.

    The workbook library returns such cells as empty, and in multilabel data an empty cell would
    mean that the label does not apply.
    """
    from xml.etree import ElementTree

    wanted = set(map(normalize_name, request.labels))
    columns = {
        i
        for row in rows[:MAX_HEADER_ROW]
        for i, cell in enumerate(row)
        if normalize_name(cell) in wanted
    }
    # Only an .xlsx file's XML tells an error from an empty cell.
    with path.open("rb") as stream:
        if not zipfile.is_zipfile(stream):
            return
        archive = zipfile.ZipFile(stream)
        if "xl/workbook.xml" not in archive.namelist():
            return
        sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        ids = next(entry.attrib.values() for entry in sheets if entry.get("name") == sheet)
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        file = next(link.attrib["Target"] for link in links if link.get("Id") in ids)
        errors = _ERROR_CELL.findall(archive.read(file[1:] if file[0] == "/" else f"xl/{file}"))
    for letters, number in errors:
        row = int(number) - 1
        # Column letters count in base 26, where A (byte 64 + 1) is 1.
        column = reduce(lambda total, letter: 26 * total + letter - 64, letters, 0) - 1
        if column in columns and row < len(rows) and not rows[row][column]:
            rows[row][column] = "#N/A"


class _TypedText(str):
    """A cell's text, which also keeps the original number, time or boolean as `value`."""

    value: Any


def _typed_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    text = _TypedText(as_text(cell))
    # Excel has one kind of number, and shows a whole one without a point.
    whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15
    text.value = int(cell) if whole else cell
    return text


def _choose_sheet(
    path: Path, book: "CalamineWorkbook", options: ReadOptions, request: ColumnRequest
) -> "CalamineSheet":
    """Return the named sheet, or else the first visible one that has the requested columns."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    listed = [entry for entry in book.sheets_metadata if entry.typ == SheetTypeEnum.WorkSheet]
    if options.sheet is None:
        names = [entry.name for entry in listed if entry.visible == SheetVisibleEnum.Visible]
    else:
        named = normalize_name(options.sheet)
        names = [entry.name for entry in listed if normalize_name(entry.name) == named][:1]
    if not names:
        wanted = "visible sheet" if options.sheet is None else f'sheet "{options.sheet}"'
        present = listing([entry.name for entry in listed])
        raise InputError(
            f"{path} has no {wanted} (found: {present}). Choose one with `sheet=NAME`."
        )
    sheets = list(map(book.get_sheet_by_name, names))
    filled = [sheet for sheet in sheets if sheet.height] or sheets[:1]
    fitting = [
        sheet
        for sheet in filled
        if options.columns or find_header(_rows(sheet, MAX_HEADER_ROW), request) is not None
    ]
    chosen, *others = fitting or filled
    if others:
        warn(
            f'{path} has several sheets ({listing(names)}), and only "{chosen.name}" is read. '
            "Choose one with `sheet=NAME`."
        )
    return chosen


def _rows(sheet: "CalamineSheet", max_rows: int | None = None, typed: bool = False) -> list[Row]:
    """Return a sheet's rows as lists of text. With `typed`, numbers and dates are `_TypedText`.

    An error such as #N/A becomes "". A cell that is merged over several rows is repeated in each.
    """
    text = _typed_text if typed else as_text
    rows = [list(map(text, row)) for row in sheet.to_python(skip_empty_area=False, nrows=max_rows)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row) and any(row):
                row[left] = rows[top][left]
    while rows and not any(rows[-1]):
        rows.pop()
    return rows
