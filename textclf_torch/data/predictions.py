"""Read and write predictions: a run's predictions.csv, or any `label,predicted` table."""

import csv
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from textclf_torch._core.copies import text_hash
from textclf_torch._core.formatting import count_of, listing, shorten, warn
from textclf_torch._core.labels import find_label
from textclf_torch.data import cells
from textclf_torch.data.corpus import Labels
from textclf_torch.data.label_forms import find_form, read_cells
from textclf_torch.data.readers.request import Chunk, ColumnRequest
from textclf_torch.data.sources import PathLike
from textclf_torch.data.table import Table, naming_file
from textclf_torch.data.writers.text import open_csv, unescape_cell
from textclf_torch.errors import InputError
from textclf_torch.settings.data import ReadOptions

HEADER = ("row", "text_hash", "label", "predicted", "confidence")
# A run writes each slice column under this prefix, so that no name can clash with the others.
_SLICE = "slice:"
_OPTIONAL = ("text_hash", "group", "text")


@dataclass(frozen=True)
class PredictionsFile:
    """The true and the predicted labels of some test rows, with any other columns that were read.

    `text_hashes` identifies each row's text. It is None if the file has neither hashes nor texts.
    """

    labels: Labels
    predicted: Labels
    text_hashes: list[str] | None
    groups: list[str] | None = None
    texts: list[str] | None = None
    slices: dict[str, list[str]] = field(default_factory=dict)


def write_predictions(
    path: PathLike,
    rows: Iterable[tuple[Any, ...]],
    extra: Sequence[str] = (),
    slices: Sequence[str] = (),
) -> None:
    """Write a run's predictions.csv as the rows arrive. Each text is stored only as its hash.

    A row is (text, true label, predicted label, confidence). Its cells in the `extra` columns, such
    as "group", follow, and then its value in each of the `slices` columns.
    """
    header = [*HEADER, *extra, *(_SLICE + name for name in slices)]
    with open_csv(path, header) as writer:
        writer.write_rows((n, text_hash(text), *rest) for n, (text, *rest) in enumerate(rows))


def read_predictions(
    path: PathLike,
    options: ReadOptions | None = None,
    group: str | None = None,
    slices: Iterable[str] | None = None,
) -> PredictionsFile:
    """Read the true and predicted labels in a file, in order.

    A row with no true label is left out. A row with no prediction is kept, and counts as wrong.

    `group` names the column of groups. By default it is the "group" column of a run's own
    predictions.csv. `slices` names columns by which to break the scores down. With any list, even
    [], the "slice:" columns of a run's own file are read too. With None, no slice column is read.
    """
    options = replace(options or ReadOptions(), label="label")
    source = Table.of(path, options)
    first_file = source.paths[0]
    run_header = _run_header(first_file)
    # Map each slice's name to the name of its column in the file.
    sliced = {name: name for name in slices or ()}
    if slices is not None:
        sliced |= {
            name.removeprefix(_SLICE): name for name in run_header if name.startswith(_SLICE)
        }
    optional = (*_OPTIONAL, *sliced.values(), *filter(None, [group]))
    request = ColumnRequest(other={"label": None, "predicted": None}, optional=optional)
    table: Chunk = {}
    for file, chunk in source.chunks(request):
        with naming_file(file):
            for name, column in _select_columns(chunk, group).items():
                table.setdefault(name, []).extend(column)
            for name, stored_name in sliced.items():
                column = cells.as_strings(chunk.get(stored_name, []))
                table.setdefault(_SLICE + name, []).extend(map(unescape_cell, column))
    if not table:
        raise InputError(f"{path} has no rows. It needs a label and a prediction for each text.")
    columns = table["label"], table["predicted"]
    with naming_file(first_file):
        form = find_form(first_file, [*columns[0], *columns[1]], options, confirm_lists=False)
        labels, predicted = (read_cells(column, options, form) for column in columns)
    if form.multilabel and not any(map(cells.is_blank, columns[0])):
        # The true labels write "no labels" in some other way, such as []. So a blank prediction
        # means that the system abstained.
        pairs = zip(columns[1], predicted, strict=True)
        predicted = [None if cells.is_blank(cell) else row for cell, row in pairs]
    if not run_header:
        predicted = _in_true_spelling(predicted, labels, form.multilabel, path)
    table |= {"label": labels, "predicted": predicted}
    rows = [row for row, label in enumerate(labels) if label != ""]
    if not rows:
        raise InputError(f'{path} has no true labels. Fill in its column "label".')
    if unlabelled := len(labels) - len(rows):
        warn(f"{path} has {count_of(unlabelled, 'row')} with no true label, which are left out.")
    complete = {
        name: [column[row] for row in rows]
        for name, column in table.items()
        if len(column) == len(labels)
    }
    return PredictionsFile(
        labels=complete["label"],
        predicted=complete["predicted"],
        text_hashes=complete.get("text_hash"),
        groups=complete.get("group"),
        texts=complete.get("text"),
        slices={name: complete[_SLICE + name] for name in sliced if _SLICE + name in complete},
    )


def _in_true_spelling(predicted: Any, labels: Any, multilabel: bool, path: PathLike) -> Any:
    """Respell predictions to match the true labels, as "billing" to "Billing", with a warning."""

    def names_in(rows: Any) -> list[str]:
        return sorted(set(chain.from_iterable(filter(None, rows)) if multilabel else rows) - {""})

    true_names = names_in(labels)
    respelt = {
        name: true_names[position]
        for name in sorted(set(names_in(predicted)).difference(true_names))
        if (position := find_label(name, true_names)) is not None
    }
    if not respelt:
        return predicted
    pairs = [f'"{shorten(name)}" as "{shorten(true)}"' for name, true in respelt.items()]
    warn(
        f"{path} spells some predictions differently from its labels. We read {listing(pairs, 5)}."
    )
    if multilabel:
        return [row and [respelt.get(name, name) for name in row] for row in predicted]
    return [respelt.get(name, name) for name in predicted]


def _run_header(file: Path) -> list[str]:
    """Return the header of a run's predictions.csv, or an empty list for any other file."""
    if file.suffix != ".csv" or not file.is_file():
        return []
    with file.open("rb") as stream:
        header = stream.readline().decode(errors="replace")
    return next(csv.reader([header])) if header.startswith(",".join(HEADER)) else []


def _select_columns(chunk: Chunk, group: str | None) -> Chunk:
    columns = {name: chunk[name] for name in ("label", "predicted")}
    # A column named "group" is used unasked only in a run's own file, which has "text_hash". In
    # another system's file it could mean anything.
    if group not in chunk and "text_hash" in chunk:
        group = "group"
    if group in chunk:
        columns["group"] = cells.as_strings(chunk[group])
    if "text" in chunk:
        columns["text"] = cells.texts_of(chunk, ["text"])
    if "text_hash" in chunk:
        columns["text_hash"] = [cell.strip() for cell in cells.as_strings(chunk["text_hash"])]
    elif "text" in chunk:
        columns["text_hash"] = list(map(text_hash, columns["text"]))
    return columns
