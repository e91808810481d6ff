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
from textclf_torch.data.open_files import open_text, without_boms
from textclf_torch.data.readers.headers import Row, find_header, read_table
from textclf_torch.data.readers.request import (
    CHUNK_ROWS,
    ORIGINS,
    WHOLE,
    Chunk,
    ColumnRequest,
    TablePart,
)
from textclf_torch.data.writers.text import unescape_cell
from textclf_torch.errors import InputError
from textclf_torch.settings.data import ReadOptions

# The delimiters to try. If two fit equally well the earlier wins, since it is rarer in prose.
DELIMITERS = "\t;|,"
# A first line such as sep=; tells Excel the delimiter. Excel does not count it as a row.
_DECLARATION = re.compile(r'(?i)\ufeff*"?sep=([^"\r\n])"?(?:\1|[,;\s])*')


class Dialect(NamedTuple):
    """How a delimited file separates and quotes its cells."""

    delimiter: str
    quoted: bool  # If false, quote characters are ordinary text.
    padded: bool  # A space follows each delimiter, as in "text, label".
    quote: str
    declared: bool  # The first line declares the delimiter, as in "sep=;".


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


def read_delimited(
    path: Path, options: ReadOptions, request: ColumnRequest, dialect: Dialect | None = None
) -> Iterator[Chunk]:
    """Read a delimited file. Unless its `dialect` is given, that is inferred first."""
    if dialect is None:
        dialect = with_checked_quotes(path, options, choose_dialect(path, options, request))
    if options.quoting == "auto" and not dialect.quoted:
        warn(
            f"{path} has quotes that do not pair up, so quotes are read as plain text and each "
            'line is one row. Set `quoting="none"` to confirm this, or `quoting="csv"`.'
        )
    rows = chain.from_iterable(_row_batches(path, options, dialect))
    for chunk in read_table(path, rows, options, request, dialect.delimiter):
        parts = chunk.pop(WHOLE, [])
        chunk |= {name: _unescaped(cells) for name, cells in chunk.items() if name not in ORIGINS}
        for names, columns, _ in parts:
            chunk[WHOLE] = [TablePart(_unescaped(names), list(map(_unescaped, columns)))]
        yield chunk


def _unescaped(cells: list[str]) -> list[str]:
    """Remove the apostrophe that our CSV writer puts before a cell such as =1+1."""
    return [unescape_cell(cell) if "'" in cell and cell[0] == "'" else cell for cell in cells]


def starts_with_header(line: str, request: ColumnRequest, least: int = 2) -> bool:
    """Tell whether a file's first line looks like the start of a delimited table.

    It does if it is a declaration such as "sep=;", or if some delimiter splits it into at least
    `least` cells that include the names of all the requested columns.
    """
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
    """Infer a delimited file's dialect from its first lines, where the options do not fix it."""
    with open_text(path, options) as stream:
        lines = list(islice(stream, limits.MAX_HEADER_ROW))
    delimiter = options.separator
    if declaration := _DECLARATION.fullmatch(lines[0]) if lines else None:
        delimiter = delimiter or declaration[1]
        lines = lines[1:]
    lines = [line for line in lines if line.strip()]
    delimiter = delimiter or _choose_delimiter(lines, options, request)
    if delimiter is None:
        delimiter = "\t" if ".tsv" in path.name.lower() else ","
    padded = _is_padded(lines, delimiter, request)
    return Dialect(
        delimiter,
        quoted=options.quoting != "none",
        padded=padded,
        quote=options.quote,
        declared=bool(declaration),
    )


def with_checked_quotes(path: Path, options: ReadOptions, dialect: Dialect) -> Dialect:
    """Turn quoting off in the dialect of a tab-separated file whose quotes do not pair up.

    Many TSV files use no quoting, and finding that out takes a pass over the whole file.
    """
    if options.quoting == "auto" and dialect.delimiter == "\t":
        return dialect._replace(quoted=_parses(path, options, dialect))
    return dialect


def _is_padded(lines: list[str], delimiter: str, request: ColumnRequest) -> bool:
    """Tell whether a space follows each delimiter in the header (or in line 1, if no header)."""
    headers = (line for line in lines if request.is_header(_split([line], delimiter)[0]))
    cells = next(chain(headers, lines), "").split(delimiter)
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _choose_delimiter(lines: list[str], options: ReadOptions, request: ColumnRequest) -> str | None:
    """Return the delimiter that best fits a file's first lines, or None if it has only one column.

    A delimiter that splits some line into the requested column names is best. Failing that, the
    best is the one that gives the most lines the same number of cells.
    """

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
            lines_before = reader.line_num
            rows: list[Row] = []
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
            f"{limits.MAX_TEXT_CHARACTERS:,} characters. Shorten the cell. If a stray quote "
            'has merged many rows into it, set `quoting="none"`.'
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
    """Tell whether the file seems to quote its cells 'like this', and parses when read so."""
    with open_text(path, options) as stream:
        opens_a_cell = any(map(re.compile(f"(^|{re.escape(dialect.delimiter)})'").search, stream))
    return opens_a_cell and _parses(path, options, dialect._replace(quote="'"))


def _warn_of_merged_rows(path: Path, rows: list[Row], delimiter: str) -> bool:
    """Warn, and return True, if two stray quotes seem to have merged several rows into one cell.

    The sign is a line inside a quoted cell that looks like a row: its first or last field equals
    the first or last cell of a real row. For example, the line ends in ",spam", and so do real
    rows. In a TSV file, a tab in each of the cell's inner lines is a sign too.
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
