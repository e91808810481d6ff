"""Read every column of the input with its original type, to write beside the predictions."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from textclf_torch.data.corpus import Corpus
from textclf_torch.data.readers.request import WHOLE, ColumnRequest, TablePart
from textclf_torch.data.reading import corpus_of, naming_file, read_chunks
from textclf_torch.settings.reading import ReadOptions


def iter_with_all_columns(
    files: list[Path], options: ReadOptions, other: Mapping[str, str], batch_size: int
) -> Iterator[tuple[Corpus, TablePart]]:
    """Yield the rows of `iter_unlabelled`, at most `batch_size` at a time, with all their cells."""
    request = ColumnRequest(
        options.text_columns, other=dict(other), keep_blank=True, chunk_rows=batch_size, whole=True
    )
    for file, chunk in read_chunks(files, options, request):
        with naming_file(file):
            rows = corpus_of(chunk, request)
        # A user's own reader may return only the requested columns.
        part = chunk[WHOLE][0] if WHOLE in chunk else TablePart(list(chunk), list(chunk.values()))
        yield rows, part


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
        layout = cls()
        for number, part in enumerate(parts):
            for key, cells in _by_key(part).items():
                if key not in layout.types:
                    layout.types[key] = new_type and new_type()
                if new_type:
                    layout.types[key].add(cells)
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
    for name, cells in zip(part.names, part.columns, strict=True):
        seen[name] += 1
        by_key[name, seen[name]] = cells
    return by_key
