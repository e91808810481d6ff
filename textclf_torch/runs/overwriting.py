"""Which files `predict` may write over. A table may be someone's only copy of their labels."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from textclf_torch._core.validation import argument
from textclf_torch.data import ReadOptions
from textclf_torch.data.sources import STDIN
from textclf_torch.data.whole_tables import iter_whole
from textclf_torch.data.workbook import count_sheets
from textclf_torch.data.writers import format_of
from textclf_torch.errors import InputError
from textclf_torch.runs.folder import is_run_output
from textclf_torch.runs.messages import collecting_warnings

_ALWAYS = {"predicted", "confidence", "no_known_feature"}
_OPTIONAL = re.compile(r"(label|confidence)_\d+|probability_.*", re.DOTALL)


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


def require_earlier_output(target: Path, names: list[str]) -> None:
    """Refuse a file unless it is empty, or holds predictions and no column beyond `names`."""
    if not target.is_file() or not target.stat().st_size:
        return
    found = _columns_of(target)
    if not found >= _ALWAYS or not all(map(_OPTIONAL.fullmatch, found - set(names))):
        raise InputError(
            f"{argument('output', str(target))} holds something other than earlier predictions, "
            "which would be lost. Choose another file, or set `overwrite=True`."
        )


def _columns_of(table: Path) -> set[str]:
    """Return a table's column names, or none if the file is anything more or less than a table."""
    options = ReadOptions(text="no_known_feature", format=format_of(table))
    with suppress(InputError), collecting_warnings(shown=False) as complaints:
        names = {
            name for _, part in iter_whole([table], options, {}, 10_000) for name in part.names
        }
        if not complaints and (options.format != "xlsx" or count_sheets(table) == 1):
            return names
    return set()
