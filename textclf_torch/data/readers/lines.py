"""Read formats with a text on each line: plain lines, and fastText's `__label__a text`."""

import re
from collections.abc import Iterator
from pathlib import Path

from textclf_torch._core.formatting import shorten
from textclf_torch.data.readers.request import Chunk, ColumnRequest, batched
from textclf_torch.data.sources import open_lines
from textclf_torch.errors import InputError
from textclf_torch.settings.reading import ReadOptions

LABEL_PREFIX = "__label__"
# fastText takes a label wherever it stands in the line, as long as it starts a word.
_LABEL = re.compile(rf"{LABEL_PREFIX}(?<!\S{LABEL_PREFIX})(\S*)\s*")
_JOINED = re.compile(rf"{LABEL_PREFIX}[^\s,;，]+[,;，]\S")


def read_lines(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    """Read each line as a text or, if the request has no text column, as a label."""
    role = "text" if request.text else "label"
    with open_lines(path, options) as stream:
        for lines in batched(stream, request.chunk_rows):
            yield request.from_unnamed(path, {role: [line.rstrip("\r\n") for line in lines]})


def read_fasttext(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    with open_lines(path, options) as stream:
        for number, lines in enumerate(batched(stream, request.chunk_rows)):
            if number == 0:
                _require_spaces(path, lines)
            kept = [i for i, line in enumerate(lines) if request.keep_blank or line.strip()]
            # Splitting on a group alternates pieces of text with labels.
            rows = [_LABEL.split(lines[i]) for i in kept]
            texts = ["".join(parts[::2]).strip() for parts in rows]
            labels = [parts[1] if len(parts) == 3 else parts[1::2] or None for parts in rows]
            chunk = request.from_unnamed(path, {"text": texts, "label": labels})
            yield request.with_origins(chunk, (number * request.chunk_rows + i for i in kept))


def _require_spaces(path: Path, lines: list[str]) -> None:
    joined = list(filter(_JOINED.search, lines))
    if len(joined) > 0.9 * sum(LABEL_PREFIX in line for line in lines):
        raise InputError(
            f'{path} has no space after its labels, as in "{shorten(joined[0].strip(), 60)}", so a '
            "word of each text would join its label. Put a space in place of the separator."
        )


def has_several_labels(path: Path, options: ReadOptions) -> bool:
    """Tell whether any line of a fastText file has more than one label."""
    with open_lines(path, options) as stream:
        candidates = (line for line in stream if line.count(LABEL_PREFIX) > 1)
        return any(len(_LABEL.findall(line)) > 1 for line in candidates)
