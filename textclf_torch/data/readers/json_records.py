"""Read JSON Lines as a stream, and JSON documents whole, including Label Studio's exports.

For prediction, Arrow parses JSON Lines a block at a time, so that no text has to become a Python
string. Arrow's parser differs from Python's on unusual lines, so a block that has any falls back to
Python.
"""

import codecs
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from textclf_torch._core import limits
from textclf_torch._core.formatting import count_of, listing, shorten, warn
from textclf_torch._kernels.packed_texts import PackedTexts
from textclf_torch.data.open_files import (
    explaining_errors,
    open_binary,
    open_lines,
    open_text,
    without_boms,
)
from textclf_torch.data.readers.request import (
    LINES,
    WHOLE,
    Chunk,
    ColumnRequest,
    TablePart,
    batched,
    find_nested,
    normalize_name,
    require_shared_columns,
    split_nested_path,
)
from textclf_torch.errors import InputError
from textclf_torch.settings.data import ReadOptions

_SHAPE = 'Each row must be an object, such as {"text": "...", "label": "..."}.'
# A row with its number: its line in a JSON Lines file, or its position from 1 in a JSON document.
_Numbered = tuple[int, Any]

# Arrow parses JSON Lines in blocks of about this size.
_BLOCK_BYTES = 1 << 22

Record = dict[str, Any]


class _Line(dict[str, Any]):
    """A parsed JSON Lines row that keeps its source `text`, so that the output can copy it."""

    text: str


