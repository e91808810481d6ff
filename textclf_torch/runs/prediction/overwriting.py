"""Decide which files `predict` may replace. A table may be the only copy of someone's labels."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path

from textclf_torch._core.cache_folder import cache_folder
from textclf_torch._core.validation import format_setting
from textclf_torch.data import ReadOptions
from textclf_torch.data.cells import is_blank
from textclf_torch.data.readers.request import ColumnRequest, TablePart
from textclf_torch.data.readers.workbook import count_sheets
from textclf_torch.data.remote import RemotePath
from textclf_torch.data.sources import STDIN
from textclf_torch.data.whole_tables import iter_parts
from textclf_torch.data.writers import format_of
from textclf_torch.errors import InputError
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.prediction.labeller import Labeller
from textclf_torch.runs.run_folder import is_run_output

_BASE_COLUMNS = {"predicted", "confidence", "no_known_feature"}


def refuse_protected(inputs: list[Path], target: Path) -> None:
    """Refuse the outputs that even `overwrite` does not allow."""
    output = format_setting("output", str(target))
    if target.is_dir():
        raise InputError(f"{output} is a folder. Give a file, such as predictions.csv.")
    if (isinstance(target, RemotePath) and target in inputs) or _is_local_input(inputs, target):
        raise InputError(f"{output} would overwrite the input. Choose another file.")
    if not isinstance(target, RemotePath) and is_run_output(target):
        raise InputError(f"{output} is part of a model or of a run's results. Choose another file.")


def _is_local_input(inputs: list[Path], target: Path) -> bool:
    if isinstance(target, RemotePath) or not target.is_file():
        return False
    stats = [file.stat() for file in inputs if isinstance(file, Path) and file.exists()]
    if STDIN in inputs:
        with suppress(OSError):  # A test or a notebook may have a stream with no descriptor.
            stats.append(os.fstat(sys.stdin.fileno()))
    return any(os.path.samestat(one, target.stat()) for one in stats)


def require_earlier_output(
    labeller: Labeller, target: Path, names: list[str], kept: Iterable[TablePart] | None
) -> None:
    """Refuse a file unless it is empty, or holds predictions and nothing that a person added.

    `names` are the new output's columns, and `kept` has the input's cells if it keeps them all.
    """
    if not target.is_file() or not target.stat().st_size:
        return
    existing, n_rows = _count_existing(target)
    ranks = takewhile(lambda n: f"confidence_{n}" in existing, count(1))
    added = {*_BASE_COLUMNS, *(f"{name}_{n}" for n in ranks for name in ("label", "confidence"))}
    added |= {f"probability_{label}" for label in labeller.model.labels.names}
    safe = existing.keys() >= _BASE_COLUMNS
    if safe and kept is not None:
        filled, n_new = _filled_cells(kept)
        names = [*names, *filled]
        own = [name for name in filled if name not in added]
        # If the file has more filled cells than the input, a person may have typed them in.
        fuller = (name for name in own if existing[name] > filled[name])
        safe = all(filled[name] and n_rows != n_new for name in fuller)
        if (
            labeller.filters
        ):  # With only some of the rows, any cell could be a blank that was filled.
            safe &= all(filled[name] == n_new or not existing[name] for name in own)
    safe &= existing.keys() <= {*added, *names}
    if not safe:
        raise InputError(
            f"{format_setting('output', str(target))} holds something other than earlier "
            "predictions, which would be lost. Choose another file, or set `overwrite=True`."
        )
    if _was_edited(target):
        raise InputError(
            f"{format_setting('output', str(target))} has changed since predict wrote it, and any "
            "corrections would be lost. Choose another file, or set `overwrite=True`."
        )


def remember_output(target: Path) -> None:
    """Keep a local output's hash in the cache. Nothing in a table shows a corrected label."""
    if isinstance(target, Path) and target.is_file():
        with suppress(OSError, RuntimeError):
            digest, record = _digest(target), _record_of(target)
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_bytes(digest)


def _was_edited(target: Path) -> bool:
    with suppress(OSError, RuntimeError):
        return isinstance(target, Path) and _record_of(target).read_bytes() != _digest(target)
    return False


def _record_of(target: Path) -> Path:
    return cache_folder() / "outputs" / hashlib.sha256(bytes(target.resolve())).hexdigest()


def _digest(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def _count_existing(table: Path) -> tuple[Counter[str], int]:
    """Count a file's filled cells and rows, or return no counts unless it is one clean table."""
    options = ReadOptions(text="no_known_feature", format=format_of(table))
    with suppress(InputError), collecting_warnings(shown=False) as notes:
        request = ColumnRequest(options.text_columns, keep_blank=True, chunk_rows=10_000)
        counts = _filled_cells(iter_parts([table], options, request))
        if not notes and (options.format != "xlsx" or count_sheets(table) == 1):
            return counts
    return Counter(), 0


def _filled_cells(parts: Iterable[TablePart]) -> tuple[Counter[str], int]:
    """Return each column's number of filled cells, and the number of rows."""
    filled: Counter[str] = Counter()
    n_rows = 0
    for names, columns, _ in parts:
        n_rows += max(map(len, columns), default=0)
        for name, cells in zip(names, columns, strict=True):
            blank = sum(map(is_blank, cells)) if isinstance(cells, list) else cells.null_count
            filled[name] += len(cells) - blank
    return filled, n_rows
