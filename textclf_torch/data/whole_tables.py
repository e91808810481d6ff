"""Read rows to predict for, with the input's columns to write beside the predictions."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from textclf_torch._kernels.packed_texts import Texts
from textclf_torch.data import cells
from textclf_torch.data.readers.request import (
    WHOLE,
    Chunk,
    ColumnRequest,
    TablePart,
    require_shared_columns,
)
from textclf_torch.data.reading import naming_file, read_chunks
from textclf_torch.settings.reading import ReadOptions


class InputBatch(NamedTuple):
    """Rows to predict for. `columns` are the request's other columns, as text.

    `part` has the cells to copy to the output: every column with its own type if the request is
    for whole rows, or else the id column.
    """

    texts: Texts
    columns: dict[str, list[str]]
    part: TablePart

    @classmethod
    def of(cls, chunk: Chunk, request: ColumnRequest, ids: list[str]) -> "InputBatch":
        columns = {name: cells.as_strings(chunk[name]) for name in request.other}
        if not request.whole:
            part = TablePart(ids, [columns[name] for name in ids])
        elif WHOLE in chunk:
            part = chunk[WHOLE][0]
        else:  # A user's own reader may return only the requested columns.
            part = TablePart(list(chunk), list(chunk.values()))
        return cls(cells.packed_texts_of(chunk, request.text), columns, part)


def iter_batches(
    file: Path, options: ReadOptions, request: ColumnRequest, ids: Iterable[str] = ()
) -> Iterator[InputBatch]:
    """Yield a batch for each chunk. `ids` are among the request's other columns."""
    for _, chunk in read_chunks([file], options, request):
        with naming_file(file):
            batch = InputBatch.of(chunk, request, list(ids))
        yield batch


def iter_parts(file: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[TablePart]:
    """Yield every cell of the file, with its own type."""
    request = replace(request, whole=True, lines=False)
    return (batch.part for batch in iter_batches(file, options, request))


@dataclass
class TableLayout:
    """The union of an input's columns, in order of appearance. Files and JSON rows may differ.

    `types` is keyed by (name, occurrence), since names may repeat, and holds what a writer needs to
    know about each column's cells. `metadata` is Parquet's, if it is the same in all parts.
    """

    types: dict[tuple[str, int], Any] = field(default_factory=dict)
    n_rows: int = 0
    metadata: Any = None

    @classmethod
    def of(cls, parts: Iterable[TablePart], new_type: Callable[[], Any] | None) -> "TableLayout":
        layout, widest = cls(), 0
        for number, part in enumerate(parts):
            for key, column in _by_key(part).items():
                if key not in layout.types:
                    layout.types[key] = new_type and new_type()
                if new_type:
                    layout.types[key].add(column)
            widest = max(widest, len(part.names))
            require_shared_columns("The input", len(layout.types), widest)
            layout.n_rows += len(part.columns[0]) if part.columns else 0
            same = number == 0 or layout.metadata == part.metadata
            layout.metadata = part.metadata if same else None
        return layout

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.types]

    def columns(self, part: TablePart, n_rows: int) -> list[Any]:
        """Return a part's columns in this layout's order. A missing column is filled with None."""
        by_key = _by_key(part)
        return [by_key[key] if key in by_key else [None] * n_rows for key in self.types]


def _by_key(part: TablePart) -> dict[tuple[str, int], Any]:
    seen: Counter[str] = Counter()
    by_key = {}
    for name, column in zip(part.names, part.columns, strict=True):
        seen[name] += 1
        by_key[name, seen[name]] = column
    return by_key
