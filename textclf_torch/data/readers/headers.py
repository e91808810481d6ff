"""Find a table's header, and turn its rows into named columns. CSV and Excel share this."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress, islice, zip_longest
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import count_of, shorten, warn
from textclf_torch._core.limits import MAX_HEADER_ROW
from textclf_torch.data.numbers import read_number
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
from textclf_torch.settings.reading import ReadOptions

Row = list[str]

_NO_HEADER_HINT = (
    " If the first row is a title, remove it; if it is data, name the columns in order, "
    'as in `columns=["label", "text"]`.'
)


def find_header(head: Sequence[Row], request: ColumnRequest) -> int | None:
    """Return the index of the row that names the requested columns, below any title."""
    widest = 0
    for index, row in enumerate(head):
        # A single matching name could be a value in a table whose real header lacks that name.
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
    """Yield the requested columns, and report text that lies to the right of the named ones."""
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
    spilled, first_spilled, repeats, seen = 0, 0, 0, 0
    last_required = [*request.required][-1]
    cases = (str, str.lower, str.upper, str.title) if _n_filled(names) > 1 else ()
    spellings = {case(name.strip()) for name in names for case in cases} - {""}
    if request.whole:  # Even a table with no rows has its columns.
        yield {name: [] for name in positions} | {WHOLE: [_table_part(names, [])]}
    for batch in batched(body, request.chunk_rows):
        lines: Sequence[int] = range(start + 1, start + 1 + len(batch))
        if set(map(len, batch)) != {width}:
            spills = [i for i, row in enumerate(batch) if "".join(row[width:]).strip()]
            if spills and not spilled:
                first_spilled = start + spills[0] + 1
            spilled += len(spills)
            start += len(batch)
            least = 2 if delimiter and width > 1 else 1
            # A table that was copied from a chat may end with the fence of its code block.
            kept = [len(row) >= least or "".join(row).strip() not in ("", "```") for row in batch]
            batch, lines = _select(kept, batch, lines)
            batch = [row + [""] * (width - len(row)) for row in batch]
        else:
            start += len(batch)
        indices: Sequence[int] = range(seen, seen := seen + len(batch))
        if not request.keep_blank:
            filled = [row[0].strip() or _n_filled(row) for row in batch]
            if not all(filled):
                batch, indices, lines = _select(filled, batch, indices, lines)
        chunk: Chunk = {name: [row[i] for row in batch] for name, i in positions.items()}
        # Checking one column first spares most batches a search for a repeated header.
        if not spellings.isdisjoint(map(str.strip, set(chunk[last_required]))):
            kept = [not _is_header_again(path, row, names, unrepeated) for row in batch]
            batch, indices, lines = _select(kept, batch, indices, lines)
            repeats += kept.count(False)
            chunk = {name: [row[i] for row in batch] for name, i in positions.items()}
        if request.whole:
            chunk |= {WHOLE: [_table_part(names, batch)]}
        yield request.with_origins(chunk, indices, lines=lines)
    if spilled:
        warn(
            f"{path}: text spills into unnamed columns in {count_of(spilled, 'row')} (first: row "
            f"{first_spilled:,}). That part is not read, and cells before it may have shifted. "
            "Put quotes round a cell that holds the delimiter, name the columns, or give the "
            "file's quote character with `quote=`."
        )
    if repeats:
        warn(f"{path}: skipped {count_of(repeats, 'repeat')} of the header, as in joined exports.")


def _select(flags: Sequence[Any], *columns: Sequence[Any]) -> list[list[Any]]:
    return [list(compress(column, flags)) for column in columns]


def _count_extra_headers(path: Path, rows: list[Row]) -> int:
    """Count the rows below the header that also describe the columns, as in a survey's export."""
    first, below = rows[:1], [row for row in rows[1:] if _n_filled(row)]
    if not first or not below:
        return 0
    with_ids = below[0][0].startswith('{"ImportId"')
    if not with_ids and not _looks_like_header(first[0], below):
        return 0
    warn(f'{path}: skipped "{shorten(", ".join(first[0]))}", which is a second header.')
    return 1 + with_ids


def _looks_like_header(row: Row, below: list[Row]) -> bool:
    """Tell whether a row of distinct cells has words above two columns of numbers or dates."""
    if len(below) < 5 or _n_filled([*{*row}]) < len(row):
        return False
    columns = [(top, cells) for top, *cells in zip(row, *below, strict=False)]
    above_numbers = sum(
        read_number(top, ".") is None and all(cell[:1].isdigit() for cell in cells)
        for top, cells in columns
        if top[:1].isalpha()
    )
    # A label or a category recurs below, and a column's description does not.
    return above_numbers >= 2 and not any(top in cells for top, cells in columns)


def _with_repeated_label(
    path: Path, names: Row, request: ColumnRequest
) -> tuple[Row, ColumnRequest]:
    label = request.labels[0]
    _, *later = [i for i, name in enumerate(names) if name == label] or [0]
    if not later:
        return names, request
    warn(f'{path} has {len(later) + 1} columns named "{label}", which are read as a row\'s tags.')
    names = [f"{REPEAT}{i}" if i in later else name for i, name in enumerate(names)]
    return names, replace(request, optional=(*request.optional, *(names[i] for i in later)))


def _table_part(names: Row, rows: list[Row]) -> TablePart:
    """Return the named columns, and any unnamed ones after them that have text."""
    columns = list(zip_longest(names, *rows, fillvalue=""))
    while len(columns) > len(names) and not any(columns[-1]):
        columns.pop()
    return TablePart([column[0] for column in columns], [list(column[1:]) for column in columns])


def _is_header_again(path: Path, row: Row, names: Row, positions: dict[str, int]) -> bool:
    cells = set(map(normalize_name, row))
    if not cells >= set(map(normalize_name, positions if len(positions) > 1 else names)) - {""}:
        return False
    if any(normalize_name(row[i]) != normalize_name(name) for name, i in positions.items()):
        raise InputError(
            f'{path} has a second header, "{shorten(",".join(row))}", with other columns. '
            "Keep the exports in separate files, and give them as a list."
        )
    return True


def _n_filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _column_names(
    path: Path, head: list[Row], options: ReadOptions, request: ColumnRequest
) -> tuple[Row, int]:
    """Return the names, and the index of the first row of data."""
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
        repeats_names = list(map(normalize_name, first[: len(names)])) == list(
            map(normalize_name, names)
        )
        return names, filled[0] + 1 if repeats_names else 0
    index = find_header(head, request)
    if index is None:
        # For the message, list the columns of a header rather than a one-cell title.
        return next((head[i] for i in filled[:5] if _n_filled(head[i]) > 1), first), 0
    if index > filled[0]:
        title = shorten(" ".join(first).strip())
        warn(f'{path}: skipped "{title}" and all else above the header in row {index + 1}.')
    return head[index], index + 1


def _single_column(rows: Iterator[Row], delimiter: str) -> Iterator[Row]:
    """Read one column, where a delimiter is text and a blank line between rows is an empty cell."""
    blank_lines = 0
    for row in rows:
        if not row:
            blank_lines += 1
            continue
        yield from ([""] for _ in range(blank_lines))
        blank_lines = 0
        yield [delimiter.join(row)]
