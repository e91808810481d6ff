"""Read every column of the input, as its format types it, for output beside the predictions."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from textclf_torch.data.corpus import Corpus
from textclf_torch.data.readers.request import WHOLE, Chunk, Request, TablePart
from textclf_torch.data.reading import corpus_of, naming, read_chunks
from textclf_torch.settings.reading import ReadOptions


def iter_whole(
    files: list[Path], options: ReadOptions, other: Mapping[str, str], batch_size: int
) -> Iterator[tuple[Corpus, TablePart]]:
    """Yield the rows of `iter_unlabelled`, at most `batch_size` at a time, with all their cells."""
    request = Request(
        options.text_columns, other=dict(other), keep_blank=True, chunk_rows=batch_size, whole=True
    )
    for file, chunk in read_chunks(files, options, request):
        with naming(file):
            rows = corpus_of(chunk, request)
        yield rows, _part_of(chunk)


def _part_of(chunk: Chunk) -> TablePart:
    # A user's own reader may give only the columns that were asked for.
    return chunk[WHOLE][0] if WHOLE in chunk else TablePart(list(chunk), list(chunk.values()))


@dataclass
class Layout:
    """The columns of all parts of an input, in the order met. Files and JSON rows may differ.

    A column's key is its name, and which of that name it is. `types` has what a writer needs to
    know of each column's cells, and `metadata` is Parquet's, if all parts have the same.
    """

    types: dict[tuple[str, int], Any] = field(default_factory=dict)
    n_rows: int = 0
    metadata: Any = None

    @classmethod
    def of(cls, parts: Iterable[TablePart], new_type: Callable[[], Any] | None) -> "Layout":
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
        """Return a part's columns in this layout. One that it lacks is empty."""
        found = _by_key(part)
        return [found[key] if key in found else [None] * n_rows for key in self.types]


def _by_key(part: TablePart) -> dict[tuple[str, int], Any]:
    seen: Counter[str] = Counter()
    found = {}
    for name, cells in zip(part.names, part.columns, strict=True):
        seen[name] += 1
        found[name, seen[name]] = cells
    return found
