"""The readers' interface: a reader takes a `ColumnRequest`, and yields chunks of columns."""

import unicodedata
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from textclf_torch._core.formatting import listing, shorten
from textclf_torch.errors import InputError

T = TypeVar("T")

# Each requested column's cells, with the types that the format gives them. All have one length.
Chunk = dict[str, list[Any]]

CHUNK_ROWS = 2048
# A table may have this many more columns than its rows fill. With a new key on each row, its
# empty cells would grow with the square of the input.
MAX_UNSHARED_COLUMNS = 1000
# Special keys of a chunk, which no column can have. If `ColumnRequest.origins` is set, a reader
# that drops rows adds each row's index in its file, and a reader of folders adds its file. A reader
# adds `Corpus.lines` too, if a header or blank lines can make them differ from the index plus 1.
ORIGINS = ROW, FILE, LINE = "\0row", "\0file", "\0line"
# If `ColumnRequest.whole` is set, this key has a list of one `TablePart`.
WHOLE = "\0whole"
# If `ColumnRequest.lines` is set too, JSON gives a `TablePart` with only this column. Its cells are
# the bytes of each row as one line, without the closing brace.
LINES = "\0lines"
# Tags may be in several columns of one name. The later ones get this prefix and a number.
REPEAT = "\0repeat"


class TablePart(NamedTuple):
    """Every column of some rows, each a list or an Arrow array. `metadata` is Parquet's."""

    names: list[str]
    columns: list[Any]
    metadata: Any = None


@dataclass(frozen=True)
class ColumnRequest:
    """The columns to read. `keep_blank` keeps rows in which every cell is empty.

    With `packed`, a reader may give `packed_column` as `PackedTexts` in place of a list.
    """

    text: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    # Further required columns, each mapped to the setting that named it, if any.
    other: dict[str, str | None] = field(default_factory=dict)
    optional: tuple[str, ...] = ()
    # The classes of the model that the labels will be compared with, if there is one.
    classes: tuple[str, ...] = ()
    keep_blank: bool = False
    chunk_rows: int = CHUNK_ROWS
    whole: bool = False
    origins: bool = False
    packed: bool = False
    lines: bool = False
    # A filter's input may have no rows, since an earlier filter may have kept none.
    may_be_empty: bool = False
    # Whether whole rows gain the columns that their folders name, such as year=2024/.
    with_partitions: bool = True

    @property
    def required(self) -> dict[str, str | None]:
        """Each required column, with the setting that named it."""
        text = dict.fromkeys(self.text, "text")
        return {**text, **dict.fromkeys(self.labels, "label"), **self.other}

    @property
    def packed_column(self) -> str | None:
        """The text column, unless it is joined with others or is also needed as strings."""
        alone = len(self.text) == 1 and self.text[0] not in self.other
        return self.text[0] if self.packed and alone else None

    @property
    def number_columns(self) -> list[str]:
        return [name for name, setting in self.other.items() if setting in ("numeric", "weight")]

    def is_header(self, names: Iterable[Any]) -> bool:
        return set(map(normalize_name, self.required)) <= set(map(normalize_name, names))

    def locate(self, path: Path, names: Sequence[str], hint: str = "") -> dict[str, int]:
        """Return the position of each requested column. Optional ones may be left out."""
        positions = {}
        for wanted in (*self.required, *self.optional):
            matches = [i for i, name in enumerate(names) if name == wanted]
            matches = matches or [
                i for i, name in enumerate(names) if normalize_name(name) == normalize_name(wanted)
            ]
            if len(matches) > 1 and wanted in self.required:
                raise InputError(f'{path} has {len(matches)} columns named "{wanted}". Rename one.')
            if matches:
                positions[wanted] = matches[0]
        self._require(path, positions, names, hint)
        return positions

    def from_unnamed(self, path: Path, available: Chunk) -> Chunk:
        """Return the chunk for a format with no header. Its "text" and "label" match any name."""
        chunk = {name: available[name] for name in self.other if name in available}
        for role, names in (("text", self.text), ("label", self.labels)):
            if len(names) == 1 and role in available:
                chunk[names[0]] = available[role]
        self._require(path, chunk, list(available))
        if self.whole:
            chunk[WHOLE] = [TablePart(list(available), list(available.values()))]
        return chunk

    def with_origins(
        self,
        chunk: Chunk,
        rows: Iterable[int],
        files: Iterable[Path] = (),
        lines: Iterable[int] = (),
    ) -> Chunk:
        """Add each row's index, file and line to the chunk, if `origins` is set."""
        if not self.origins:
            return chunk
        chunk = chunk | ({LINE: list(lines)} if lines else {})
        return chunk | {ROW: list(rows)} | ({FILE: list(map(str, files))} if files else {})

    def _require(
        self, path: Path, located: Container[str], names: Sequence[str], hint: str = ""
    ) -> None:
        """Name every missing column at once, so that one correction is enough."""
        missing = {name: key for name, key in self.required.items() if name not in located}
        if not missing:
            return
        wanted = " or ".join(f'"{name}"' for name in missing)
        found = listing([shorten(name.strip()) for name in names if name.strip()])
        keys = " ".join(f"`{key}=NAME`" for key in dict.fromkeys(missing.values()) if key)
        ones = "one" if len(missing) == 1 else "ones"
        fix = f"Name the right {ones} with {keys}." if keys else f"Add or rename the right {ones}."
        raise InputError(f"{path} has no column {wanted} (found: {found}). {fix}{hint}")


def require_shared_columns(source: Path | str, n_columns: int, n_filled: int) -> None:
    """Refuse a table of `n_columns` if its rows, with `n_filled` cells each, leave most empty."""
    if n_columns > n_filled + MAX_UNSHARED_COLUMNS:
        raise InputError(
            f"{source} has at least {n_columns:,} different columns, which is past the limit of "
            f"{MAX_UNSHARED_COLUMNS:,} that a row may lack. Write JSON Lines to a .jsonl `output`, "
            "where each row keeps its own keys, or copy a single column with `id_column=NAME`."
        )


def normalize_name(name: Any) -> str:
    """Normalize a column name's case, spacing and Unicode form, for comparison."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).lstrip("\ufeff").casefold().split())


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch
