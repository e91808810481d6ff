"""Check, read and identify the sources of rows that a command's settings name."""

import inspect
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

from textclf_torch._core.copies import text_hash
from textclf_torch.data import SAMPLE_PATH, Corpus, ReadOptions, iter_texts
from textclf_torch.data.corpus import concatenate
from textclf_torch.data.open_files import STDIN
from textclf_torch.data.readers.arrow import TableInMemory
from textclf_torch.data.readers.request import CHUNK_ROWS, ColumnRequest, normalize_name
from textclf_torch.data.reading import iter_unlabelled
from textclf_torch.data.sources import Paths, find_files
from textclf_torch.data.table import Table
from textclf_torch.errors import InputError
from textclf_torch.model.files import MODEL
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.rows.history import History
from textclf_torch.runs.run_folder import config_of
from textclf_torch.settings.command_settings import slice_columns
from textclf_torch.settings.data import DataSettings
from textclf_torch.settings.fit import Names
from textclf_torch.settings.run_config import RunConfig

P = ParamSpec("P")
T = TypeVar("T")

# The arguments of the commands that may be a table in memory.
_TABLE_SETTINGS = (
    "train",
    "validation",
    "test",
    "input",
    "unlabelled",
    "label_names",
    "add",
    "labelled",
)
# `texts_by_hash` skips files above this size, since rereading them would slow a comparison down.
_MAX_REREAD_BYTES = 200_000_000


def accepts_tables(command: Callable[P, T]) -> Callable[P, T]:
    """Let a command take a DataFrame, an Arrow table or a Hugging Face Dataset in place of a path.

    The command receives each such argument as a `TableInMemory`, which it can treat as a path.
    """

    @wraps(command)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = inspect.signature(command).bind(*args, **kwargs)
        for arguments in bound.arguments, bound.arguments.get("settings", {}):
            for name in _TABLE_SETTINGS:
                value = arguments.get(name)
                if hasattr(value, "columns") or hasattr(value, "column_names"):
                    arguments[name] = TableInMemory.of(value, name)
        return command(*bound.args, **bound.kwargs)

    return wrapper


def require_sources(data: DataSettings) -> None:
    """Raise InputError, naming the setting, if one of the data's files does not exist."""
    for name, path in data.sources.items():
        try:
            find_files(path)
        except InputError as error:
            raise InputError(f"`{name}`: {error}") from None


def checked_slices(slices: Names, data: DataSettings, options: ReadOptions) -> dict[str, str]:
    """Return the columns by which the setting `slices` breaks the test scores down.

    Raises InputError if the data has no columns, or if one of them is the text column.
    """
    columns = slice_columns(slices)
    if columns and data.newsgroups:
        raise InputError(
            "20 Newsgroups has no columns for `slices` to name. To score short and long texts "
            "separately, use `slices=[]`."
        )
    for name in columns:
        if [normalize_name(name)] == list(map(normalize_name, options.text_columns)):
            raise InputError(
                f'`slices` and `text` both name "{name}". Remove it from `slices`. The texts are '
                "always sliced by their length, without being named."
            )
    return columns


def require_columns(path: Paths, options: ReadOptions, wanted: dict[str, str]) -> None:
    """Raise InputError at once if any of the files lacks one of the `wanted` columns.

    Without this, a streamed run would find that out only after training, when it reads test rows.
    """
    if not wanted:
        return
    request = ColumnRequest(options.text_columns, options.label_columns, {**wanted})
    for file in Table.of(path, options).files:
        if file.path != STDIN and (file.path.is_file() or file.path.is_dir()):
            with collecting_warnings(shown=False):
                next(file.chunks(request), None)


