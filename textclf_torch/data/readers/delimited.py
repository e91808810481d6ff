"""Read CSV, TSV and other delimited text files."""

import csv
import importlib.util
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from textclf_torch._core import limits
from textclf_torch._core.formatting import shorten, warn
from textclf_torch.data.readers.headers import Row, find_header, read_table
from textclf_torch.data.readers.request import (
    CHUNK_ROWS,
    ORIGINS,
    WHOLE,
    Chunk,
    ColumnRequest,
    TablePart,
)
from textclf_torch.data.sources import open_text, without_boms
from textclf_torch.data.writers.safe_csv import unescape_cell
from textclf_torch.errors import InputError
from textclf_torch.settings.reading import ReadOptions

# A tie goes to the earlier delimiter, which is rarer in prose and less likely to fit by chance.
DELIMITERS = "\t;|,"
# A first line such as sep=; tells Excel the delimiter. Excel gives that line no row.
_DECLARATION = re.compile(r'(?i)\ufeff*"?sep=([^"\r\n])"?(?:\1|[,;\s])*')


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool = True
    padded: bool = False
    quote: str = '"'
    declared: bool = False  # The first line is a sep= line.


@cache
def _csv_module(field_size_limit: int) -> Any:
    """Return a private instance of the CSV parser's module, with its own limit on a cell's size.

    Calling `csv.field_size_limit` would change the limit for the user's whole program.
    """
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(field_size_limit)
    return module


def _row_parser() -> Any:
    return _csv_module(limits.MAX_TEXT_CHARACTERS)


