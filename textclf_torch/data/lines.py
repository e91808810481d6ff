"""Formats with a text on each line: plain lines, and fastText's `__label__a text`."""

import re
from collections.abc import Iterator
from pathlib import Path

from textclf_torch.data.columns import Chunk, Request, batched
from textclf_torch.data.options import ReadOptions
from textclf_torch.data.sources import open_text

LABEL_PREFIX = "__label__"
# fastText takes a label wherever it stands in the line, as long as it starts a word.
_LABEL = re.compile(rf"{LABEL_PREFIX}(?<!\S{LABEL_PREFIX})(\S*)\s*")


def read_lines(path: Path, options: ReadOptions, request: Request) -> Iterator[Chunk]:
    with open_text(path, options.encoding) as stream:
        for lines in batched(stream, request.chunk_rows):
            yield request.from_unnamed(path, {"text": [line.rstrip("\r\n") for line in lines]})


def read_fasttext(path: Path, options: ReadOptions, request: Request) -> Iterator[Chunk]:
    with open_text(path, options.encoding) as stream:
        for lines in batched(stream, request.chunk_rows):
            # Splitting on a group alternates pieces of text with labels.
            rows = [
                _LABEL.split(line) for line in lines if request.keep_blank or not line.isspace()
            ]
            texts = ["".join(parts[::2]).strip() for parts in rows]
            labels = [parts[1] if len(parts) == 3 else parts[1::2] or None for parts in rows]
            yield request.from_unnamed(path, {"text": texts, "label": labels})


def has_several_labels(path: Path, options: ReadOptions) -> bool:
    """Tell whether any line of a fastText file has more than one label."""
    with open_text(path, options.encoding) as stream:
        candidates = (line for line in stream if line.count(LABEL_PREFIX) > 1)
        return any(len(_LABEL.findall(line)) > 1 for line in candidates)
