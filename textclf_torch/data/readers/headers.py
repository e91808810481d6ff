"""Find the header of a CSV file or a spreadsheet, and turn the rows below it into named columns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress, islice, zip_longest
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import count_of, shorten, warn
from textclf_torch._core.limits import MAX_HEADER_ROW
from textclf_torch.data.cells import read_number
from textclf_torch.data.readers.request import (
    REPEAT,
    WHOLE,
    Chunk,
    ColumnRequest,
    TablePart,
    batched,
    normalize_name,
)
from textclf_torch.errors import InputError
from textclf_torch.settings.data import ReadOptions

Row = list[str]

_NO_HEADER_HINT = (
    " If the first row is a title, remove it; if it is data, name the columns in order, "
    'as in `columns=["label", "text"]`.'
)


def find_header(head: Sequence[Row], request: ColumnRequest) -> int | None:
    """Return the index of the first row in `head` that names the requested columns, or None.

    Rows above it, such as a title, are not part of the table.
    """
    widest = 0
    for index, row in enumerate(head):
        # If only one column is wanted, its name could also be a value in a row of data. So the row
        # must then be wider than all above it, as a header below a title is.
        if request.is_header(row) and (len(request.required) > 1 or _n_filled(row) > widest):
            return index
        widest = max(widest, _n_filled(row))
    return None


def read_table(
    path: Path,
    rows: Iterator[Row],
    options: ReadOptions,
    request: ColumnRequest,
    delimiter: str = "",
) -> Iterator[Chunk]:
    """Find the header among a CSV file's or a sheet's rows, and yield the requested columns.

    Repeats of the header are skipped, and so is text to the right of the last named column.
    Warnings say how many rows had each problem. `delimiter` is "" for a workbook.
    """
    head = list(islice(rows, MAX_HEADER_ROW))
    names, start = _column_names(path, head, options, request)
    start += _count_extra_headers(path, head[start:])
    if len(request.labels) == 1 and options.multilabel is not False:
        names, request = _with_repeated_label(path, names, request)
    familiar = {"text", "label", *map(normalize_name, request.required)}
    has_header = options.columns or familiar.intersection(map(normalize_name, names))
    positions = request.locate(path, names, "" if has_header else _NO_HEADER_HINT)
    unrepeated = {name: i for name, i in positions.items() if not name.startswith(REPEAT)}
    width = max(i for i, name in enumerate(names) if name.strip()) + 1
    body: Iterator[Row] = chain(head[start:], rows)
    if len(names) == 1 and delimiter:
        body = _single_column(body, delimiter)
    n_spilled = first_spilled = n_repeats = n_seen = 0
    last_required = [*request.required][-1]
    cases = (str, str.lower, str.upper, str.title) if _n_filled(names) > 1 else ()
    header_spellings = {case(name.strip()) for name in names for case in cases} - {""}
    if request.whole:  # The output needs the columns' names even if there are no rows.
        yield {name: [] for name in positions} | {WHOLE: [_table_part(names, [])]}
    for batch in batched(body, request.chunk_rows):
        lines: Sequence[int] = range(start + 1, start + 1 + len(batch))
        start += len(batch)
        if set(map(len, batch)) != {width}:
            spills = [i for i, row in enumerate(batch) if "".join(row[width:]).strip()]
            if spills and not n_spilled:
                first_spilled = lines[spills[0]]
            n_spilled += len(spills)
            least = 2 if delimiter and width > 1 else 1
            # Drop blank lines, and the ``` that ends a table copied from a Markdown code block.
            kept = [len(row) >= least or "".join(row).strip() not in ("", "```") for row in batch]
            batch, lines = _select(kept, batch, lines)
            batch = [row + [""] * (width - len(row)) for row in batch]
        indices: Sequence[int] = range(n_seen, n_seen + len(batch))
        n_seen += len(batch)
        if not request.keep_blank:
            filled = [row[0].strip() or _n_filled(row) for row in batch]
            if not all(filled):
                batch, indices, lines = _select(filled, batch, indices, lines)
        chunk: Chunk = {name: [row[i] for row in batch] for name, i in positions.items()}
        # Search for a repeated header only if one column has a cell that looks like a column name.
        if not header_spellings.isdisjoint(map(str.strip, set(chunk[last_required]))):
            kept = [not _is_header_again(path, row, names, unrepeated) for row in batch]
            batch, indices, lines = _select(kept, batch, indices, lines)
            n_repeats += kept.count(False)
            chunk = {name: [row[i] for row in batch] for name, i in positions.items()}
        if request.whole:
            chunk |= {WHOLE: [_table_part(names, batch)]}
        yield request.with_origins(chunk, indices, lines=lines)
    if n_spilled:
        warn(
            f"{path}: text spills into unnamed columns in {count_of(n_spilled, 'row')} (first: row "
            f"{first_spilled:,}). Those extra cells are not read, and the cells before them may be "
            "in the wrong columns. Put quotes round any cell that holds the delimiter, add the "
            "missing names to the header, or give the file's quote character with `quote=`."
        )
    if n_repeats:
        warn(
            f"{path}: skipped {count_of(n_repeats, 'repeat')} of the header row. The file seems to "
            "be several exports that were concatenated."
        )


def _select(flags: Sequence[Any], *columns: Sequence[Any]) -> list[list[Any]]:
    return [list(compress(column, flags)) for column in columns]


def _count_extra_headers(path: Path, rows: list[Row]) -> int:
    """Count the rows at the start of `rows` that are further headers and not data: 0, 1 or 2.

    Survey tools put the text of each question below the header, and Qualtrics adds a row of
    ImportIds.
    """
    below = [row for row in rows[1:] if _n_filled(row)]
    if not below:
        return 0
    has_import_ids = below[0][0].startswith('{"ImportId"')
    if not has_import_ids and not _looks_like_header(rows[0], below):
        return 0
    warn(f'{path}: skipped the row "{shorten(", ".join(rows[0]))}", which is a second header.')
    return 2 if has_import_ids else 1


def _looks_like_header(row: Row, below: list[Row]) -> bool:
    """Tell whether a row is a second header, by comparing it with the rows `below` it.

    It is one if its cells are all different, and at least two of them are words in columns that
    otherwise hold only numbers or dates.
    """
    if len(below) < 5 or _n_filled(list(set(row))) < len(row):
        return False
    columns = [(top, cells) for top, *cells in zip(row, *below, strict=False)]
    above_numbers = sum(
        read_number(top, ".") is None and all(cell[:1].isdigit() for cell in cells)
        for top, cells in columns
        if top[:1].isalpha()
    )
    # A cell of real data, such as a label, would recur in its column. A heading would not.
    return above_numbers >= 2 and not any(top in cells for top, cells in columns)


def _with_repeated_label(
    path: Path, names: Row, request: ColumnRequest
) -> tuple[Row, ColumnRequest]:
    """If the label column's name is repeated, rename the later columns and request them too."""
    label = request.labels[0]
    later = [i for i, name in enumerate(names) if name == label][1:]
    if not later:
        return names, request
    warn(
        f'{path} has {len(later) + 1} columns named "{label}". Their cells are read together as '
        "a row's tags, so the data is multilabel."
    )
    names = [f"{REPEAT}{i}" if i in later else name for i, name in enumerate(names)]
    return names, replace(request, optional=(*request.optional, *(names[i] for i in later)))