def read_unlabelled(
    path: Paths, setting: str, data: DataSettings, trained: ReadOptions, other: dict[str, str]
) -> Corpus:
    """Read a file of unlabelled texts, which need not be in the training file's format.

    `setting` is the name of the setting that gave `path`, and `trained` are the training file's
    options. The file must have the `other` columns. Some columns are optional, and are read if
    present: those of `group`, `time` and `weight`, and each text column if training joined several.
    """
    table = unlabelled_table(path, data, trained)
    options = table.options
    optional = data.row_columns
    if len(trained.text_columns) > 1:
        optional |= dict.fromkeys(trained.text_columns, "text")
    columns = table.columns_present(optional) | other
    rows = concatenate(iter_unlabelled(table, options, columns, CHUNK_ROWS))
    if not any(map(str.strip, rows.texts)):
        raise InputError(f"{table.name} has no text in any row. Check `{setting}=`.")
    return rows


def unlabelled_table(path: Paths, data: DataSettings, trained: ReadOptions) -> Table:
    """Return a source of unlabelled texts, with reading options that suit it."""
    table = _with_fitting_options(Table.of(path, trained), data)
    return Table.of(table, replace(table.options, trained_decimals=trained.trained_decimals))


def _with_fitting_options(table: Table, data: DataSettings) -> Table:
    """Return `table` with reading options under which its text column can be found.

    `table` arrives with the training file's options, which are tried only if both files have the
    same suffix. The default options are tried too: first with the name of the training file's text
    column, and then with "text".
    """
    trained = table.options
    if data.train is None and not data.newsgroups:
        return table  # With no training file, the user set the options for this file.
    default = ReadOptions(encoding=trained.encoding, encoding_errors=trained.encoding_errors)
    with_trained_text = replace(default, text=trained.text)
    candidates = [with_trained_text, default]
    first = table.files[0]
    if data.train and first.path.suffix == find_files(data.train)[0].suffix:
        if trained.columns:
            # `columns` would name the columns of any file, even one with a header, so it goes last.
            candidates.append(trained)
        elif trained.format != "auto":
            return table
        else:
            candidates.insert(0, trained)
    if first.is_regular:
        for options in candidates:
            candidate = Table.of(table, options)
            if candidate.files[0].has_columns(options.text_columns):
                return candidate
    return Table.of(table, with_trained_text if len(trained.text_columns) == 1 else default)


def source_id(config: RunConfig, positions: int) -> str | None:
    """Return an id that is equal for two runs if they were tested on the same rows of one file.

    The id joins two checksums: one of the files' bytes, and `positions`, which covers the test
    rows' positions in the files. So it does not depend on which text columns a run read. The result
    is None if the files cannot be read again.
    """
    total = 0
    if config.data.history:
        return None
    with suppress(InputError, OSError):
        files = _test_files(config.data)
        for file in files:
            with file.open("rb") as stream:
                for piece in iter(partial(stream.read, 1 << 20), b""):
                    total = zlib.crc32(piece, total)
        if files:
            return f"{zlib.crc32(ascii(config.reading.sheet).encode(), total):08x}{positions:08x}"
    return None


def texts_by_hash(run: Path, hashes: set[str]) -> dict[str, str]:
    """Look up test texts by their hashes, in the files that a finished run read.

    A run saves only the hashes of its test texts, so a text is found only if its file still has it.
    """
    by_hash: dict[str, str] = {}
    if (config := config_of(run, "train" if (run / MODEL).is_dir() else "evaluate")) is None:
        return by_hash
    with suppress(InputError, OSError), collecting_warnings(shown=False):
        files = _test_files(config.data)
        if hashes and 0 < sum(file.stat().st_size for file in files) <= _MAX_REREAD_BYTES:
            for texts, _ in iter_texts(files, config.reading, batch_size=CHUNK_ROWS):
                by_hash |= {key: text for text in texts if (key := text_hash(text)) in hashes}
                if len(by_hash) == len(hashes):
                    break
        if config.data.history:
            added = (row.text for row in History.read(config.data.history).rows)
            by_hash |= {key: text for text in added if (key := text_hash(text)) in hashes}
    return by_hash


def _test_files(data: DataSettings) -> list[Path]:
    """Return the files that the test rows came from, or [] if any is a folder or a pipe."""
    if data.newsgroups:
        return []
    files = find_files(data.test or data.train or SAMPLE_PATH)
    return files if all(file != STDIN and file.is_file() for file in files) else []