class _Parsed(dict[str, Any]):
    """A finished chunk from Arrow's parser. Its type tells `read_json` that it is not one row."""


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
    """Gather parsed rows into chunks of columns.

    `names` lists the requested columns that the file has. The caller first passes an empty list,
    which this function fills from the first chunk, and passes that list again for the file's later
    rows.
    """
    for number, batch in enumerate(batched(rows, request.chunk_rows)):
        records = [record for _, record in batch]
        indices: Sequence[int] = range(len(records))
        if not set(map(type, records)) <= {dict, _Line}:
            raise InputError(f"{path} has a row that is not a JSON object. {_SHAPE}")
        if _is_label_studio_task(records[0]) and not request.is_header(records[0]):
            pairs = _flatten_tasks(path, records, request)
            indices, records = map(list, zip(*pairs, strict=True))
        if not names:
            names += request.locate(path, _column_names(records, request))
        chunk = {k: [r[k] if k in r else find_nested(r, k) for r in records] for k in names}
        if request.lines:
            chunk[WHOLE] = [TablePart([LINES], [list(map(_unclosed_line, records))])]
        elif request.whole:
            all_keys = list(dict.fromkeys(chain.from_iterable(records)))
            require_shared_columns(path, len(all_keys), sum(map(len, records)) // len(records))
            chunk[WHOLE] = [
                TablePart(all_keys, [[r.get(key) for r in records] for key in all_keys])
            ]
        positions = (number * request.chunk_rows + i for i in indices)
        yield request.with_origins(chunk, positions, lines=(batch[i][0] for i in indices))


def _column_names(records: list[Record], request: ColumnRequest) -> list[str]:
    """Return the records' keys, and each requested dotted path that leads to a value in any."""
    keys = {normalize_name(key): key for key in dict.fromkeys(chain.from_iterable(records))}
    requested = *request.required, *request.optional
    paths = {normalize_name(name): name for name in requested if "." in name}
    for key, name in paths.items():
        values = (find_nested(record, name) for record in records)
        if split_nested_path(keys, name) and any(value is not None for value in values):
            keys.setdefault(key, name)
    return list(keys.values())


def _unclosed_line(record: Record) -> bytes:
    """Return a row as a line of JSON without its closing brace, so that keys can be appended."""
    if record and isinstance(record, _Line):
        line = record.text
    else:
        line = json.dumps(record, ensure_ascii=False)
    # backslashreplace writes a lone surrogate as a valid JSON escape.
    return line[:-1].encode(errors="backslashreplace")


def _records(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[_Numbered]:
    """Yield the file's rows, and turn each row that is a list into a dict.

    The keys for such a row come from the setting `columns`, or from a header row such as ["text",
    "label"].
    """
    names = list(map(str, options.columns or ()))
    for line, row in _rows(path, options, request):
        if not isinstance(row, list):
            yield line, row
        elif not names and request.is_header(row):
            names = list(map(str, row))
        elif len(row) != len(names):
            raise InputError(
                f"{path} has a row that is a list of {count_of(len(row), 'cell')}, "
                f"{shorten(str(row))}. Give a column name for each cell, in order, as in "
                '`columns=["text", "label"]`.'
            )
        elif row != names:
            yield line, dict(zip(names, row, strict=True))


def _rows(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[_Numbered]:
    """Yield the parsed rows of a JSON Lines file or of a JSON document.

    The first lines decide which of the two the file is, because the suffix is often wrong.
    """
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
    """Tell whether a file is JSON Lines, and not one JSON document, from its first non-blank lines.

    The answer is right even if one of those lines is damaged.
    """
    if len(head) > 1 and head[0][0] + head[0][-1] == "{}" and head[1][0] not in ",]}":
        return True
    # One complete value directly followed by another, with no comma, cannot occur in a document.
    shapes = (line[0] + line[-1] + following[0] for line, following in pairwise(head))
    return any(shape in ("{}{", "[][") for shape in shapes)


def _json_lines(
    path: Path, options: ReadOptions, request: ColumnRequest, first_line: str
) -> Iterator[_Numbered]:
    bad_lines: list[int] | None = [] if options.skip_bad_lines else None
    # A file with no line feed may end its lines with carriage returns, which Arrow does not read.
    if (
        first_line[0] == "{"
        and _arrow_can_parse(options, request)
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
    """Parse JSON Lines in blocks: with Arrow if possible, or else line by line with Python."""
    number = 1
    with explaining_errors(path, options):
        for block in _iter_blocks(path):
            if chunks := _parse_block(block, request):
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
    """Parse JSON Lines with Python, and number the lines from `first`.

    An invalid line raises InputError if `bad_lines` is None. Otherwise it is skipped, and its
    number is appended to `bad_lines`.
    """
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
        for record in row if _is_list_of_rows(row, dict) else [row]:
            yield number, record


def _parse_document(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _invalid(path, getattr(error, "lineno", 1), error, "Correct that line.") from None


def _invalid(path: Path, line: int, error: Exception, fix: str) -> InputError:
    reason = getattr(error, "msg", error)
    return InputError(f"{path}, line {line:,}: not valid JSON ({reason}). {fix}")


def _is_list_of_rows(value: Any, row: Any = dict | list) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], row)


def _is_column(part: Any, document: dict[str, Any]) -> bool:
    """Tell whether `part`, a value in a JSON object, is a column of label lists and not a table.

    A list of lists could be either: [["a"], ["b"]] may be two rows' labels, or two whole rows. We
    take it for a column if another list in `document` has the same length.
    """
    lengths = [len(value) for value in document.values() if isinstance(value, list)]
    return _is_list_of_rows(part, list) and lengths.count(len(part)) > 1


def _document_rows(
    path: Path, document: Any, options: ReadOptions, request: ColumnRequest
) -> list[Any]:
    """Return the rows of a parsed JSON document.

    The document may be a list of rows, an object of columns, a single row, or an object such as
    {"train": [...], "test": [...]}, from which the setting `sheet` chooses a key.
    """
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no rows. {_SHAPE}")
    if _is_label_studio_task(document):
        return [document]
    if not request.is_header(document):
        if isinstance(document.get("columns"), list) and _is_list_of_rows(
            document.get("data"), list
        ):
            return [document["columns"], *document["data"]]  # pandas' orient="split"
        parts = {
            key: part
            for key, part in document.items()
            if _is_list_of_rows(part) or (isinstance(part, dict) and request.is_header(part))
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


def _arrow_can_parse(options: ReadOptions, request: ColumnRequest) -> bool:
    is_utf8 = codecs.lookup(options.encoding).name == "utf-8"
    return bool(is_utf8 and request.packed_column and (request.lines or not request.whole))


def _iter_blocks(path: Path) -> Iterator[memoryview]:
    """Yield the file's bytes in blocks of whole lines."""
    with open_binary(path) as stream:
        rest = b""
        while True:
            block = bytearray(_BLOCK_BYTES + 2 * len(rest))
            block[: len(rest)] = rest
            size = len(rest) + stream.readinto(memoryview(block)[len(rest) :])
            if size == len(rest):
                break
            end = block.rfind(b"\n", 0, size) + 1
            rest = bytes(block[end:size])
            if end:
                yield memoryview(block)[:end]
        if rest:
            yield memoryview(rest + b"\n")


def _parse_block(block: memoryview, request: ColumnRequest) -> list[Chunk] | None:
    """Parse a block of JSON Lines with Arrow, and return its chunks.

    Return None, so that Python parses the block, unless every line is exactly one object with a
    value for each required column.
    """
    data = np.frombuffer(block, np.uint8)
    breaks = np.flatnonzero(data == ord("\n"))
    starts = np.append(0, breaks[:-1] + 1)
    lasts = breaks - 1 - (data[breaks - 1] == ord("\r"))
    if (data[starts] != ord("{")).any() or (data[lasts] != ord("}")).any():
        return None
    table = _parse_with_arrow(block, request, int(breaks[0]))
    if table is None or len(table) != len(breaks) or any(col.null_count for col in table.columns):
        return None
    chunks, done = [], 0
    for batch in table.to_batches(request.chunk_rows):
        chunk: dict[str, Any] = {name: batch[name].to_pylist() for name in request.other}
        chunk[request.text[0]] = texts = PackedTexts.from_arrow(batch[request.text[0]])
        if texts is None:
            return None
        rows = slice(done, done + len(batch))
        done += len(batch)
        if request.lines:
            edges = zip(starts[rows].tolist(), lasts[rows].tolist(), strict=True)
            chunk[WHOLE] = [TablePart([LINES], [[block[start:last] for start, last in edges]])]
        chunks.append(chunk)
    return chunks


def _parse_with_arrow(block: memoryview, request: ColumnRequest, first_break: int) -> Any:
    """Return the required columns as a table, or None if Arrow cannot read the block."""
    import pyarrow as pa
    import pyarrow.json

    buffer = pa.py_buffer(block)
    # Use one thread. The other cores are busy predicting, and threads' results would need joining.
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block))
    try:
        # Arrow's parser does not check the encoding, so the block is checked as one string.
        ends = pa.py_buffer(np.array([0, len(block)], np.int64))
        pa.Array.from_buffers(pa.large_string(), 1, [None, ends, buffer]).validate(full=True)
        types = dict.fromkeys(request.required, pa.string())
        if request.other:
            first = pyarrow.json.read_json(pa.BufferReader(buffer[:first_break]))
            numbers = (field for field in first.schema if field.type in (pa.int64(), pa.bool_()))
            types |= {field.name: field.type for field in numbers if field.name in request.other}
        parsing = pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore")
        table = pyarrow.json.read_json(pa.BufferReader(buffer), reading, parsing)
        for name in request.other:
            table[name].validate(full=True)
    except pa.ArrowException:
        return None
    return table


def _is_label_studio_task(record: Record) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def _flatten_tasks(
    path: Path, tasks: list[Record], request: ColumnRequest
) -> Iterator[tuple[int, Record]]:
    """Turn Label Studio's nested tasks into flat rows, and yield (task index, row) for each.

    A row has the task's data, and a column for each question that was asked. If there is only one
    question, its answer is also in the column "label". A task whose annotations disagree gives a
    row for each.
    """
    try:
        rows = [{**task, **task["data"]} for task in tasks]
        per_task = [_distinct_annotations(task) if request.labels else [] for task in tasks]
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"{path} has a damaged Label Studio task. Export it again.") from None
    questions = {name for answers in per_task for answer in answers for name in answer}
    if disputed := sum(len(answers) > 1 for answers in per_task):
        warn(
            f"{path}: the annotations disagree on {count_of(disputed, 'task')}, and each answer "
            "is read as a row of its own. To use only one, mark it as the ground truth in Label "
            "Studio."
        )
    for index, (row, answers) in enumerate(zip(rows, per_task, strict=True)):
        for answer in answers or [{}]:
            label = {"label": next(iter(answer.values()), None)} if len(questions) < 2 else {}
            yield index, label | row | answer


def _distinct_annotations(task: Record) -> list[Record]:
    """Return a Label Studio task's distinct annotations, each as a dict of choices by question.

    Cancelled annotations are ignored. If any are marked as the ground truth, only those count.
    """
    finished = [entry for entry in task["annotations"] if not entry.get("was_cancelled")]
    ground_truths = [entry for entry in finished if entry.get("ground_truth")]
    answers: list[Record] = []
    for annotation in ground_truths or finished:
        answer = {
            result.get("from_name", "label"): {"choices": sorted(result["value"]["choices"])}
            for result in annotation["result"]
            if "choices" in result.get("value", ())
        }
        if answer and answer not in answers:
            answers.append(answer)
    return answers
