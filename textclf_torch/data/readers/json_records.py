"""Read JSON Lines as a stream, and JSON documents whole."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from textclf_torch._core import limits
from textclf_torch._core.formatting import count_of, listing, shorten
from textclf_torch.data.readers import label_studio, nested
from textclf_torch.data.readers.request import (
    WHOLE,
    Chunk,
    ColumnRequest,
    TablePart,
    batched,
    normalize_name,
)
from textclf_torch.data.sources import open_lines, open_text
from textclf_torch.errors import InputError
from textclf_torch.settings.reading import ReadOptions

_SHAPE = 'Each row must be an object, such as {"text": "...", "label": "..."}.'


def read_json(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    names: list[str] = []
    for number, records in enumerate(batched(_records(path, options, request), request.chunk_rows)):
        indices: Sequence[int] = range(len(records))
        if set(map(type, records)) != {dict}:
            raise InputError(f"{path} has a row that is not a JSON object. {_SHAPE}")
        if label_studio.is_task(records[0]) and not request.is_header(records[0]):
            pairs = label_studio.flatten(path, records, request)
            indices, records = map(list, zip(*pairs, strict=True))
        if not names:
            keys = {normalize_name(key): key for key in dict.fromkeys(chain.from_iterable(records))}
            paths = {
                normalize_name(one): one
                for one in (*request.required, *request.optional)
                if "." in one
            }
            for key, name in paths.items():
                values = (nested.find(record, name) for record in records)
                if nested.root(keys, name) and any(value is not None for value in values):
                    keys.setdefault(key, name)
            names = list(request.locate(path, list(keys.values())))
        chunk = {k: [r[k] if k in r else nested.find(r, k) for r in records] for k in names}
        if request.whole:
            all_keys = list(dict.fromkeys(chain.from_iterable(records)))
            chunk[WHOLE] = [
                TablePart(all_keys, [[r.get(key) for r in records] for key in all_keys])
            ]
        yield request.with_origins(chunk, (number * request.chunk_rows + i for i in indices))


def _records(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Any]:
    """Yield the rows. A list becomes an object, named by `columns` or by an earlier header row."""
    names = list(map(str, options.columns or ()))
    for row in _rows(path, options, request):
        if not isinstance(row, list):
            yield row
        elif not names and request.is_header(row):
            names = list(map(str, row))
        elif len(row) != len(names):
            raise InputError(
                f"{path} has a row that is a list of {count_of(len(row), 'cell')}, "
                f'{shorten(str(row))}. Name each in order, as in `columns=["text", "label"]`.'
            )
        elif row != names:
            yield dict(zip(names, row, strict=True))


def _rows(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Any]:
    """Yield the raw rows. The content tells JSON from JSON Lines, as the suffix is often wrong."""
    with open_lines(path, options) as lines:
        filled = filter(None, map(str.strip, lines))
        first, second = next(filled, ""), next(filled, "")
    if not first:
        raise InputError(f"{path} is empty. {_SHAPE}")
    if first[0] + first[-1] + second[:1] in ("{}{", "[]["):
        with open_lines(path, options) as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    row = _parse(path, line, number)
                    # A list of objects on each line means that several documents were concatenated.
                    yield from row if _is_table(row, dict) else [row]
        return
    with open_text(path, options) as stream:
        document = stream.read(limits.MAX_JSON_CHARACTERS + 1)
    if len(document) > limits.MAX_JSON_CHARACTERS:
        raise InputError(
            f"{path} is past the limit of {limits.MAX_JSON_CHARACTERS:,} characters for one JSON "
            "document. Save it as JSON Lines, which has no limit."
        )
    yield from _document_rows(path, _parse(path, document), options, request)


def _parse(path: Path, text: str, line: int | None = None) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}, line {line or getattr(error, 'lineno', 1):,}: not valid JSON "
            f"({getattr(error, 'msg', error)}). Correct that line."
        ) from None


def _is_table(value: Any, row: Any = dict | list) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], row)


def _is_column(part: Any, document: dict[str, Any]) -> bool:
    """Tell whether a list of lists is a column of labels, as another list has the same length."""
    lengths = [len(value) for value in document.values() if isinstance(value, list)]
    return _is_table(part, list) and lengths.count(len(part)) > 1


def _document_rows(
    path: Path, document: Any, options: ReadOptions, request: ColumnRequest
) -> list[Any]:
    """Accept a list of rows, an object of such lists, an object of columns, or a single row."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no rows. {_SHAPE}")
    if label_studio.is_task(document):
        return [document]
    if not request.is_header(document):
        if isinstance(document.get("columns"), list) and _is_table(document.get("data"), list):
            return [document["columns"], *document["data"]]  # pandas' orient="split"
        parts = {
            key: part
            for key, part in document.items()
            if _is_table(part) or (isinstance(part, dict) and request.is_header(part))
        }
        named = [
            key
            for key in parts
            if options.sheet is None or normalize_name(key) == normalize_name(options.sheet)
        ]
        if len(named) == 1 and (options.sheet or not _is_column(parts[named[0]], document)):
            return _document_rows(path, parts[named[0]], options, request)
        if len(parts) > 1 or (parts and options.sheet):
            raise InputError(
                f"{path} has rows under the keys {listing(list(map(shorten, parts)))}. "
                "Choose one with `sheet=NAME`."
            )
    values = list(document.values())
    if not values or not all(isinstance(value, list | dict) for value in values):
        return [document]
    columns = {
        name: cells if isinstance(cells, dict) else dict(enumerate(cells))
        for name, cells in document.items()
    }
    rows = dict.fromkeys(chain.from_iterable(columns.values()))
    return [{name: cells.get(row) for name, cells in columns.items()} for row in rows]
