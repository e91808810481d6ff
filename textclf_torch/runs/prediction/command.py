"""The predict command: write an output row for each input row, one batch at a time."""

import os
import select
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from textclf_torch._core.formatting import shorten, warn
from textclf_torch.data import Corpus, ReadOptions
from textclf_torch.data.corpus import concatenate
from textclf_torch.data.readers.request import TablePart
from textclf_torch.data.reading import iter_unlabelled
from textclf_torch.data.sources import STDIN, find_files
from textclf_torch.data.whole_tables import TableLayout, iter_with_all_columns
from textclf_torch.data.writers import Header, column_types, format_of, open_table
from textclf_torch.errors import InputError
from textclf_torch.model.files import find_model
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.prediction.overwriting import refuse_protected, require_earlier_output
from textclf_torch.runs.rows.dataset import OtherColumns
from textclf_torch.runs.rows.in_memory import accepts_tables
from textclf_torch.runs.saved_model import load_text_model, training_columns, with_training_hint
from textclf_torch.settings.command_settings import PredictSettings, required
from textclf_torch.settings.commands import with_defaults
from textclf_torch.settings.declaration import pick


class RowCounts(NamedTuple):
    """How many rows were labelled, and on how many the model abstained below `min_confidence`."""

    rows: int
    abstained: int
    min_confidence: float | None


@accepts_tables
def predict(model: Any = None, input: Any = None, output: Any = None, **settings: Any) -> RowCounts:
    """Label a file of any size with a saved model. For rows in memory, see `predict_table`.

    Parameters
    ----------
    model : path
        A run's folder, or its model/.
    input : path, list of paths or table
        The texts. "-" reads lines from standard input.
    output : path, optional
        A .csv, .tsv, .jsonl, .parquet or .xlsx file. By default, CSV goes to standard output. A
        file that is not an earlier output is replaced only with `overwrite=True`.
    **settings
        The command's settings, as in `keep_columns=True, top_k=3, min_confidence=0.8`.

    Examples
    --------
    >>> predict("outputs/tickets", "tickets.csv", "labelled.csv").rows
    300
    """
    values = with_defaults("predict", settings | {"model": model, "input": input, "output": output})
    request, options = PredictSettings.of(values), pick(ReadOptions, values)
    find_model(required(values["model"], "model", "DIR"))
    source = required(request.input, "input", "FILE")
    target = None if request.output in (None, "-") else Path(values["output"]).expanduser()
    if target is not None:
        refuse_protected(find_files(source), target)
        format_of(target)
    loaded = load_text_model(values)

    from textclf_torch.features.base import Inputs

    if "text" not in settings:
        options = pick(ReadOptions, values | training_columns(loaded, source, values, ["text"]))
    arguments = {
        "top_k": request.top_k,
        "with_probabilities": request.probabilities,
        "min_confidence": request.min_confidence,
    }
    other, batch_rows = loaded.other_columns, loaded.batch_rows
    # A file that cannot be read should fail before a header is written.
    with with_training_hint(values["model"], options, "predict"):
        layout, batches = _open_input(request, options, other, batch_rows, target)
        first = list(islice(batches, 1))
    empty = loaded.predict(Inputs(), **arguments)
    header = _header(layout, list(empty.to_dict()), loaded.labels.multilabel, target)
    if target is not None and not request.overwrite:
        files, kept_cells = find_files(source), None
        if request.keep_columns and all(file != STDIN and file.is_file() for file in files):
            kept_cells = (part for _, part in iter_with_all_columns(files, options, {}, batch_rows))
        with collecting_warnings(shown=False):
            require_earlier_output(target, header.names, loaded.labels.names, kept_cells)
    n_rows = n_unknown = n_abstained = 0
    column_block = loaded.featurizer("columns")
    new_categories: Counter[str] = Counter()
    with open_table(target, header) as write:
        for rows, kept in chain(first, batches):
            inputs = Inputs(rows.texts, columns=rows.columns)
            predictions = loaded.predict(inputs, **arguments)
            new_categories.update(
                column_block.count_unseen_categories(inputs) if column_block else ()
            )
            write([*layout.columns(kept, len(rows)), *predictions.to_dict().values()])
            n_rows += len(rows)
            n_unknown += int((~predictions.has_known_feature).sum())
            n_abstained += int((~predictions.answered).sum())
    if n_unknown:
        warn(
            f"{n_unknown:,} of {n_rows:,} texts have no feature that the model knows, so the "
            "bias alone decides their labels. The column no_known_feature marks them."
        )
    for name, n_new in new_categories.items():
        warn(
            f'{n_new:,} of {n_rows:,} rows have a category in "{name}" that the model does not '
            "know, so that column adds nothing to their scores."
        )
    return RowCounts(n_rows, n_abstained, empty.min_confidence)


