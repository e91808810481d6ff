"""Write an Excel workbook. Each cell is written by its type, so no text becomes a formula."""

import datetime
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from textclf_torch._core.formatting import shorten
from textclf_torch.data.writers.values import Header, Write, python_cells, text_of
from textclf_torch.errors import InputError

# These are Excel's limits. The header takes one more row.
MAX_ROWS = 1_048_575
MAX_COLUMNS = 16_384
MAX_CHARACTERS = 32_767
_DIGITS = 15
_OTHER_FORMATS = "Write .csv, .jsonl or .parquet instead."
_TIME_FORMATS = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}


@contextmanager
def open_xlsx(file: Path, header: Header) -> Iterator[Write]:
    _require_within(len(header.names), MAX_COLUMNS, "columns")
    _require_within(header.n_rows, MAX_ROWS, "rows")
    with tempfile.TemporaryDirectory() as scratch:
        options = {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}
        try:
            with xlsxwriter.Workbook(file, options) as book:
                yield _Sheet(book, header.names).write
        except FileCreateError as error:
            raise error.args[0] from None


class _Sheet:
    def __init__(self, book: xlsxwriter.Workbook, names: list[str]) -> None:
        self.sheet = book.add_worksheet("predictions")
        self.names = names
        self.row = 0
        self.formats = {
            kind: book.add_format({"num_format": pattern})
            for kind, pattern in _TIME_FORMATS.items()
        }
        self.sheet.freeze_panes(1, 0)
        # Too narrow a column shows a date as ####.
        self.sheet.set_column(0, len(names) - 1, 20)
        self.write([[name] for name in names])

    def write(self, columns: list[Any]) -> None:
        for cells in zip(*map(python_cells, columns), strict=True):
            _require_within(self.row, MAX_ROWS, "rows")
            for column, cell in enumerate(cells):
                self._put(column, cell)
            self.row += 1

    def _put(self, column: int, cell: Any) -> None:
        if isinstance(cell, bool):
            self.sheet.write_boolean(self.row, column, cell)
        elif _is_excel_number(cell):
            self.sheet.write_number(self.row, column, cell)
        elif type(cell) in self.formats and _is_excel_time(cell):
            self.sheet.write_datetime(self.row, column, cell, self.formats[type(cell)])
        elif text := text_of(cell):
            if len(text.encode("utf-16-le")) > 2 * MAX_CHARACTERS:
                raise InputError(
                    f'The cell "{shorten(text)}" of the column "{shorten(self.names[column])}" is '
                    f"longer than Excel's limit of {MAX_CHARACTERS:,} characters. {_OTHER_FORMATS}"
                )
            self.sheet.write_string(self.row, column, text)


def _is_excel_number(cell: Any) -> bool:
    """Tell whether Excel can store a cell as a number. It keeps 15 digits, too few for some ids."""
    if isinstance(cell, int | Decimal):
        return len(Decimal(cell).as_tuple().digits) <= _DIGITS
    return isinstance(cell, float) and abs(cell) < 1e308


def _is_excel_time(cell: Any) -> bool:
    """Tell whether Excel can store a date or time. It lacks time zones and years before 1901."""
    if isinstance(cell, datetime.timedelta):
        return cell.days >= 0
    return getattr(cell, "tzinfo", None) is None and getattr(cell, "year", 2000) > 1900


def _require_within(count: int, most: int, what: str) -> None:
    if count > most:
        raise InputError(f"The output exceeds Excel's limit of {most:,} {what}. {_OTHER_FORMATS}")
