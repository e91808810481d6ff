"""Parse JSON Lines with Arrow, a block of lines at a time, so that no text becomes a string.

Arrow's parser differs from Python's on unusual lines. A block that has any is left to Python.
"""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from textclf_torch._kernels.packed_texts import PackedTexts
from textclf_torch.data.compression import open_binary
from textclf_torch.data.readers.request import LINES, WHOLE, Chunk, ColumnRequest, TablePart
from textclf_torch.settings.reading import ReadOptions

_BLOCK_BYTES = 1 << 22


def can_parse(options: ReadOptions, request: ColumnRequest) -> bool:
    is_utf8 = codecs.lookup(options.encoding).name == "utf-8"
    return bool(is_utf8 and request.packed_column and (request.lines or not request.whole))


def iter_blocks(path: Path) -> Iterator[memoryview]:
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


def parse_block(block: memoryview, request: ColumnRequest) -> list[Chunk] | None:
    """Return the block's chunks, or None unless each line is one object with all the columns."""
    data = np.frombuffer(block, np.uint8)
    breaks = np.flatnonzero(data == ord("\n"))
    starts, lasts = np.append(0, breaks[:-1] + 1), breaks - 1 - (data[breaks - 1] == ord("\r"))
    if (data[starts] != ord("{")).any() or (data[lasts] != ord("}")).any():
        return None
    table = _parse(block, request, int(breaks[0]))
    if table is None or len(table) != len(breaks) or any(one.null_count for one in table.columns):
        return None
    chunks, done = [], 0
    for batch in table.to_batches(request.chunk_rows):
        chunk: dict[str, Any] = {name: batch[name].to_pylist() for name in request.other}
        chunk[request.text[0]] = texts = PackedTexts.from_arrow(batch[request.text[0]])
        if texts is None:
            return None
        rows = slice(done, done := done + len(batch))
        if request.lines:
            edges = zip(starts[rows].tolist(), lasts[rows].tolist(), strict=True)
            chunk[WHOLE] = [TablePart([LINES], [[block[start:last] for start, last in edges]])]
        chunks.append(chunk)
    return chunks


def _parse(block: memoryview, request: ColumnRequest, first_break: int) -> Any:
    """Return the required columns as a table, or None if Arrow cannot read the block."""
    import pyarrow as pa
    import pyarrow.json

    buffer = pa.py_buffer(block)
    # The other cores are scoring, and pieces from several threads would have to be joined.
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block))
    try:
        # Arrow's parser does not check the encoding, so the block is checked as one string.
        ends = pa.py_buffer(np.array([0, len(block)], np.int64))
        pa.Array.from_buffers(pa.large_string(), 1, [None, ends, buffer]).validate(full=True)
        types = dict.fromkeys(request.required, pa.string())
        if request.other:
            first = pyarrow.json.read_json(pa.BufferReader(buffer[:first_break]))
            numbers = (one for one in first.schema if one.type in (pa.int64(), pa.bool_()))
            types |= {one.name: one.type for one in numbers if one.name in request.other}
        parsing = pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore")
        table = pyarrow.json.read_json(pa.BufferReader(buffer), reading, parsing)
        for name in request.other:
            table[name].validate(full=True)
    except pa.ArrowException:
        return None
    return table