def _open_input(
    request: PredictSettings,
    options: ReadOptions,
    other: OtherColumns,
    size: int,
    target: Path | None,
) -> tuple[TableLayout, Iterator[tuple[Corpus, TablePart]]]:
    """Return the layout of the columns to copy to the output, and batches with their cells."""
    files, new_type = find_files(request.input or ""), column_types(target)
    pipes = [file == STDIN or not (file.is_file() or file.is_dir()) for file in files]
    if request.keep_columns and not any(pipes):
        # The layout needs a first pass, since a late row or file may add a column or a type.
        with collecting_warnings(shown=False):
            parts = iter_with_all_columns(files, options, other, size)
            layout = TableLayout.of((part for _, part in parts), new_type)
        parts = iter_with_all_columns(files, options, other, size)
        return layout, ((rows, part) for rows, part in parts if rows)
    if request.keep_columns and not all(pipes):
        raise InputError("`keep_columns=True` cannot mix a pipe with files. Save it to a file.")
    # A pipe has only one column to keep, which is its text.
    name = "text" if request.keep_columns else request.id_column
    names = [] if name is None else [str(name)]
    batches = _batches(request.input, options, dict.fromkeys(names, "id_column") | other, size)
    layout = TableLayout.of([TablePart(names, [[""]] * len(names))], new_type)
    pairs = ((rows, TablePart(names, [rows.columns[one] for one in names])) for rows in batches)
    return layout, pairs


def _header(layout: TableLayout, added: list[str], multilabel: bool, target: Path | None) -> Header:
    """Return the input's columns, then the `added` ones. A clashing name gets the prefix input_."""
    names, taken = layout.names, {*layout.names, *added}
    for position, name in enumerate(layout.names):
        if name in added:
            while names[position] in taken:
                names[position] = f"input_{names[position]}"
            taken.add(names[position])
            old, new = shorten(name), shorten(names[position])
            warn(f'The input\'s column "{old}" is written as "{new}".')
    examples = {"predicted": [""] if multilabel else "", "no_known_feature": False}
    cells = [[examples.get(name, "" if name.startswith("label_") else 0.0)] for name in added]
    types = TableLayout.of([TablePart(added, cells)], column_types(target)).types
    metadata = layout.metadata if names == layout.names else None
    return Header(names + added, [*layout.types.values(), *types.values()], layout.n_rows, metadata)


def _batches(source: Any, options: ReadOptions, other: OtherColumns, size: int) -> Iterator[Corpus]:
    """Yield full batches. From standard input, also yield whenever no further line is waiting."""
    if source != "-":
        yield from iter_unlabelled(source, options, other, size)
        return
    rows: list[Corpus] = []
    for row in iter_unlabelled(source, options, other, 1):
        rows.append(row)
        if len(rows) == size or os.name != "posix" or not select.select([sys.stdin], [], [], 0)[0]:
            yield concatenate(rows)
            rows = []
    if rows:
        yield concatenate(rows)
