"""Report how a model labels the unlabelled texts, and write some of them for the user to label."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from textclf_torch.auditing.labelling import least_certain
from textclf_torch.data import Corpus
from textclf_torch.data.row_filter import CHOSEN, HARD, RANDOM
from textclf_torch.data.writers.text import open_csv
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.model.run_result import ClassShare
from textclf_torch.runs import run_folder

_EXAMPLES_PER_LABEL = 3
_TEXTS_TO_LABEL = 200


def class_shares(model: Model, texts: Inputs, seed: int) -> list[ClassShare]:
    """Return the share of the texts that the model gives each label, the largest share first.

    The examples are drawn at random, since the most confident ones would flatter the model.
    """
    batches = np.array_split(np.arange(len(texts)), -(-len(texts) // model.batch_rows))
    decided = np.concatenate([model.predict(texts.take(rows)).decided for rows in batches])
    shuffled = np.random.default_rng(seed).permutation(len(texts))
    shares = []
    for label, name in enumerate(model.labels.names):
        rows = shuffled[decided[shuffled] == label]
        examples = [texts.texts[row] for row in rows[:_EXAMPLES_PER_LABEL]]
        shares.append(ClassShare(name, len(rows) / len(texts), examples))
    return sorted(shares, key=lambda share: -share.share)


def write_random_sample(model: Model, sample: Corpus, folder: Path) -> str:
    """Write a random sample of texts to label as a test set, and return the file's name.

    The file shows none of the model's answers, so that they cannot sway the person who labels it.
    """
    _write(folder / run_folder.SAMPLE, model, sample.texts, {"line": sample.lines}, RANDOM)
    return run_folder.SAMPLE


def write_least_certain(model: Model, texts: Inputs, lines: Sequence[int], folder: Path) -> str:
    """Write the texts that the model is least sure of, to label for training. Return the file name.

    `lines` has each text's line in the user's file of unlabelled texts.
    """
    unsure = least_certain(model, texts, np.arange(len(texts)), _TEXTS_TO_LABEL)
    columns: dict[str, Sequence[object]] = {
        "predicted": [row.predicted for row in unsure],
        "alternative": [row.alternative for row in unsure],
        "margin": [round(row.margin, 4) for row in unsure],
        "line": [lines[row.index] for row in unsure],
    }
    chosen = [texts.texts[row.index] for row in unsure]
    _write(folder / run_folder.TO_LABEL, model, chosen, columns, HARD)
    return run_folder.TO_LABEL


def _write(
    path: Path, model: Model, texts: list[str], extra: Mapping[str, Sequence[object]], how: str
) -> None:
    """Write a CSV of texts with the training file's column names, and blank labels to fill in.

    The `extra` columns follow, and then a column that records `how` the rows were chosen.
    """
    text_column, *empty_columns = model.columns["text"] + model.columns["label"]
    table: dict[str, Sequence[object]] = {text_column: texts}
    table |= dict.fromkeys(empty_columns, [""] * len(texts))
    table |= {f"model_{name}" if name in table else name: cells for name, cells in extra.items()}
    table[CHOSEN] = [how] * len(texts)
    with open_csv(path, list(table)) as writer:
        writer.write_rows(zip(*table.values(), strict=True))