def read_delimited(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    dialect = choose_dialect(path, options, request)
    rows = chain.from_iterable(_row_batches(path, options, dialect))
    for chunk in read_table(path, rows, options, request, dialect.delimiter):
        parts = chunk.pop(WHOLE, [])
        chunk |= {name: _unescaped(cells) for name, cells in chunk.items() if name not in ORIGINS}
        for names, columns, _ in parts:
            chunk[WHOLE] = [TablePart(_unescaped(names), list(map(_unescaped, columns)))]
        yield chunk


def _unescaped(cells: list[str]) -> list[str]:
    return [unescape_cell(cell) if "'" in cell and cell[0] == "'" else cell for cell in cells]


def starts_with_header(line: str, request: ColumnRequest, least: int = 2) -> bool:
    """Tell whether a line is a sep= line, or names the requested columns among `least` or more."""
    if _DECLARATION.fullmatch(line):
        return True
    rows = (_split([line], delimiter)[0] for delimiter in DELIMITERS)
    return any(len(row) >= least and request.is_header(row) for row in rows)


def _split(lines: Iterable[str], delimiter: str, quote: str = '"') -> list[Row]:
    """Parse the first lines of a file, tolerating bad quotes."""
    clipped = (line[:1_000_000] for line in lines)
    padded = delimiter != " "
    parser = _csv_module(limits.MAX_HEADER_ROW * 1_000_000)
    return list(
        parser.reader(clipped, delimiter=delimiter, quotechar=quote, skipinitialspace=padded)
    )


def choose_dialect(path: Path, options: ReadOptions, request: ColumnRequest) -> Dialect:
    with open_text(path, options) as stream:
        lines = list(islice(stream, limits.MAX_HEADER_ROW))
    delimiter = options.separator
    if declaration := _DECLARATION.fullmatch(lines[0]) if lines else None:
        delimiter, lines = delimiter or declaration[1], lines[1:]
    lines = [line for line in lines if line.strip()]
    delimiter = delimiter or _choose_delimiter(lines, options, request)
    if delimiter is None:
        delimiter = "\t" if ".tsv" in path.name.lower() else ","
    padded = _is_padded(lines, delimiter, request)
    dialect = Dialect(
        delimiter, options.quoting != "none", padded, options.quote, bool(declaration)
    )
    # Many TSV files have no quoting, and only the whole file shows whether this one does.
    if options.quoting == "auto" and delimiter == "\t" and not _parses(path, options, dialect):
        warn(
            f"{path} has quotes that do not pair up, so quotes are read as plain text and each "
            'line is one row. Set `quoting="none"` to confirm this, or `quoting="csv"`.'
        )
        return dialect._replace(quoted=False)
    return dialect


def _is_padded(lines: list[str], delimiter: str, request: ColumnRequest) -> bool:
    """Tell whether the header, or else the first line, has a space after each delimiter."""
    headers = (line for line in lines if request.is_header(_split([line], delimiter)[0]))
    cells = next(chain(headers, lines), "").split(delimiter)
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _choose_delimiter(lines: list[str], options: ReadOptions, request: ColumnRequest) -> str | None:
    """Return the delimiter that reveals the header, or None if the table has one column."""

    def fit(delimiter: str) -> tuple[float, ...]:
        rows = _split(lines, delimiter, options.quote)
        if not options.columns and (index := find_header(rows, request)) is not None:
            return (2, len(rows[index]) - 1, 0)
        width, count = Counter(map(len, rows)).most_common(1)[0]
        expected = len(options.columns or ())
        if width < max(expected, 2):
            return (0, 0, 0)
        return (1, count / len(rows), width == expected)

    if not lines or len(options.columns or ()) == 1:
        return None
    best = max(DELIMITERS, key=fit)
    return best if fit(best)[1] else None


def _reader(lines: Iterable[str], dialect: Dialect) -> Any:
    return _row_parser().reader(
        without_boms(lines),
        delimiter=dialect.delimiter,
        quotechar=dialect.quote,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.padded,
        strict=True,
    )


def _parses(path: Path, options: ReadOptions, dialect: Dialect) -> bool:
    with open_text(path, options) as stream:
        try:
            deque(_reader(stream, dialect), maxlen=0)
        except _row_parser().Error:
            return False
    return True


def _row_batches(path: Path, options: ReadOptions, dialect: Dialect) -> Iterator[list[Row]]:
    watch_for_merges = options.quoting == "auto"
    with open_text(path, options) as stream:
        n_skipped = len(list(islice(stream, dialect.declared)))
        reader = _reader(stream, dialect)
        while True:
            lines_before, rows = reader.line_num, list[Row]()
            try:
                rows.extend(islice(reader, CHUNK_ROWS))
            except _row_parser().Error as error:
                spans = (1 + len(re.findall("\r\n?|\n", " ".join(row))) for row in rows)
                apostrophes = _uses_apostrophes(path, options, dialect)
                line = n_skipped + lines_before + sum(spans) + 1
                raise _malformed(path, line, error, apostrophes) from None
            if not rows:
                return
            if watch_for_merges and reader.line_num - lines_before > len(rows):
                watch_for_merges = not _warn_of_merged_rows(path, rows, dialect.delimiter)
            yield rows


def _malformed(path: Path, line: int, error: Exception, apostrophes: bool) -> InputError:
    if "field limit" in str(error):
        return InputError(
            f"{path}, line {line:,}: a cell is longer than the limit of "
            f"{limits.MAX_TEXT_CHARACTERS:,} characters. Shorten it or, if a stray quote opens "
            'it, set `quoting="none"`.'
        )
    fix = (
        'Quote the whole cell and double the quotes inside it (""), or set `quoting="none"` if '
        "quotes in this file are plain text."
    )
    if apostrophes:
        fix = 'Other cells are quoted with apostrophes, so set `quote="\'"`.'
    return InputError(
        f"{path}, line {line:,}: a cell opens with a quote, but does not end with one. {fix}"
    )


def _uses_apostrophes(path: Path, options: ReadOptions, dialect: Dialect) -> bool:
    """Tell whether some cells open with an apostrophe, and the file parses with that quote."""
    with open_text(path, options) as stream:
        some = any(map(re.compile(f"(^|{re.escape(dialect.delimiter)})'").search, stream))
    return some and _parses(path, options, dialect._replace(quote="'"))


def _warn_of_merged_rows(path: Path, rows: list[Row], delimiter: str) -> bool:
    """Warn if a quoted cell holds what look like rows, as two stray quotes would make it.

    A line looks like a row if it starts or ends with another row's first or last cell.
    """
    starts = {row[0] for row in rows if len(row) > 1} - {""}
    ends = {row[-1] for row in rows if len(row) > 1} - {""}
    for cell in chain.from_iterable(rows):
        if delimiter not in cell or ("\n" not in cell and "\r" not in cell):
            continue
        lines = [line.split(delimiter) for line in cell.splitlines()]
        if (
            any(len(line) > 1 and line[0] in starts for line in lines[1:])
            or any(len(line) > 1 and line[-1] in ends for line in lines[:-1])
            or (delimiter == "\t" and all(len(line) > 1 for line in lines[1:-1] or [[]]))
        ):
            warn(
                f'{path}: the quoted cell "{shorten(cell)}" runs over {len(lines)} lines that look '
                'like rows of their own, and is read as one text. Set `quoting="none"` if quotes '
                'in this file are plain text, or `quoting="csv"` if the cell is right.'
            )
            return True
    return False
