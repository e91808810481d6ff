"""Write to_label.csv and random_sample.csv, the texts that a user should label next.

The audit, `update`, and `train` with unlabelled texts all write these files in the same form. Once
the user has filled in the labels, `update` and `train` read them as they are.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from textclf_torch._core.copies import unseen_mask
from textclf_torch.auditing.labelling import ChosenText, choose_texts, random_sample
from textclf_torch.data import Corpus
from textclf_torch.data.copies import copy_keys
from textclf_torch.data.corpus import concatenate
from textclf_torch.data.readers.request import normalize_name
from textclf_torch.data.reading import all_cells
from textclf_torch.data.row_filter import CHOSEN, HARD, RANDOM
from textclf_torch.data.sources import Paths
from textclf_torch.data.writers.text import open_csv
from textclf_torch.data.writers.values import without_clashes
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.runs import run_folder
from textclf_torch.runs.rows.dataset import Dataset
from textclf_torch.runs.rows.sources import unlabelled_table
from textclf_torch.settings.run_config import RunConfig

Record = dict[str, Any]


@dataclass(frozen=True)
class Pool:
    """Unlabelled texts to choose from, which were read from `source`.

    `rows` has no empty text, and no copy of a labelled row or of another of its rows. `sample` has
    further rows, drawn at random, for a run that has no test rows.
    """

    source: Paths
    rows: Corpus
    inputs: Inputs
    sample: Corpus | None

    @classmethod
    def of(cls, source: Paths, texts: Corpus, dataset: Dataset, config: RunConfig) -> Self:
        """Keep the `texts` that are worth labelling, given the labelled rows in `dataset`."""
        other = config.fit.other_columns
        rows = concatenate(filter(None, (texts, dataset.train, dataset.validation, dataset.test)))
        near = config.data.group_near_duplicates
        keys = copy_keys(rows.texts, [rows.columns[name] for name in other], near=near)
        new_keys, labelled_keys = np.split(keys, [len(texts)])
        # A text that has only weak labels is still worth labelling.
        labelled_keys = np.delete(labelled_keys, np.flatnonzero(dataset.is_weak))
        kept = np.flatnonzero(unseen_mask(new_keys, labelled_keys) & (new_keys != 0))
        sampled = kept[:0] if dataset.test else random_sample(kept, config.data.split_seed)
        eligible = texts.take(np.setdiff1d(kept, sampled))
        inputs = Inputs(eligible.texts, columns={name: eligible.columns[name] for name in other})
        return cls(source, eligible, inputs, texts.take(sampled) or None)


def write_from_pool(
    pool: Pool, model: Model, n_labelled: int, config: RunConfig, folder: Path
) -> tuple[str | None, str | None]:
    """Write a run's texts to label and its random sample. Return the name of each file written."""
    thresholds = None
    if model.labels.multilabel:
        thresholds = np.array([model.thresholds.get(name, 0.5) for name in model.labels.names])
    # A model that learnt from names or from its own guesses is sure of some of its mistakes.
    use = model.details.few_labels or {}
    has_guessed = use.get("name_weight") or use.get("unlabelled_used")
    unsure_share = 0.5 if has_guessed else 1.0
    chosen = choose_texts(
        model,
        pool.inputs,
        np.arange(len(pool.rows)),
        config.update.to_label,
        config.data.split_seed,
        thresholds=thresholds,
        unsure_share=unsure_share if n_labelled else 0.0,
    )
    records = chosen_records(pool.rows, chosen)
    sample = pool.sample or Corpus([], [])
    sampled = [unlabelled_record(sample, row) for row in range(len(sample))]
    write_files(folder, records, sampled or None, pool.source, config)
    return run_folder.TO_LABEL if records else None, run_folder.SAMPLE if sampled else None


def row_record(corpus: Corpus, index: int) -> Record:
    """Return a row's text and label, and where the row is in the user's files."""
    return {
        "line": corpus.lines[index] if corpus.lines else index + 1,
        "row": corpus.positions[index] if corpus.positions else index,
        "text": corpus.texts[index],
        "label": corpus.labels[index],
        "file": corpus.files[index] if corpus.files else None,
    }


