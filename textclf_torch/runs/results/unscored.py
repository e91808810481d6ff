"""What a model says of the unlabelled texts, and which of them to label."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from textclf_torch._core.formatting import printable, shorten
from textclf_torch.auditing.uncertainty import least_certain
from textclf_torch.data import Corpus
from textclf_torch.data.annotations import CHOSEN, HARD, RANDOM
from textclf_torch.data.writers.safe_csv import open_csv
from textclf_torch.evaluation.summary import table_lines
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.report.records import ClassShare
from textclf_torch.runs import run_folder

_EXAMPLES, _TO_LABEL, _ALL_LABELS_UP_TO = 3, 200, 25


def class_shares(model: Model, texts: Inputs, seed: int) -> list[ClassShare]:
    """Return each label's share of the texts, the largest first.

    The examples are drawn at random, since the most confident ones would flatter the model.
    """
    batches = np.array_split(np.arange(len(texts)), -(-len(texts) // model.batch_rows))
    decided = np.concatenate([model.predict(texts.take(rows)).decided for rows in batches])
    shuffled, shares = np.random.default_rng(seed).permutation(len(texts)), []
    for label, name in enumerate(model.labels.names):
        rows = shuffled[decided[shuffled] == label]
        examples = [texts.texts[row] for row in rows[:_EXAMPLES]]
        shares.append(ClassShare(name, len(rows) / len(texts), examples))
    return sorted(shares, key=lambda one: -one.share)


def share_lines(shares: list[ClassShare]) -> list[str]:
    """Return a table for the terminal. Of many labels, it has the largest and the smallest."""
    shown = shares if len(shares) <= _ALL_LABELS_UP_TO else shares[:10] + shares[-5:]
    table = table_lines([["label", "share"], *([one.label, f"{one.share:.1%}"] for one in shown)])
    examples = ["example", *(" ".join("".join(one.examples[:1]).split()) for one in shown)]
    pairs = zip(table, examples, strict=True)
    lines = [f"{line}  {printable(shorten(example, 60))}".rstrip() for line, example in pairs]
    if len(shown) < len(shares):
        lines.append(f"  The 10 largest and 5 smallest of {len(shares):,} labels.")
    return ["What the model says of the unlabelled texts:", "", *lines]


def write_texts_to_label(
    model: Model, texts: Inputs, lines: Sequence[int], sample: Corpus | None, folder: Path
) -> None:
    """Write any random sample, and the texts that the model is least sure of.

    Both files have the training file's columns, and each text's line in its own file. The sample
    shows none of the model's answers, so that they cannot sway the person who labels it.
    """

    def write(name: str, rows: list[str], more: dict[str, list[Any]]) -> None:
        first, *empty = model.columns["text"] + model.columns["label"]
        table = {first: rows} | dict.fromkeys(empty, [""] * len(rows))
        table |= {f"model_{key}" if key in table else key: cells for key, cells in more.items()}
        table[CHOSEN] = [HARD if name == run_folder.TO_LABEL else RANDOM] * len(rows)
        with open_csv(folder / name, list(table)) as writer:
            writer.write_rows(zip(*table.values(), strict=True))

    if sample:
        write(run_folder.SAMPLE, sample.texts, {"line": sample.lines})
    unsure = least_certain(model, texts, np.arange(len(texts)), _TO_LABEL)
    keys = "predicted", "alternative", "margin"
    guesses = {key: [getattr(one, key) for one in unsure] for key in keys}
    guesses["margin"] = [round(margin, 4) for margin in guesses["margin"]]
    guesses["line"] = [lines[one.index] for one in unsure]
    write(run_folder.TO_LABEL, [texts.texts[one.index] for one in unsure], guesses)
