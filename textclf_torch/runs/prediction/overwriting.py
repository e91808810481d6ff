"""Which files `predict` may write over. A table may be someone's only copy of their labels."""

import os
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path

from textclf_torch._core.validation import argument
from textclf_torch.data import ReadOptions
from textclf_torch.data.cells import is_blank
from textclf_torch.data.readers.request import TablePart
from textclf_torch.data.readers.workbook import count_sheets
from textclf_torch.data.sources import STDIN
from textclf_torch.data.whole_tables import iter_whole
from textclf_torch.data.writers import format_of
from textclf_torch.errors import InputError
from textclf_torch.runs.folder import is_run_output
from textclf_torch.runs.messages import collecting_warnings

_ALWAYS = {"predicted", "confidence", "no_known_feature"}


def refuse_protected(inputs: list[Path], target: Path) -> None:
    """Refuse the outputs that even `overwrite` does not allow."""
    output = argument("output", str(target))
    if target.is_dir():
        raise InputError(f"{output} is a folder. Give a file, such as predictions.csv.")
    if target.is_file():
        found = [file.stat() for file in inputs if file.exists()]
        if STDIN in inputs:
            with suppress(OSError):  # A test or a notebook may have a stream with no descriptor.
                found.append(os.fstat(sys.stdin.fileno()))
        if any(os.path.samestat(one, target.stat()) for one in found):
            raise InputError(f"{output} would overwrite the input. Choose another file.")
    if is_run_output(target):
        raise InputError(
            f"{output} is part of a model, or a run's own test results. Choose another file."
        )


def require_earlier_output(
    target: Path, names: list[str], labels: list[str], kept: Iterable[TablePart] | None
) -> None:
    """Refuse a file unless it is empty, or holds predictions and nothing that a person added.

    `names` are the new output's columns, and `kept` the input's cells, if it keeps them all.
    """
    if not target.is_file() or not target.stat().st_size:
        return
    found, n_rows = _earlier(target)
    ranks = takewhile(lambda n: f"confidence_{n}" in found, count(1))
    ours = {*_ALWAYS, *(f"{name}_{n}" for n in ranks for name in ("label", "confidence"))}
    ours |= {f"probability_{label}" for label in labels}
    safe = _ALWAYS <= found.keys() <= {*ours, *names}
    if safe and kept is not None:
        # Cells that are filled there and blank in the input were typed in.
        filled, n_new = _filled_cells(kept)
        own = (name for name in filled if name not in ours and found[name] > filled[name])
        safe = all(filled[name] and n_rows != n_new for name in own)
    if not safe:
        raise InputError(
            f"{argument('output', str(target))} holds something other than earlier predictions, "
            "which would be lost. Choose another file, or set `overwrite=True`."
        )


def _earlier(table: Path) -> tuple[Counter[str], int]:
    """Count a table's cells, or none if the file is anything more or less than one table."""
    options = ReadOptions(text="no_known_feature", format=format_of(table))
    with suppress(InputError), collecting_warnings(shown=False) as complaints:
        found = _filled_cells(part for _, part in iter_whole([table], options, {}, 10_000))
        if not complaints and (options.format != "xlsx" or count_sheets(table) == 1):
            return found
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