def _table_part(names: Row, rows: list[Row]) -> TablePart:
    """Transpose `rows` into columns, and keep any unnamed column on the right that has text."""
    columns = list(zip_longest(names, *rows, fillvalue=""))
    while len(columns) > len(names) and not any(columns[-1]):
        columns.pop()
    return TablePart([column[0] for column in columns], [list(column[1:]) for column in columns])


def _is_header_again(path: Path, row: Row, names: Row, positions: dict[str, int]) -> bool:
    """Tell whether a row repeats the header. Raises InputError if its columns have moved."""
    cells = set(map(normalize_name, row))
    if not cells >= set(map(normalize_name, positions if len(positions) > 1 else names)) - {""}:
        return False
    if any(normalize_name(row[i]) != normalize_name(name) for name, i in positions.items()):
        raise InputError(
            f'{path} has a second header, "{shorten(",".join(row))}", which has other columns or '
            "another order. Keep each export in a file of its own, and give the files as a list."
        )
    return True


def _n_filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _column_names(
    path: Path, head: list[Row], options: ReadOptions, request: ColumnRequest
) -> tuple[Row, int]:
    """Return the table's column names, and the index in `head` of its first row of data."""
    filled = [index for index, row in enumerate(head) if _n_filled(row)]
    if not filled:
        raise InputError(f"{path} is empty. It needs a header row, then one row for each text.")
    first = head[filled[0]]
    if options.columns:
        names = [str(name) for name in options.columns]
        if max(map(len, head)) < len(names):
            raise InputError(
                f"`columns` names {len(names)} columns, but {path} has {max(map(len, head))}. "
                "Correct the list, or set `delimiter=`."
            )
        first_cells = list(map(normalize_name, first[: len(names)]))
        has_header = first_cells == list(map(normalize_name, names))
        return names, filled[0] + 1 if has_header else 0
    index = find_header(head, request)
    if index is None:
        # The error for the missing column lists these names, so prefer a row that is not a title.
        return next((head[i] for i in filled[:5] if _n_filled(head[i]) > 1), first), 0
    if index > filled[0]:
        title = shorten(" ".join(first).strip())
        warn(f'{path}: skipped "{title}" and any other rows above the header in row {index + 1}.')
    return head[index], index + 1


def _single_column(rows: Iterator[Row], delimiter: str) -> Iterator[Row]:
    """Yield the rows of a one-column file, rejoining any that the parser split at a delimiter.

    A blank line between two rows is a row with an empty cell. Blank lines at the end are dropped.
    """
    blank_lines = 0
    for row in rows:
        if not row:
            blank_lines += 1
            continue
        yield from ([""] for _ in range(blank_lines))
        blank_lines = 0
        yield [delimiter.join(row)]