def unlabelled_record(corpus: Corpus, index: int) -> Record:
    """Return the `row_record` of an unlabelled text, with its other cells under "columns"."""
    columns = {name: cells[index] for name, cells in corpus.columns.items()}
    return row_record(corpus, index) | {"columns": columns}


def chosen_records(corpus: Corpus, chosen: Sequence[ChosenText]) -> list[Record]:
    return [
        unlabelled_record(corpus, text.index)
        | {"predicted": text.predicted, "alternative": text.alternative}
        | {"margin": None if text.margin is None else round(text.margin, 6)}
        for text in chosen
    ]


def write_files(
    folder: Path,
    to_label: list[Record],
    sample: list[Record] | None,
    source: Paths,
    config: RunConfig,
) -> None:
    """Write to_label.csv and, unless `sample` is None, random_sample.csv.

    Each row gets all the cells that it has in `source`, which is read once more for that. The
    sample shows none of the model's answers, which could sway the person who labels it.
    """
    table = unlabelled_table(source, config.data, config.reading)
    places = [(record["file"], record["row"]) for record in [*to_label, *(sample or ())]]
    cells = all_cells(table, places)
    joined = set(map(normalize_name, table.options.text_columns))
    cells = {name: column for name, column in cells.items() if normalize_name(name) not in joined}
    has_answers = not to_label or to_label[0]["margin"] is not None
    answers = ("predicted", "alternative", "margin") if has_answers else ()
    files = [(run_folder.TO_LABEL, to_label, slice(len(to_label)), answers, HARD)]
    if sample is not None:
        files.append((run_folder.SAMPLE, sample, slice(len(to_label), None), (), RANDOM))
    for name, records, part, added, how in files:
        columns = _in_training_form(records, added, config)
        own = {name: column[part] for name, column in cells.items()}
        columns |= _other_columns(own, columns, config)
        columns[CHOSEN] = [how] * len(records)
        with open_csv(folder / name, list(columns)) as writer:
            writer.write_rows(zip(*columns.values(), strict=True))


def _in_training_form(records: list[Record], added: Sequence[str], config: RunConfig) -> Record:
    """Return a table of texts to label, with the same column names as the training file.

    A column that we add, such as `margin`, becomes `audit_margin` if that name is taken.
    """

    def cells(name: str, otherwise: Any = "") -> list[Any]:
        return [record["columns"].get(name, otherwise) for record in records]

    first, *others = config.reading.text_columns
    # If the input has a single text column, the whole text goes in the first training column.
    texts = [record["columns"].get(first, record["text"]) for record in records]
    by_role: dict[str, Record] = {
        "text": {first: texts} | {name: cells(name) for name in others},
        "label": dict.fromkeys(config.reading.label_columns, [""] * len(records)),
    }
    extra = {name: cells(name) for name in [*config.fit.other_columns, *config.fit.weak_sources]}
    extra |= {
        name: cells(name, 1 if role == "weight" else "")
        for name, role in config.data.row_columns.items()
    }
    taken = set(map(normalize_name, [*by_role["text"], *by_role["label"], *extra]))
    table: Record = {}
    for name in "line", "text", "label", *added, "file", "row":
        column = [record[name] for record in records]
        table |= by_role.get(name) or {f"audit_{name}" if name in taken else name: column}
    return table | {name: extra[name] for name in extra if name not in table}


def _other_columns(cells: Record, table: Record, config: RunConfig) -> Record:
    """Return the input's columns that `table` lacks. A name that we use gets the prefix input_."""
    copied = *config.reading.text_columns, *config.fit.other_columns, *config.data.row_columns
    names = [name for name in cells if normalize_name(name) not in map(normalize_name, copied)]
    ours = set(map(normalize_name, [*table, "text", "label", "predicted", "confidence", CHOSEN]))
    clashing = [name for name in names if normalize_name(name) in ours]
    renamed = without_clashes(names, clashing)
    return {new: cells[old] for old, new in zip(names, renamed, strict=True)}
