"""JSON Lines, which streams, and JSON documents."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from textclf_torch.data import limits
from textclf_torch.data.columns import Chunk, Request, batched, fold
from textclf_torch.data.options import ReadOptions
from textclf_torch.data.sources import open_text
from textclf_torch.errors import InputError

Record = dict[str, Any]

_SHAPE = 'Each row must be an object, such as {"text": "...", "label": "..."}.'


def read_json(path: Path, options: ReadOptions, request: Request) -> Iterator[Chunk]:
    names: list[str] = []
    for records in batched(_records(path, options, request), request.chunk_rows):
        if set(map(type, records)) != {dict}:
            raise InputError(f"{path} has a row that is not a JSON object. {_SHAPE}")
        if not names:
            keys = {fold(key): key for key in dict.fromkeys(chain.from_iterable(records))}
            names = list(request.locate(path, list(keys.values())))
        yield {name: [r[name] if name in r else _find(r, name) for r in records] for name in names}


def _find(record: Record, name: str) -> Any:
    return next((value for key, value in record.items() if fold(key) == fold(name)), None)


def _records(path: Path, options: ReadOptions, request: Request) -> Iterator[Record]:
    """Go by the content, since either layout is often saved under the other's suffix."""
    with open_text(path, options.encoding) as stream:
        filled = (line.strip() for line in stream if not line.isspace())
        first, second = next(filled, ""), next(filled, "")
    if not first:
        raise InputError(f"{path} is empty. {_SHAPE}")
    with open_text(path, options.encoding) as stream:
        if first.startswith("{") and first.endswith("}") and second.startswith("{"):
            for number, line in enumerate(stream, 1):
                if not line.isspace():
                    yield _parse(path, line, number)
            return
        document = stream.read(limits.MAX_JSON_CHARACTERS + 1)
    if len(document) > limits.MAX_JSON_CHARACTERS:
        raise InputError(
            f"{path} is past the limit of {limits.MAX_JSON_CHARACTERS:,} characters for one JSON "
            "document. Save it as JSON Lines, which has no limit."
        )
    yield from _document_records(path, _parse(path, document), request)


def _parse(path: Path, text: str, line: int | None = None) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}, line {line or getattr(error, 'lineno', 1):,}: not valid JSON "
            f"({getattr(error, 'msg', error)}). Correct that line."
        ) from None


def _document_records(path: Path, document: Any, request: Request) -> list[Record]:
    """Accept a list of rows, an object that wraps one, an object of columns, or a single row."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no rows. {_SHAPE}")
    values = list(document.values())
    tables = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(tables) == 1 and not request.is_header(document):
        return tables[0]
    if not values or not all(isinstance(value, list | dict) for value in values):
        return [document]
    columns = {
        name: cells if isinstance(cells, dict) else dict(enumerate(cells))
        for name, cells in document.items()
    }
    rows = dict.fromkeys(chain.from_iterable(columns.values()))
    return [{name: cells.get(row) for name, cells in columns.items()} for row in rows]
