"""Read, check and split by the columns that `group`, `time` and `weight` name."""

from contextlib import suppress
from typing import Any

import numpy as np

from textclf_torch._core.formatting import count_of, shorten, warn
from textclf_torch._core.groups import normalize_category
from textclf_torch._core.times import time_numbers
from textclf_torch.data import Corpus, ReadOptions, holdout
from textclf_torch.data.readers.request import ColumnRequest, normalize_name
from textclf_torch.data.reading import has_columns, read_chunks
from textclf_torch.data.sources import STDIN, Paths, find_files
from textclf_torch.data.splits import without_hard_rows
from textclf_torch.errors import InputError
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.settings.command_settings import slice_columns
from textclf_torch.settings.data import DataSettings
from textclf_torch.settings.fit import Names

# The solvers sum weighted squares in float32.
_LARGEST_WEIGHT = 1e15


def columns_present(
    path: Paths | None, options: ReadOptions, wanted: dict[str, str]
) -> dict[str, str]:
    """Return the `wanted` columns that a file has. Only the training file must have them all."""
    if path is None or not wanted or (file := find_files(path)[0]) == STDIN or not file.is_file():
        return {}
    with collecting_warnings(shown=False):
        return {name: role for name, role in wanted.items() if has_columns(file, options, [name])}


def checked_slices(slices: Names, data: DataSettings, options: ReadOptions) -> dict[str, str]:
    """Return the columns that `slices` names, if the test rows can have them."""
    columns = slice_columns(slices)
    if columns and data.newsgroups:
        raise InputError("20 Newsgroups has no columns. For short and long texts, use `slices=[]`.")
    for name in columns:
        if [normalize_name(name)] == list(map(normalize_name, options.text_columns)):
            raise InputError(
                f'`slices` and `text` both name "{name}". Remove it from `slices`, which always '
                "scores short and long texts."
            )
    return columns


def require_columns(path: Paths, options: ReadOptions, wanted: dict[str, str]) -> None:
    """Refuse now any file that would later turn out to lack one of the `wanted` columns."""
    request = ColumnRequest(options.text_columns, options.label_columns, {**wanted})
    for file in find_files(path) if wanted else ():
        if file != STDIN and (file.is_file() or file.is_dir()):
            with collecting_warnings(shown=False):
                next(read_chunks([file], options, request), None)


def groups_and_times(corpus: Corpus, data: DataSettings) -> dict[str, Any]:
    """Return the arguments `groups` and `times` of a split."""
    times = corpus.columns.get(data.time or "")
    try:
        seconds = None if times is None else time_numbers(times, len(times), data.time_format)
    except InputError as error:
        raise InputError(f'In the column "{data.time}" of `time`: {error}') from None
    return {"groups": corpus.columns.get(data.group or ""), "times": seconds}


def weights_of(corpus: Corpus, data: DataSettings) -> np.ndarray | None:
    if (cells := corpus.columns.get(data.weight or "")) is None:
        return None
    weights = np.full(len(cells), np.nan)
    for row, cell in enumerate(cells):
        with suppress(ValueError):
            weights[row] = float(cell)
        if not 0 <= weights[row] <= _LARGEST_WEIGHT:
            raise InputError(
                f'Row {corpus.positions[row] + 1:,} of the data has "{shorten(cell)}" in the '
                f'column "{data.weight}", where `weight` needs a number from 0 to '
                f"{_LARGEST_WEIGHT:g}. Correct the cell."
            )
    if not weights.any():
        raise InputError(
            f'`weight` is 0 in every training or validation row. Check "{data.weight}".'
        )
    return weights


def split(
    corpus: Corpus, keys: np.ndarray | None, share: float, data: DataSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the training and held-out rows. Copies have equal `keys`."""
    arguments = groups_and_times(corpus, data)
    if data.group and data.time:
        train, held_out = holdout(corpus.labels, share, data.split_seed, **arguments)
        if left_out := len(corpus) - len(train) - len(held_out):
            warn(
                f"{left_out:,} of {len(corpus):,} rows are left out, so that the held-out rows "
                "are later than the training rows and share no group with them."
            )
    drawn = holdout(corpus.labels, share, data.split_seed, **arguments, copies=keys)
    return without_hard_rows(drawn, corpus.hard, structured=bool(data.group or data.time))


def warn_of_leaks(train: Corpus, held_out: Corpus, part: str, data: DataSettings) -> None:
    """Check a split that the user made, by giving a file of validation or test rows."""
    trained, held = groups_and_times(train, data), groups_and_times(held_out, data)
    if data.group and held["groups"] is None and part == "test":
        warn(
            f'The test rows have no column "{data.group}", so the intervals treat each row as '
            "independent. Add the column for `group`."
        )
    if data.weight and data.weight not in held_out.columns and part == "validation":
        warn(f'The validation rows have no column "{data.weight}", so each has weight 1.')
    seen = set(map(normalize_category, trained["groups"] or ())) - {""}
    if shared := sum(normalize_category(group) in seen for group in held["groups"] or ()):
        warn(
            f"The training rows share a group with {count_of(shared, f'{part} row')}, "
            "which can inflate the scores."
        )
    if held["times"] is not None and (early := int((held["times"] < trained["times"].max()).sum())):
        warn(
            f"The last training row is later than {count_of(early, f'{part} row')}, "
            "which can inflate the scores."
        )
