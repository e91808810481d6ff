"""Read texts from one file and their labels from another, row for row."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import count_of
from textclf_torch.data.readers.formats import choose_label_reader, choose_reader
from textclf_torch.data.readers.request import LINE, ORIGINS, ROW, Chunk, ColumnRequest, batched
from textclf_torch.data.sources import Paths, find_files
from textclf_torch.errors import InputError
from textclf_torch.settings.reading import ReadOptions


def find_label_files(labels: Paths, files: list[Path]) -> list[Path]:
    """Return the file of labels for each file of texts."""
    found = find_files(labels)
    if len(found) != len(files):
        raise InputError(
            f"The texts are in {count_of(len(files), 'file')}, and the labels in {len(found):,}. "
            "Give one file of labels for each, in the same order."
        )
    if other := [file for file in (*files, *found) if not file.is_file()]:
        raise InputError(f"{other[0]} is not a file. Texts and their labels each need one.")
    return found


def read_parallel(
    file: Path, labels: Path, options: ReadOptions, request: ColumnRequest
) -> Iterator[Chunk]:
    for_texts = replace(request, labels=(), keep_blank=True)
    for_labels = ColumnRequest(
        labels=request.labels, classes=request.classes, keep_blank=True, origins=request.origins
    )
    plain = replace(options, columns=None, delimiter=None, format="auto")
    texts = choose_reader(file, options, for_texts)(file, options, for_texts)
    cells = choose_label_reader(labels, plain, for_labels)(labels, plain, for_labels)
    for rows in batched(_paired(file, labels, _rows(texts), _rows(cells)), request.chunk_rows):
        yield {name: [row[name] for row in rows] for name in rows[0]}


def _rows(chunks: Iterator[Chunk]) -> Iterator[dict[str, Any]]:
    for chunk in chunks:
        yield from (dict(zip(chunk, row, strict=True)) for row in zip(*chunk.values(), strict=True))


def _paired(
    file: Path, labels: Path, texts: Iterator[dict[str, Any]], cells: Iterator[dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    counts = [0, 0]
    for number, pair in enumerate(zip_longest(texts, cells), 1):
        if None not in pair:
            counts = [number, number]
            if any(map(_is_filled, pair)):
                # A row's file is its file of labels, so its line is the one in that file.
                origins = {ROW: pair[0].get(ROW, number - 1), LINE: pair[1].get(LINE, number)}
                yield pair[0] | pair[1] | origins
        elif _is_filled(pair[0] or pair[1]):  # Blank lines may end either file.
            counts[pair[0] is None] = number
    if counts[0] != counts[1]:
        raise InputError(
            f"{file} has {count_of(counts[0], 'text')}, but {labels} has "
            f"{count_of(counts[1], 'label')}. They must match line for line."
        )


def _is_filled(row: dict[str, Any]) -> bool:
    cells = (cell for name, cell in row.items() if name not in ORIGINS)
    return any(cell is not None and str(cell).strip() for cell in cells)
