"""Decide which files `predict` may replace. A table may be the only copy of someone's labels."""

import os
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path

from textclf_torch._core.validation import format_setting
from textclf_torch.data import ReadOptions
from textclf_torch.data.cells import is_blank
from textclf_torch.data.readers.request import TablePart
from textclf_torch.data.readers.workbook import count_sheets
from textclf_torch.data.sources import STDIN
from textclf_torch.data.whole_tables import iter_with_all_columns
from textclf_torch.data.writers import format_of
from textclf_torch.errors import InputError
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.run_folder import is_run_output

_BASE_COLUMNS = {"predicted", "confidence", "no_known_feature"}


def refuse_protected(inputs: list[Path], target: Path) -> None:
    """Refuse the outputs that even `overwrite` does not allow."""
    output = format_setting("output", str(target))
    if target.is_dir():
        raise InputError(f"{output} is a folder. Give a file, such as predictions.csv.")
    if target.is_file():
        stats = [file.stat() for file in inputs if file.exists()]
        if STDIN in inputs:
            with suppress(OSError):  # A test or a notebook may have a stream with no descriptor.
                stats.append(os.fstat(sys.stdin.fileno()))
        if any(os.path.samestat(one, target.stat()) for one in stats):
            raise InputError(f"{output} would overwrite the input. Choose another file.")
    if is_run_output(target):
        raise InputError(f"{output} is part of a model or of a run's results. Choose another file.")


def require_earlier_output(
    target: Path, names: list[str], labels: list[str], kept: Iterable[TablePart] | None
) -> None:
    """Refuse a file unless it is empty, or holds predictions and nothing that a person added.

    `names` are the new output's columns, and `kept` has the input's cells under `keep_columns`.
    """
    if not target.is_file() or not target.stat().st_size:
        return
    existing, n_rows = _count_existing(target)
    ranks = takewhile(lambda n: f"confidence_{n}" in existing, count(1))
    added = {*_BASE_COLUMNS, *(f"{name}_{n}" for n in ranks for name in ("label", "confidence"))}
    added |= {f"probability_{label}" for label in labels}
    safe = _BASE_COLUMNS <= existing.keys() <= {*added, *names}
    if safe and kept is not None:
        # If the file has more filled cells than the input, a person may have typed them in.
        filled, n_new = _filled_cells(kept)
        fuller = (name for name in filled if name not in added and existing[name] > filled[name])
        safe = all(filled[name] and n_rows != n_new for name in fuller)
    if not safe:
        raise InputError(
            f"{format_setting('output', str(target))} holds something other than earlier "
            "predictions, which would be lost. Choose another file, or set `overwrite=True`."
        )


def _count_existing(table: Path) -> tuple[Counter[str], int]:
    """Count a file's filled cells and rows, or return no counts unless it is one clean table."""
    options = ReadOptions(text="no_known_feature", format=format_of(table))
    with suppress(InputError), collecting_warnings(shown=False) as notes:
        counts = _filled_cells(
            part for _, part in iter_with_all_columns([table], options, {}, 10_000)
        )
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
