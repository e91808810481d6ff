"""Read a file that a user gives back with labels, for `update` and for `shares`.

It may be in the form of the training file, or be one of our own tables with labels filled in or
corrected: to_label.csv, a random sample, suspects.csv, or a table of predictions.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from textclf_torch.data import Corpus, ReadOptions, read_corpus
from textclf_torch.data.corpus import LabelForm
from textclf_torch.data.row_filter import CHOSEN, NoRowsError
from textclf_torch.data.table import Table, TableFile

TEXT_HASH, PREDICTED, CONFIDENCE = "text_hash", "predicted", "confidence"
# Only the audit's suspects.csv has this column.
SUSPECT_MARK = "likelier_label"
# A file that has one of these columns is a table that we wrote.
_OUR_COLUMNS = CHOSEN, SUSPECT_MARK, "no_known_feature", TEXT_HASH
# These options say how one particular file is laid out.
_LAYOUT = "columns", "format", "delimiter", "quoting", "sheet", "quote", "decimal"


def is_our_table(file: TableFile) -> bool:
    return any(file.has_columns([name]) for name in _OUR_COLUMNS)


def fitting_table(path: Path, trained: ReadOptions, id_column: str, encoding: str | None) -> Table:
    """Return the file as a table, with options under which its texts and labels can be found.

    The columns may have their names from training, or be named "text" and "label". If the file has
    no texts, the options name its column of ids or of text hashes as the text. Our own tables are
    UTF-8, so the training file's encoding applies only to other files.
    """
    plain = replace(trained, **{name: getattr(ReadOptions, name) for name in _LAYOUT}, where=None)
    plain = replace(plain, encoding=encoding or "utf-8")
    like_training = replace(trained, encoding=encoding or trained.encoding)
    table = Table.of([path], plain)
    ours = table.files[0].is_regular and is_our_table(table.files[0])
    layouts = [plain] if ours else [like_training, replace(plain, encoding=like_training.encoding)]
    if trained.columns:
        layouts.reverse()  # `columns` would name the columns of any file, even one with a header.
    for layout in layouts if table.files[0].is_regular else ():
        table = Table.of(table, layout)
        file = table.files[0]
        for options in _with_column_names(layout, id_column, ours):
            if file.has_columns([*options.text_columns, *options.label_columns]):
                where = trained.where if file.has_columns(trained.conditions) else None
                return Table.of(table, replace(options, where=where))
    return Table.of(table, layouts[0] if ours else like_training)


def _with_column_names(options: ReadOptions, id_column: str, ours: bool) -> Iterator[ReadOptions]:
    labels = [options.label, "label"]
    if ours:
        # In our tables, the user's own column of labels may hold the old ones.
        labels = ["label", *(label for label in labels if label != PREDICTED), PREDICTED]
    for label, text in product(labels, [options.text, "text", TEXT_HASH, id_column]):
        yield replace(
            options, text=text, label=label, votes=options.votes and label == options.label
        )


def read_given_labels(
    table: Table, like: LabelForm, wanted: Mapping[str, str], id_column: str | None = None
) -> Corpus:
    """Read the rows whose label is not blank, with those of the `wanted` columns that exist.

    The labels get the spellings in `like`. The result is empty if no row has a label.
    """
    options = table.options
    columns = table.columns_present({CHOSEN: CHOSEN, **wanted})
    if len(options.label_columns) == 1:
        like = like._replace(width=None if like.multilabel else 0, named=False)
    # In multilabel data, only the cells tell a row with no labels, [], from one that is not done.
    label_cells = table.columns_present(dict.fromkeys(options.label_columns, "label"))
    if like.multilabel:
        options = replace(options, skip_unlabelled=False)
        columns = label_cells | columns
    with suppress(NoRowsError):
        rows = read_corpus(
            table, options, training=False, like=like, other=columns, id_column=id_column
        )
        if not (like.multilabel and label_cells):
            return rows
        cells = zip(*(rows.columns[name] for name in label_cells), strict=True)
        return rows.take(row for row, written in enumerate(cells) if "".join(written).strip())
    return Corpus([], [])
