"""The interface that all file readers share, and how column names are matched.

A reader is a function of (path, options, request). The `ColumnRequest` says which columns are
wanted, and the reader yields them in chunks of rows.

A new reader opens its file with `open_text`, finds the columns with `request.locate`, and groups
its rows with `batched(rows, request.chunk_rows)`. It raises InputError for a malformed file.
"""

import unicodedata
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from textclf_torch._core.formatting import listing, shorten
from textclf_torch.errors import InputError

T = TypeVar("T")

# A chunk is a batch of rows, as a list of cells for each requested column. The cells have the types
# that the format gives them, and all the lists have the same length.
Chunk = dict[str, list[Any]]

CHUNK_ROWS = 2048
# The usual names of the columns of a pair of texts.
_PAIRS = (
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("premise", "hypothesis"),
    ("claim", "evidence"),
)
# The most columns that a table may have beyond those that a single row fills. If each JSON row had
# keys of its own, the number of empty cells would grow with the square of the number of rows.
MAX_UNSHARED_COLUMNS = 1000

# A chunk may also have the special keys below. Each starts with a NUL, which no column's name has.
# With `ColumnRequest.origins`, these three hold each row's index in its file, its file, and the
# line number that a person sees beside it. A reader may leave out any of them. The defaults are the
# row's position among those yielded, the file being read, and the index plus 1.
ORIGINS = ROW, FILE, LINE = "\0row", "\0file", "\0line"
# With `ColumnRequest.whole`, this key holds a one-item list: a `TablePart` with all the columns.
WHOLE = "\0whole"
# With `ColumnRequest.lines` too, the JSON reader's `TablePart` has only a column of this name. Each
# cell is a row's JSON object as bytes, without the closing brace, so that keys can be appended.
LINES = "\0lines"
# If several columns have the label column's name, the later ones get this prefix and a number.
REPEAT = "\0repeat"


class TablePart(NamedTuple):
    """All the columns of a batch of input rows, to be copied to the output beside the predictions.

    Each column is a list or an Arrow array. `metadata` is the Arrow schema's metadata, if there is
    any.
    """

    names: list[str]
    columns: list[Any]
    metadata: Any = None


@dataclass(frozen=True)
class ColumnRequest:
    """The columns that a reader should return, and the form in which it should return them."""

    text: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    # Further required columns. Each maps to the setting that named it, such as "group", or to None.
    other: dict[str, str | None] = field(default_factory=dict)
    # Columns to read only if the file has them.
    optional: tuple[str, ...] = ()
    # The classes of the model that the labels will be compared with, if there is such a model.
    classes: tuple[str, ...] = ()
    # Keep the rows in which every cell is empty.
    keep_blank: bool = False
    chunk_rows: int = CHUNK_ROWS
    # Also return all the file's columns, requested or not, under the key WHOLE.
    whole: bool = False
    # Also return where each row came from, under the keys in ORIGINS.
    origins: bool = False
    # Allow the text column to be returned as `PackedTexts`, a UTF-8 buffer, in place of a list.
    packed: bool = False
    # With `whole`, return each JSON row as its original line, and not as separate columns.
    lines: bool = False
    # Accept a file with no rows, such as the output of a filter that kept none.
    may_be_empty: bool = False
    # With `whole`, add the partition columns in the file's path, such as year=2024/.
    with_partitions: bool = True

    @property
    def required(self) -> dict[str, str | None]:
        """Each column that the file must have, mapped to the setting that asked for it."""
        text = dict.fromkeys(self.text, "text")
        return {**text, **dict.fromkeys(self.labels, "label"), **self.other}

    @property
    def packed_column(self) -> str | None:
        """The name of the text column if a reader may return it as `PackedTexts`, or else None.

        Python strings are needed instead if several text columns must be joined, or if the text
        column is also one of the `other` columns.
        """
        alone = len(self.text) == 1 and self.text[0] not in self.other
        return self.text[0] if self.packed and alone else None

    @property
    def number_columns(self) -> list[str]:
        return [name for name, setting in self.other.items() if setting in ("numeric", "weight")]

    def is_header(self, names: Iterable[Any]) -> bool:
        """Tell whether a row of names includes every required column, ignoring case and spacing."""
        return set(map(normalize_name, self.required)) <= set(map(normalize_name, names))

    def locate(self, path: Path, names: Sequence[str], hint: str = "") -> dict[str, int]:
        """Return the position of each requested column among a file's column `names`.

        An exact match wins over one that differs in case or spacing. A missing optional column is
        left out. A missing required column raises InputError, whose message ends with `hint`.
        """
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
        if self.labels and not positions.keys() >= set(self.text) and (pair := pair_among(names)):
            advice = f'To compare two texts, set `text="{pair[0]}"` and `text_pair="{pair[1]}"`.'
            hint = f"{advice} {hint}".strip()
        self._require(path, positions, names, hint)
        return positions

    def from_unnamed(self, path: Path, available: Chunk) -> Chunk:
        """Build a chunk for a format that has no header, such as fastText or a folder of files.

        `available` holds the columns that the format provides, such as "text", "label" and "file".
        Its "text" and "label" are returned under whatever names the request has for the text column
        and the label column.
        """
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
        """Add each row's index, file and line number to a chunk, if the request asks for them."""
        if not self.origins:
            return chunk
        origins: Chunk = {ROW: list(rows)}
        if files:
            origins[FILE] = list(map(str, files))
        if lines:
            origins[LINE] = list(lines)
        return chunk | origins

    def _require(
        self, path: Path, located: Container[str], names: Sequence[str], hint: str = ""
    ) -> None:
        """Raise InputError if required columns are missing, and name all of them in one message."""
        missing = {name: key for name, key in self.required.items() if name not in located}
        if not missing:
            return
        wanted = " or ".join(f'"{name}"' for name in missing)
        present = listing([shorten(name.strip()) for name in names if name.strip()])
        keys = " ".join(f"`{key}=NAME`" for key in dict.fromkeys(missing.values()) if key)
        noun = "column" if len(missing) == 1 else "columns"
        fix = f"Name the right {noun} with {keys}." if keys else f"Add or rename the {noun}."
        raise InputError(f"{path} has no column {wanted} (found: {present}). {fix}{hint}")


