"""Read JSON Lines as a stream, and JSON documents whole."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import Any

from textclf_torch._core import limits
from textclf_torch._core.formatting import count_of, listing, shorten, warn
from textclf_torch.data.readers import json_blocks, label_studio, nested
from textclf_torch.data.readers.request import (
    LINES,
    WHOLE,
    Chunk,
    ColumnRequest,
    TablePart,
    batched,
    normalize_name,
    require_shared_columns,
)
from textclf_torch.data.sources import explaining_errors, open_lines, open_text, without_boms
from textclf_torch.errors import InputError
from textclf_torch.settings.reading import ReadOptions

_SHAPE = 'Each row must be an object, such as {"text": "...", "label": "..."}.'
# A row with its line in JSON Lines or, in a document, its position from 1.
_Numbered = tuple[int, Any]


class _Line(dict[str, Any]):
    """A row that remembers its line, so that it can be written out as it came."""

    text: str


class _Parsed(dict[str, Any]):
    """A chunk that Arrow has parsed, in place of its rows."""


def read_json(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    names: list[str] = []
    records = _records(path, options, request)
    for parsed, group in groupby(records, lambda pair: type(pair[1]) is _Parsed):
        if parsed:
            names = names or list(request.required)
            yield from (chunk for _, chunk in group)
        else:
            yield from _chunks(path, group, names, request)


def _chunks(
    path: Path, rows: Iterable[_Numbered], names: list[str], request: ColumnRequest
) -> Iterator[Chunk]:
    """Gather rows into chunks. If `names` is empty, the first chunk fills it with the columns."""
    for number, batch in enumerate(batched(rows, request.chunk_rows)):
        records = [record for _, record in batch]
        indices: Sequence[int] = range(len(records))
        if not set(map(type, records)) <= {dict, _Line}:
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
            names += list(request.locate(path, list(keys.values())))
        chunk = {k: [r[k] if k in r else nested.find(r, k) for r in records] for k in names}
        if request.lines:
            chunk[WHOLE] = [TablePart([LINES], [list(map(_open_line, records))])]
        elif request.whole:
            all_keys = list(dict.fromkeys(chain.from_iterable(records)))
            require_shared_columns(path, len(all_keys), sum(map(len, records)) // len(records))
            chunk[WHOLE] = [
                TablePart(all_keys, [[r.get(key) for r in records] for key in all_keys])
            ]
        positions = (number * request.chunk_rows + i for i in indices)
        yield request.with_origins(chunk, positions, lines=(batch[i][0] for i in indices))


def _open_line(record: dict[str, Any]) -> bytes:
    is_line = record and isinstance(record, _Line)
    line = record.text if is_line else json.dumps(record, ensure_ascii=False)  # type: ignore[attr-defined]
    # backslashreplace writes a lone surrogate as a valid JSON escape.
    return line[:-1].encode(errors="backslashreplace")


def _records(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[_Numbered]:
    """Yield the rows. A list becomes an object, named by `columns` or by an earlier header row."""
    names = list(map(str, options.columns or ()))
    for line, row in _rows(path, options, request):
        if not isinstance(row, list):
            yield line, row
        elif not names and request.is_header(row):
            names = list(map(str, row))
        elif len(row) != len(names):
            raise InputError(
                f"{path} has a row that is a list of {count_of(len(row), 'cell')}, "
                f'{shorten(str(row))}. Name each in order, as in `columns=["text", "label"]`.'
            )
        elif row != names:
            yield line, dict(zip(names, row, strict=True))


def _rows(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[_Numbered]:
    """Yield the raw rows. The content tells JSON from JSON Lines, as the suffix is often wrong."""
    with open_lines(path, options) as lines:
        head = list(islice(filter(None, map(str.strip, lines)), 4))
    first = head[0] if head else ""
    if not first and request.may_be_empty:
        return
    if not first:
        raise InputError(f"{path} is empty. {_SHAPE}")
    if _is_json_lines(head):
        yield from _json_lines(path, options, request, first)
        return
    with open_text(path, options) as stream:
        document = stream.read(limits.MAX_JSON_CHARACTERS + 1)
    if len(document) > limits.MAX_JSON_CHARACTERS:
        raise InputError(
            f"{path} is past the limit of {limits.MAX_JSON_CHARACTERS:,} characters for one JSON "
            "document. Save it as JSON Lines, which has no limit."
        )
    yield from enumerate(_document_rows(path, _parse_document(path, document), options, request), 1)


def _is_json_lines(head: list[str]) -> bool:
    """Tell JSON Lines from one document by its first lines, any one of which may be damaged."""
    if len(head) > 1 and head[0][0] + head[0][-1] == "{}" and head[1][0] not in ",]}":
        return True
    # In a document, a comma would have to stand between a whole value and the next.
    shapes = (line[0] + line[-1] + following[0] for line, following in pairwise(head))
    return any(shape in ("{}{", "[][") for shape in shapes)


def _json_lines(
    path: Path, options: ReadOptions, request: ColumnRequest, first_line: str
) -> Iterator[_Numbered]:
    bad_lines: list[int] | None = [] if options.skip_bad_lines else None
    # A file with no line feed may end its lines with carriage returns, which Arrow does not read.
    if (
        first_line[0] == "{"
        and json_blocks.can_parse(options, request)
        and _has_line_feeds(path, options)
    ):
        yield from _rows_by_block(path, options, request, bad_lines)
    else:
        with open_lines(path, options) as lines:
            yield from _line_rows(path, lines, 1, request, bad_lines)
    if bad_lines:
        numbers = listing([f"line {number}" for number in bad_lines], 10)
        warn(f"{path}: skipped {count_of(len(bad_lines), 'line')} of invalid JSON: {numbers}.")


def _has_line_feeds(path: Path, options: ReadOptions) -> bool:
    with open_text(path, options, newline="\n") as stream:
        return stream.readline().endswith("\n")


def _rows_by_block(
    path: Path, options: ReadOptions, request: ColumnRequest, bad_lines: list[int] | None
) -> Iterator[_Numbered]:
    number = 1
    with explaining_errors(path, options):
        for block in json_blocks.iter_blocks(path):
            if chunks := json_blocks.parse_block(block, request):
                yield from ((number, _Parsed(chunk)) for chunk in chunks)
                number += sum(len(chunk[request.text[0]]) for chunk in chunks)
            else:
                text = str(block, "utf-8", options.encoding_errors)
                lines = without_boms(io.StringIO(text, newline="\n"))
                yield from _line_rows(path, lines, number, request, bad_lines)
                number += text.count("\n")


def _line_rows(
    path: Path,
    lines: Iterable[str],
    first: int,
    request: ColumnRequest,
    bad_lines: list[int] | None,
) -> Iterator[_Numbered]:
    """Parse each line. An invalid line's number joins `bad_lines`, or raises if that is None."""
    for number, line in enumerate(lines, first):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            if not isinstance(row, (dict, list)):
                raise ValueError("it is not a JSON object")
        except (ValueError, RecursionError) as error:
            if bad_lines is None:
                fix = "Correct that line, or skip such lines with `skip_bad_lines=True`."
                raise _invalid(path, number, error, fix) from None
            bad_lines.append(number)
            continue
        if request.lines and isinstance(row, dict):
            row = _Line(row)
            row.text = line.strip()
        # A list of objects on each line means that several documents were concatenated.
        for record in row if _is_table(row, dict) else [row]:
            yield number, record


def _parse_document(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _invalid(path, getattr(error, "lineno", 1), error, "Correct that line.") from None


def _invalid(path: Path, line: int, error: Exception, fix: str) -> InputError:
    reason = getattr(error, "msg", error)
    return InputError(f"{path}, line {line:,}: not valid JSON ({reason}). {fix}")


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
    rows: dict[Any, dict[str, Any]] = {}
    for name, cells in document.items():
        for row, cell in cells.items() if isinstance(cells, dict) else enumerate(cells):
            rows.setdefault(row, {})[name] = cell
    return list(rows.values())