def require_shared_columns(source: Path | str, n_columns: int, n_filled: int) -> None:
    """Raise InputError if the rows have so many different keys that a table of them would be huge.

    `n_columns` counts the distinct keys of all rows, and `n_filled` counts those of a typical row.
    """
    if n_columns > n_filled + MAX_UNSHARED_COLUMNS:
        raise InputError(
            f"{source} has at least {n_columns:,} different columns, and most rows have only a few "
            f"of them. An output row would have more than the limit of {MAX_UNSHARED_COLUMNS:,} "
            "empty columns. Write JSON Lines to a .jsonl `output`, where each row keeps its own "
            "keys, or copy a single column with `id_column=NAME`."
        )


def normalize_name(name: Any) -> str:
    """Normalize a column name's case, spacing and Unicode form, for comparison."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).lstrip("\ufeff").casefold().split())


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def find_nested(value: Any, path: str) -> Any:
    """Return the value at a dotted path such as "messages.0.content" in nested lists and dicts.

    The result is None if there is no such value. A key that itself contains dots takes precedence
    over a path.
    """
    if isinstance(value, list):
        key, _, rest = path.partition(".")
        within = key.removeprefix("-").isdecimal() and -len(value) <= int(key) < len(value)
        child = value[int(key)] if within else None
    elif isinstance(value, dict) and (start := split_nested_path(value, path)):
        child, rest = value[start[0]], start[1]
    else:
        return None
    return find_nested(child, rest) if rest else child


def split_nested_path(names: Iterable[Any], path: str) -> tuple[Any, str] | None:
    """Split a dotted path into the longest of `names` that it starts with, and the remainder.

    With the names ["meta", "text"], the path "meta.author.id" gives ("meta", "author.id"). The
    result is None if the path starts with none of the names.
    """
    known = {normalize_name(name): name for name in names}
    steps = path.split(".")
    for n in range(len(steps), 0, -1):
        if (start := normalize_name(".".join(steps[:n]))) in known:
            return known[start], ".".join(steps[n:])
    return None


def pair_among(names: Iterable[str]) -> tuple[str, str] | None:
    """Return the two columns whose names suggest a pair of texts, if there are such."""
    by_key = {normalize_name(name): name for name in names}
    for pair in _PAIRS:
        first, second = map(normalize_name, pair)
        if first in by_key and second in by_key:
            return by_key[first], by_key[second]
    return None
